"""Reads from bytecode whether the `if` or `assert` that a frame has come to does nothing but raise on one side."""

import dis
import functools
import itertools
from types import CodeType, FrameType

_PASSED_OVER = ("TO_BOOL", "EXTENDED_ARG", "NOP", "NOT_TAKEN")
_IN_A_COMPARISON = ("LOAD_", "STORE_FAST", "COMPARE_OP", "BINARY_", *_PASSED_OVER)
_ENDS = ("RETURN_", "YIELD_")
_GOES_TO = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE")


def truth_that_raises(frame: FrameType) -> bool | None:
    """For a frame that asks for an object's truth. None if this is a real branch."""
    current, *following = _from_here(frame)
    tests_a_comparison = current.opname == "COMPARE_OP" and current.argrepr.startswith("bool(")
    steps = following if tests_a_comparison else [current, *following]
    return _side_that_raises(frame.f_code, next(step for step in steps if step.opname not in _PASSED_OVER))


def only_checks_result(frame: FrameType) -> bool:
    """For a frame that is in a call: whether it next compares the result, and raises or not."""
    following = list(itertools.dropwhile(lambda step: step.opname.startswith(("PRECALL", "CALL")), _from_here(frame)))
    between = list(itertools.takewhile(lambda step: step.opname.startswith(_IN_A_COMPARISON), following))
    names = [name for step in between if "_FAST" in step.opname for name in _names(step)]
    is_compared = not between or not between[0].opname.startswith("STORE_") or names.count(names[0]) > 1
    return is_compared and _side_that_raises(frame.f_code, following[len(between)]) is not None


def _names(step: dis.Instruction) -> tuple[str, ...]:
    """From Python 3.13 on, one instruction may have two."""
    return step.argval if isinstance(step.argval, tuple) else (step.argval,)


def _from_here(frame: FrameType) -> list[dis.Instruction]:
    steps = list(_instructions(frame.f_code).values())
    return steps[max(at for at, step in enumerate(steps) if step.offset <= frame.f_lasti) :]


@functools.lru_cache(256)
def _instructions(code: CodeType) -> dict[int, dis.Instruction]:
    return {step.offset: step for step in dis.get_instructions(code)}


def _side_that_raises(code: CodeType, jump: dis.Instruction) -> bool | None:
    if not jump.opname.startswith("POP_JUMP") or not jump.opname.endswith(("IF_TRUE", "IF_FALSE")):
        return None
    following = dict(itertools.pairwise(_instructions(code)))
    if_taken, if_not = (_always_raises(code, start, following) for start in (jump.argval, following[jump.offset]))
    return None if if_taken == if_not else if_taken == jump.opname.endswith("IF_TRUE")


def _always_raises(code: CodeType, start: int, following: dict[int, int]) -> bool:
    pending, seen = [start], set[int]()
    while pending:
        step = _instructions(code)[pending.pop()]
        if step.offset in seen or step.opname == "RAISE_VARARGS":
            continue
        if step.opname.startswith(_ENDS):
            return False
        seen.add(step.offset)
        if step.opcode in (*dis.hasjrel, *dis.hasjabs):
            pending.append(step.argval)
        if not step.opname.startswith(_GOES_TO) and step.offset in following:
            pending.append(following[step.offset])
    return True
