"""Keeps custom `autograd.Function`s. Export would trace their forward and lose their backward.

While the model is traced, each Function's `forward` ends in a marker operator. The marker then becomes one operator
that calls the Function's own `apply`.
"""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd import Function
from torch.overrides import TorchFunctionMode

from stageplan.capture.state.variables import Number
from stageplan.errors import CaptureError
from stageplan.ir import Region
from stageplan.ir.custom_functions import tensors_among
from stageplan.regions.library import OperatorWithGradients
from stageplan.torch_internals import SET_GRAD_ENABLED, function_of, pytree, storage_id, unobserved, version_of

_PLAIN = (type(None), bool, int, float, str, torch.dtype, torch.device, torch.SymInt, torch.SymFloat, torch.Tensor)


@torch.library.custom_op("stageplan::function_marker", mutates_args=())
def _marker(inputs: list[torch.Tensor], outputs: list[torch.Tensor], call: int) -> list[torch.Tensor]:
    return [output.clone() for output in outputs]


@_marker.register_fake
def _(inputs: list[torch.Tensor], outputs: list[torch.Tensor], call: int) -> list[torch.Tensor]:
    return [torch.empty_like(output) for output in outputs]


MARKER = torch.ops.stageplan.function_marker.default


def functions_behind(tensors: Iterable[torch.Tensor]) -> list[type[Function]]:
    """The Functions that a backward pass from `tensors` would run."""
    pending: list[Any] = [tensor.grad_fn for tensor in tensors]
    seen = {None}
    found: dict[type[Function], None] = {}
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending.extend(parent for parent, _ in node.next_functions)
            # An operator from `torch.library` stays in the graph, and brings its backward with it.
            if (function := function_of(node)) and function is not OperatorWithGradients:
                found[function] = None
    return list(found)


@dataclass(frozen=True)
class MarkedCall:
    function: Any
    """An `autograd.Function`, or a region."""
    arguments: tuple[Any, ...]
    numbers: tuple[int, ...]
    """The positions of the tensors that stand for numbers."""
    names: tuple[str, ...] = ()
    """Of a region's arguments."""

    @functools.cached_property
    def key(self) -> str:
        return repr((self.function, self.names))


def mark_region(marked: list[MarkedCall], region: Region, args: dict[str, Any], like: torch.Tensor) -> torch.Tensor:
    """Layers count as equal only if their markers have one number, so equal calls share theirs."""
    call = MarkedCall(region, (*args.values(),), (), names=(*args,))
    number = next((at for at, each in enumerate(marked) if each.key == call.key), len(marked))
    if number == len(marked):
        marked.append(call)
    return MARKER(tensors_among((*args.values(),)), [like], number)[0]


@contextlib.contextmanager
def marking(functions: Iterable[type[Function]]) -> Iterator[list[MarkedCall]]:
    """Mark the calls of `functions` in a trace. Yields the calls, in the order that the markers number them.

    It is `forward` that is wrapped, not `apply`, which programs often bind to a name of their own on import.
    """
    calls: list[MarkedCall] = []
    with contextlib.ExitStack() as stack:
        for function, forward in [(function, function.forward) for function in functions]:
            if function.__module__.startswith("torch."):
                raise CaptureError(
                    f"torch's {function.__name__} runs code during backward that cannot be traced. For "
                    "torch.utils.checkpoint pass use_reentrant=False, or remove it: the plan chooses recomputation."
                )
            if "forward" in vars(function):
                stack.callback(setattr, function, "forward", vars(function)["forward"])
            else:
                stack.callback(delattr, function, "forward")
            function.forward = _marked_forward(function, forward, calls)  # type: ignore[method-assign]
        yield calls


class _Writes(TorchFunctionMode):
    """Notes a write to some tensors' memory, also one through `.data`, which leaves their own versions alone."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        super().__init__()
        self._storages, self.found = set(map(storage_id, tensors)), False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is SET_GRAD_ENABLED:  # export would take all that follows the Function to be without gradients
            with unobserved():
                return func(*args)
        given = tensors_among(tuple(pytree.tree_leaves((args, kwargs))))
        versions = list(map(version_of, given))
        result = func(*args, **(kwargs or {}))
        written = (tensor for tensor, version in zip(given, versions) if version_of(tensor) != version)
        self.found |= not self._storages.isdisjoint(map(storage_id, written))
        return result


def _marked_forward(function: type[Function], forward: Any, calls: list[MarkedCall]) -> Any:
    takes_context = function.setup_context is Function.setup_context

    def marked(*args: Any) -> Any:
        arguments = args[1:] if takes_context else args
        for argument in arguments:
            for item in argument if isinstance(argument, list | tuple) else (argument,):
                if not isinstance(item, _PLAIN) or (item is not argument and isinstance(item, torch.Tensor)):
                    raise CaptureError(
                        f"{function.__name__}.apply is given a {type(argument).__name__}, which may hide tensors "
                        "from the graph. Pass it tensors and plain values only."
                    )
        with _Writes(tensors_among(arguments)) as writes:
            result = forward(*args)
        if writes.found or (takes_context and args[0].dirty_tensors):
            raise CaptureError(
                f"{function.__name__} changes an input in place. Return a new tensor instead, and update a buffer "
                "outside the Function."
            )
        numbers = tuple(at for at, each in enumerate(arguments) if type(each) is Number)
        arguments = tuple(each.as_scalar() if type(each) is Number else each for each in arguments)
        calls.append(MarkedCall(function, arguments, numbers))
        outputs = iter(MARKER(tensors_among(arguments), tensors_among(result), len(calls) - 1))
        if not isinstance(result, tuple):
            return next(outputs)
        return tuple(next(outputs) if isinstance(item, torch.Tensor) else item for item in result)

    marked.__wrapped__ = forward  # type: ignore[attr-defined]  # `apply` reads the defaults from the signature
    return staticmethod(marked)
