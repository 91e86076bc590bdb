"""The call of a function or a module, as a `Rule` sees it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from stageplan.ir.values import leaves

Path = tuple[Any, ...]


class PythonCall(NamedTuple):
    """What a rule needs to know of a call of a function or a module. Its operands are `tensors`, and then `weights`."""

    callee: Any
    arguments: Sequence[Path]
    """Of each of the tensors. They begin with 0 and a position, or with 1 and a keyword."""
    results: Sequence[Path]
    """Of each output, within what the call returns."""


class DirectCall:
    """Stands for an eager region in a check."""

    def __init__(self, callee: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.__name__ = getattr(callee, "__name__", type(callee).__name__)
        self._given: dict[Path, Any] = {(0, at): item for at, item in enumerate(args)}
        self._given |= {(1, key): item for key, item in kwargs.items()}
        self._weights = dict(callee.named_parameters()) if isinstance(callee, nn.Module) else {}
        paths = [path for path, item in self._given.items() if isinstance(item, torch.Tensor)]
        self.operands = {"tensors": [self._given[path] for path in paths], "weights": [*self._weights.values()]}
        self.python_call = PythonCall(callee, paths, ())

    def __call__(self, tensors: Sequence[torch.Tensor], weights: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        callee, given = self.python_call.callee, self._given | dict(zip(self.python_call.arguments, tensors))
        args, kwargs = ({key: item for (own, key), item in given.items() if own == kind} for kind in (0, 1))
        if isinstance(callee, nn.Module):
            result = torch.func.functional_call(callee, dict(zip(self._weights, weights)), (*args.values(),), kwargs)
        else:
            result = callee(*args.values(), **kwargs)
        results = {(at,): item for at, item in enumerate(leaves(result)) if isinstance(item, torch.Tensor)}
        self.python_call = self.python_call._replace(results=list(results))
        return list(results.values())
