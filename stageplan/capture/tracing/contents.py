"""The calls that would read a traced tensor's values, and that have a form which does not."""

import functools
import itertools
import linecache
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch

from stageplan.capture.tracing.raising import Check, check_at, instructions_from, only_checks_result
from stageplan.ir import Output, Role
from stageplan.ir.outputs import Results
from stageplan.torch_internals import ASSERTIONS, FakeTensor, assume

_AS_TENSORS: Mapping[str, Callable[..., torch.Tensor]] = {
    "item": lambda tensor: tensor.detach().reshape(()).to(torch.float64 if tensor.is_floating_point() else torch.int64),
    "equal": lambda first, other: (
        (first == other).all() if first.shape == other.shape else first.new_zeros((), dtype=bool)
    ),
    "allclose": lambda *args, **kwargs: torch.isclose(*args, **kwargs).all(),
    "_is_all_true": torch.all,
    "_is_any_true": torch.any,
}
_DRAWS = {"uniform_": (("from", 0), ("to", 1)), "normal_": (("mean", 0), ("std", 1))}
_IN_BETWEEN = ("__torch_function__", "handle_torch_function")


class _OpenTest(NamedTuple):
    """An operand of a condition, such as `x` in `if x and y: raise`, whose later ones are still to come."""

    number: int
    check: Check
    fails: torch.Tensor


class Contents:
    def __init__(self, last_tests: set[int]) -> None:
        """`last_tests` numbers the tests after which, as earlier traces have shown, a raise needs no other tensor."""
        self.checks: Results = {}
        """Whether each check has failed."""
        self._last_tests, self._numbers = last_tests, itertools.count()
        self._open: dict[FrameType, _OpenTest] = {}

    def other_form(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Callable[[], Any] | None:
        tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, FakeTensor)]
        _match_selections(tensors)
        if tensors and name == "__bool__":
            caller = _caller()
            check = check_at(caller)
            return functools.partial(self._test, args[0], check, caller) if check else None
        if tensors and name in _AS_TENSORS and only_checks_result(_caller()):
            return lambda: _AS_TENSORS[name](*args, **kwargs)
        if tensors and name in ASSERTIONS:
            return lambda: self._add_check(~tensors[0].detach().reshape(()).bool(), _caller())
        if name in _DRAWS and len(tensors) > 1:
            return lambda: _drawn(name, args, kwargs)
        return None

    def _test(self, condition: torch.Tensor, check: Check, frame: FrameType) -> bool:
        """The trace goes on to the condition's next operand, and after the last as if the check had passed."""
        truth, number = condition.detach().reshape(()).bool(), next(self._numbers)
        fails = truth if check.raises_if else ~truth
        earlier = self._open.pop(frame, None)
        if earlier and check.offset in earlier.check.later_tests:
            fails = fails & earlier.fails
        if check.later_tests and number not in self._last_tests:
            self._open[frame] = _OpenTest(number, check, fails)
            return check.raises_if
        self._add_check(fails, frame)
        return not check.raises_if

    def _add_check(self, fails: torch.Tensor, frame: FrameType) -> None:
        filename, line = frame.f_code.co_filename, frame.f_lineno
        location = f"{filename}:{line}:\n    {linecache.getline(filename, line).strip()}"
        self.checks[Output(Role.CHECK, len(self.checks), location)] = fails

    def learns_from(self, error: BaseException) -> bool:
        """Whether the trace ran into a check's `raise`, since the operands after a tensor were Python's own."""
        entry = error.__traceback__
        while entry:
            test = self._open.get(entry.tb_frame)
            if test and instructions_from(entry.tb_frame.f_code, entry.tb_lasti)[0].offset in test.check.raising:
                self._last_tests.add(test.number)
                return True
            entry = entry.tb_next
        return error.__cause__ is not None and self.learns_from(error.__cause__)


def _caller() -> FrameType:
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
    first = next(at for at, frame in enumerate(frames) if frame.f_code.co_name in _IN_BETWEEN)
    return next(frame for frame in frames[first:] if not _only_passes_on(frame))


def _only_passes_on(frame: FrameType) -> bool:
    function, module = frame.f_code.co_name, frame.f_globals.get("__name__", "")
    is_ours = module.startswith(f"{__name__.partition('.')[0]}.")
    return is_ours or function in _IN_BETWEEN or (module == "torch" and function in ASSERTIONS)


def _drawn(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> torch.Tensor:
    """With parameters that are tensors, as in NEFTune (arXiv 2310.05914). torch would take them as numbers."""
    tensor, *given = args
    first, second = (
        torch.as_tensor(given[at] if at < len(given) else kwargs.get(*named)).detach()
        for at, named in enumerate(_DRAWS[name])
    )
    standard = getattr(tensor, name)(generator=kwargs.get("generator"))
    return standard.mul_(second - first if name == "uniform_" else second).add_(first)


def _match_selections(tensors: Sequence[torch.Tensor]) -> None:
    """`x[y > 0]` and `y[y > 0]` get a size each, and torch's code would branch on whether those are equal.

    They are taken to be. `passes/selections.py` then refuses masks that are not the same.
    """
    if len(tensors) > 1:
        sizes: list[Any] = [size for tensor in tensors for size in tensor.shape if isinstance(size, torch.SymInt)]
        counts = [size for size in sizes if not size.node.has_hint() and size.node.expr.is_Symbol]
        for other in counts[1:]:
            assume(other == counts[0])
