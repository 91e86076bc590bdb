"""Reads whether the `if` or `assert` that a frame has come to does nothing but raise on one side.

This reads bytecode, since the source would not do. A REPL, `python -c` and `exec` keep none, and before Python 3.12 a
jump's position does not tell which operand of a condition is being tested. Only the frame's own handlers are seen, so
one in a caller never runs.
"""

import dis
import itertools
from collections.abc import Sequence
from types import CodeType, FrameType
from typing import NamedTuple

import torch

from stageplan.capture.state.code import instructions_of

_PASSED_OVER = ("TO_BOOL", "EXTENDED_ARG", "NOP", "NOT_TAKEN")
_IN_A_COMPARISON = ("LOAD_", "STORE_FAST", "COMPARE_OP", "BINARY_", *_PASSED_OVER)
_IN_AN_OPERAND = ("LOAD_", "COMPARE_OP", "BINARY_", "UNARY_", "IS_OP", "CONTAINS_OP", "BUILD_", *_PASSED_OVER)
_CALLING = ("PRECALL", "CALL", "KW_NAMES", "PUSH_NULL")
_RAISES = ("RAISE_VARARGS", "RERAISE", "WITH_EXCEPT_START")
"""A `with` is taken not to swallow the error."""
_ENDS = ("RETURN_", "YIELD_")
_GOES_TO = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE")


class Check(NamedTuple):
    """A conditional jump, one side of which leads to nothing but a `raise`, or further tests on the way to one."""

    offset: int
    raises_if: bool
    later_tests: tuple[int, ...]
    """The offsets of those that must fail too, as `y` does after `x` in `if x and y: raise`."""
    raising: frozenset[int]
    """The offsets of the instructions that may run once all have failed."""
    passes_to: object
    """Where the other side goes."""


def check_at(frame: FrameType) -> Check | None:
    """For a frame that asks for an object's truth. None if this is a real branch."""
    current, *following = instructions_from(frame.f_code, frame.f_lasti)
    tests_a_comparison = current.opname == "COMPARE_OP" and current.argrepr.startswith("bool(")
    candidates = following if tests_a_comparison else [current, *following]
    return _check_of(frame.f_code, next(each for each in candidates if each.opname not in _PASSED_OVER))


def only_checks_result(frame: FrameType) -> bool:
    """For a frame that is in a call: whether the result only goes into such a condition, and the error's message."""
    code = frame.f_code
    rest = instructions_from(code, frame.f_lasti)
    following = list(itertools.dropwhile(lambda each: each.opname.startswith(("PRECALL", "CALL")), rest))
    between = list(itertools.takewhile(lambda each: each.opname.startswith(_IN_A_COMPARISON), following))
    check = _check_of(code, following[len(between)])
    if check is None:
        return False
    stored = {_locals_of(each)[0] for each in between if each.opname.startswith("STORE_")}
    loads = (each for each in instructions_of(code) if "LOAD_FAST" in each.opname)
    uses = {each.offset for each in loads if stored.intersection(_locals_of(each))}
    uses_in_condition = uses & {each.offset for each in between}
    return uses <= uses_in_condition | check.raising and bool(uses_in_condition or not stored)


def is_always_reached(frame: FrameType) -> bool:
    """For a frame that is in a call: whether its function cannot return without making that call."""
    return bool(_only_raising_from(frame.f_code, 0, instructions_from(frame.f_code, frame.f_lasti)[0].offset))


def _locals_of(instruction: dis.Instruction) -> tuple[str, ...]:
    """From Python 3.13 on, one instruction may have two."""
    return instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)


def instructions_from(code: CodeType, offset: int) -> Sequence[dis.Instruction]:
    """A frame's offset may point into the cache behind its instruction."""
    instructions = instructions_of(code)
    return instructions[max(at for at, each in enumerate(instructions) if each.offset <= offset) :]


def _check_of(code: CodeType, jump: dis.Instruction) -> Check | None:
    if not jump.opname.startswith("POP_JUMP") or not jump.opname.endswith(("IF_TRUE", "IF_FALSE")):
        return None
    jumps_if = jump.opname.endswith("IF_TRUE")
    sides = {jumps_if: jump.argval, not jumps_if: instructions_from(code, jump.offset)[1].offset}
    raising = {truth: _only_raising_from(code, start) for truth, start in sides.items()}
    for truth, start in sides.items():
        passes_to = _destination(code, sides[not truth])
        if raising[truth] and not raising[not truth]:
            return Check(jump.offset, truth, (), raising[truth], passes_to)
        later = _next_check(code, start) if start > jump.offset else None
        if later and later.passes_to == passes_to:
            return Check(jump.offset, truth, (later.offset, *later.later_tests), later.raising, passes_to)
    return None


def _next_check(code: CodeType, start: int) -> Check | None:
    """If only its operand comes first. A trace always computes that, so it may call only functions of torch's."""
    rest = instructions_from(code, start)
    operand = list(itertools.takewhile(lambda each: each.opname.startswith((*_IN_AN_OPERAND, *_CALLING)), rest))
    names = (each.argval for each in operand if each.opname in ("LOAD_ATTR", "LOAD_METHOD"))
    pure = [name for name in names if callable(getattr(torch.Tensor, name, None)) and not name.endswith("_")]
    calls = [each for each in operand if each.opname.startswith("CALL")]
    return _check_of(code, rest[len(operand)]) if len(calls) <= len(pure) else None


def _destination(code: CodeType, offset: int) -> object:
    """Equal for ways that meet. Python gives each of them its own copy of a function's final `return None`."""
    first, *rest = (each for each in instructions_from(code, offset) if each.opname not in _PASSED_OVER)
    if first.opname.startswith(_GOES_TO):
        return first.argval
    returns_constant = first.opname == "LOAD_CONST" and rest[0].opname == "RETURN_VALUE"
    return first.argrepr if returns_constant or first.opname == "RETURN_CONST" else first.offset


def _only_raising_from(code: CodeType, start: int, or_at: int | None = None) -> frozenset[int]:
    """The instructions that may follow, or none unless every way ends in a raise, or at that offset."""
    by_offset = {each.offset: each for each in instructions_of(code)}
    following = dict(itertools.pairwise(by_offset))
    pending, seen = [start], set[int]()
    while pending:
        instruction = by_offset[pending.pop()]
        if instruction.offset in seen:
            continue
        if instruction.opname.startswith(_ENDS):
            return frozenset()
        seen.add(instruction.offset)
        if instruction.offset == or_at:
            continue
        if instruction.opname in _RAISES:
            pending += _handlers(code, instruction.offset)
            continue
        if instruction.opcode in (*dis.hasjrel, *dis.hasjabs):
            pending.append(instruction.argval)
        if not instruction.opname.startswith(_GOES_TO) and instruction.offset in following:
            pending.append(following[instruction.offset])
    return frozenset(seen)


def _handlers(code: CodeType, offset: int) -> list[int]:
    """Where an exception may be caught. Python 3.10 has instructions for that, and later releases a table."""
    setups = (each for each in instructions_of(code) if each.opname == "SETUP_FINALLY")
    spans = [(each.offset, each.argval, each.argval) for each in setups]
    spans += [(each.start, each.end, each.target) for each in getattr(dis.Bytecode(code), "exception_entries", ())]
    return [target for start, end, target in spans if start <= offset < end]
