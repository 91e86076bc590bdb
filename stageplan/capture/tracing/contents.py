"""The calls that would read a traced tensor's values, and that have a form which does not."""

import linecache
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from types import FrameType
from typing import Any

import torch

from stageplan.capture.tracing.raising import only_checks_result, truth_that_raises
from stageplan.ir.outputs import Output, Results, Role
from stageplan.torch_internals import FakeTensor, assume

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


class Contents:
    def __init__(self) -> None:
        self.checks: Results = {}
        """Whether each check has failed."""

    def other_form(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Callable[[], Any] | None:
        tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, FakeTensor)]
        _match_selections(tensors)
        if tensors and name == "__bool__" and (truth := truth_that_raises(caller := _caller())) is not None:
            return lambda: self._check(args[0], truth, caller)
        if tensors and name in _AS_TENSORS and only_checks_result(_caller()):
            return lambda: _AS_TENSORS[name](*args, **kwargs)
        if name in _DRAWS and len(tensors) > 1:
            return lambda: _drawn(name, args, kwargs)
        return None

    def _check(self, condition: torch.Tensor, raises_if: bool, frame: FrameType) -> bool:
        """The trace goes on as if it had passed."""
        filename, line = frame.f_code.co_filename, frame.f_lineno
        location = f"{filename}:{line}:\n    {linecache.getline(filename, line).strip()}"
        truth = condition.detach().reshape(()).bool()
        self.checks[Output(Role.CHECK, len(self.checks), location)] = truth if raises_if else ~truth
        return not raises_if


def _caller() -> FrameType:
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
    first = next(at for at, frame in enumerate(frames) if frame.f_code.co_name in _IN_BETWEEN)
    own = __name__.partition(".")[0]
    return next(
        frame
        for frame in frames[first:]
        if frame.f_code.co_name not in _IN_BETWEEN and not frame.f_globals.get("__name__", "").startswith(f"{own}.")
    )


def _drawn(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> torch.Tensor:
    """With parameters that are tensors, as in NEFTune (arXiv 2310.05914). torch would take them as numbers."""
    tensor, *given = args
    first, second = (
        torch.as_tensor(given[at] if at < len(given) else kwargs.get(*named)).detach()
        for at, named in enumerate(_DRAWS[name])
    )
    return (
        getattr(tensor, name)(generator=kwargs.get("generator"))
        .mul_(second - first if name == "uniform_" else second)
        .add_(first)
    )


def _match_selections(tensors: Sequence[torch.Tensor]) -> None:
    """`x[y > 0]` and `y[y > 0]` get a size each, and torch's code would branch on whether those are equal.

    They are taken to be. `passes/selections.py` then refuses masks that are not the same.
    """
    if len(tensors) > 1:
        sizes: list[Any] = [size for tensor in tensors for size in tensor.shape if isinstance(size, torch.SymInt)]
        counts = [size for size in sizes if not size.node.has_hint() and size.node.expr.is_Symbol]
        for other in counts[1:]:
            assume(other == counts[0])
