"""Runs a function from one of its statements on, with the variables of an earlier run, as a debugger can."""

import contextlib
import sys
import warnings
from collections.abc import Iterator, Mapping
from types import CodeType, FrameType
from typing import Any, NamedTuple

from stageplan.capture.state.code import instructions_of

_VARIABLES = "FAST", "DEREF", "CLOSURE"
"""In the names of the instructions that load or store one."""


class Statement(NamedTuple):
    code: CodeType
    line: int


def statement_of(frame: FrameType) -> Statement | None:
    """Of a frame that is in a call. None if its line has changed a variable, and so cannot be run again."""
    earlier = (each for each in instructions_of(frame.f_code) if _start_of(frame) <= each.offset <= frame.f_lasti)
    has_stored = any("STORE" in each.opname for each in earlier)
    return None if has_stored else Statement(frame.f_code, frame.f_lineno)


def variables_from_there(frame: FrameType) -> dict[str, Any]:
    """Those that the frame's statement, or a later one, may read."""
    later = (each for each in instructions_of(frame.f_code) if each.offset >= _start_of(frame))
    read = (each.argval for each in later if "LOAD" in each.opname and any(kind in each.opname for kind in _VARIABLES))
    names = {name for each in read for name in (each if isinstance(each, tuple) else [each])}
    own = names - {*frame.f_code.co_freevars, *frame.f_code.co_varnames[:1]}
    return {name: item for name, item in frame.f_locals.items() if name in own}


def _start_of(frame: FrameType) -> int:
    return min(start for start, _, line in frame.f_code.co_lines() if line == frame.f_lineno)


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
