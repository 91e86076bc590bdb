"""Runs a function from one of its statements on, with the variables of an earlier run, as a debugger can."""

import contextlib
import sys
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dis import Instruction
from types import CodeType, FrameType
from typing import Any, NamedTuple

from stageplan.capture.state.code import instructions_of

_VARIABLES = "FAST", "DEREF", "CLOSURE"
"""In the names of the instructions that load or store one."""


class Statement(NamedTuple):
    code: CodeType
    line: int


def statement_of(frame: FrameType) -> Statement | None:
    """Of a frame that is in a call. None if its line may have changed a variable, and so cannot be run again."""
    earlier = [each.opname for each in _from_its_line_on(frame) if each.offset < frame.f_lasti]
    has_called = sum(name.startswith("CALL") for name in earlier) > (not _is_at_a_call(frame))
    has_containers = any(isinstance(item, list | dict | set | deque) for item in variables_from_there(frame).values())
    if any("STORE" in name for name in earlier) or (has_called and has_containers):
        return None
    return Statement(frame.f_code, frame.f_lineno)


def _is_at_a_call(frame: FrameType) -> bool:
    """Its position may also be in the cache that follows that instruction."""
    return any(each.offset == frame.f_lasti for each in instructions_of(frame.f_code))


def variables_from_there(frame: FrameType) -> dict[str, Any]:
    """Those that the frame's statement, or a later one, may read. A new call brings its own plain arguments."""
    code, later = frame.f_code, _from_its_line_on(frame)
    stored = _names_in(instructions_of(code), "STORE")
    given = set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]) - stored
    names = _names_in(later, "LOAD") - {*code.co_freevars, *code.co_varnames[:1]}
    found = ((name, item) for name, item in frame.f_locals.items() if name in names)
    return {name: item for name, item in found if name not in given or not isinstance(item, int | float)}


def _names_in(instructions: Iterable[Instruction], action: str) -> set[str]:
    own = (each for each in instructions if action in each.opname and any(kind in each.opname for kind in _VARIABLES))
    return {name for each in own for name in (each.argval if isinstance(each.argval, tuple) else [each.argval])}


def _from_its_line_on(frame: FrameType) -> list[Instruction]:
    first = min(start for start, _, line in frame.f_code.co_lines() if line == frame.f_lineno)
    return [each for each in instructions_of(frame.f_code) if each.offset >= first]


@contextlib.contextmanager
def skipping_to(statement: Statement, variables: Mapping[str, Any]) -> Iterator[None]:
    """The next call of its function begins there. That raises if it is inside a `for` or a `with`."""
    before = sys.gettrace()

    def jump(frame: FrameType, event: str, _: object) -> Any:
        if frame.f_code is not statement.code or event != "line":
            return jump if frame.f_code is statement.code else None
        frame.f_locals.update(variables)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)  # of the variables that it leaves without a value
            frame.f_lineno = statement.line  # type: ignore[misc]
        frame.f_trace = None
        sys.settrace(before)
        return None

    sys.settrace(jump)
    try:
        yield
    finally:
        sys.settrace(before)
