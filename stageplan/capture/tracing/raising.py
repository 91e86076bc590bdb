"""Reads from bytecode whether the `if` or `assert` that a frame has come to does nothing but raise on one side."""

import dis
import functools
import itertools
from types import CodeType, FrameType

_PASSED_OVER = ("TO_BOOL", "EXTENDED_ARG", "NOP", "NOT_TAKEN")
_IN_A_COMPARISON = ("LOAD_", "STORE_FAST", "COMPARE_OP", "BINARY_", *_PASSED_OVER)
_RAISES = ("RAISE_VARARGS", "RERAISE", "WITH_EXCEPT_START")
"""A `with` is taken not to swallow the error."""
_ENDS = ("RETURN_", "YIELD_")
_GOES_TO = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE")


def truth_that_raises(frame: FrameType) -> bool | None:
    """For a frame that asks for an object's truth. None if this is a real branch."""
    current, *following = _from_here(frame)
    tests_a_comparison = current.opname == "COMPARE_OP" and current.argrepr.startswith("bool(")
    steps = following if tests_a_comparison else [current, *following]
    return _side_that_raises(frame.f_code, next(step for step in steps if step.opname not in _PASSED_OVER))


def only_checks_result(frame: FrameType) -> bool:
    """For a frame that is in a call: whether the result only goes into such a condition, and the error's message."""
    code = frame.f_code
    following = list(itertools.dropwhile(lambda step: step.opname.startswith(("PRECALL", "CALL")), _from_here(frame)))
    between = list(itertools.takewhile(lambda step: step.opname.startswith(_IN_A_COMPARISON), following))
    jump = following[len(between)]
    if _side_that_raises(code, jump) is None:
        return False
    stored = {_locals_of(step)[0] for step in between if step.opname.startswith("STORE_")}
    allowed = {step.offset for step in between}.union(*filter(None, _ways_to_raise(code, jump)))
    uses = [
        step.offset
        for step in _instructions(code).values()
        if "LOAD_FAST" in step.opname and stored & {*_locals_of(step)}
    ]
    return allowed.issuperset(uses) and (not stored or any(step.offset in uses for step in between))


def _locals_of(step: dis.Instruction) -> tuple[str, ...]:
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
    if_taken, if_not = map(bool, _ways_to_raise(code, jump))
    return None if if_taken == if_not else if_taken == jump.opname.endswith("IF_TRUE")


def _ways_to_raise(code: CodeType, jump: dis.Instruction) -> list[set[int]]:
    """For the jump taken and not taken: the instructions that may follow, or none unless every way ends in a raise."""
    following = dict(itertools.pairwise(_instructions(code)))

    def reached_from(start: int) -> set[int]:
        pending, seen = [start], set[int]()
        while pending:
            if (step := _instructions(code)[pending.pop()]).offset in seen:
                continue
            if step.opname.startswith(_ENDS):
                return set()
            seen.add(step.offset)
            if step.opname in _RAISES:
                pending += _handlers(code, step.offset)
                continue
            if step.opcode in (*dis.hasjrel, *dis.hasjabs):
                pending.append(step.argval)
            if not step.opname.startswith(_GOES_TO) and step.offset in following:
                pending.append(following[step.offset])
        return seen

    return [reached_from(jump.argval), reached_from(following[jump.offset])]


def _handlers(code: CodeType, offset: int) -> list[int]:
    """Where an exception may be caught. Python 3.10 has instructions for that, and later releases a table."""
    setups = (step for step in _instructions(code).values() if step.opname == "SETUP_FINALLY")
    spans = [(step.offset, step.argval, step.argval) for step in setups]
    spans += [(each.start, each.end, each.target) for each in getattr(dis.Bytecode(code), "exception_entries", ())]
    return [target for start, end, target in spans if start <= offset < end]
