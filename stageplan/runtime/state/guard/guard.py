"""The DTensor subclass through which the guard sees each call.

While the user's loop runs, the rank's parameters are of that class, and so is all that comes of them: their gradients,
views and copies, and an optimizer's state. During stageplan's own calls and torch's optimizers they are plain DTensors.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from stageplan.runtime.state.guard.call import TorchCall, dtensors_in
from stageplan.runtime.state.guard.lineage import Lineage, lineage_of, set_lineage
from stageplan.runtime.state.guard.order import in_model_order, in_order_of, run_in_order
from stageplan.runtime.state.guard.refusals import Refusals, shares_memory
from stageplan.runtime.state.sharded import ShardedParameter
from stageplan.torch_internals import accepted_by_foreach, is_view_of, unobserved


class Guard:
    def __init__(self, held: Mapping[str, ShardedParameter], ranks: int, is_pipeline: bool) -> None:
        self._lineages = {each.parameter: Lineage(frozenset([name]), each.order) for name, each in held.items()}
        refusals = Refusals([name for name, each in held.items() if each.parameter.requires_grad], ranks, is_pipeline)
        self._kind = type("DTensor", (_Guarded,), {"__slots__": (), "refusals": refusals})
        self._is_on = False

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        for parameter, lineage in self._lineages.items():
            set_lineage(parameter, lineage)
        with accepted_by_foreach(self._kind):
            self.switch(True)
            try:
                yield
            finally:
                self.switch(False)

    def switch(self, is_on: bool, optimizer: Optimizer | None = None) -> None:
        """For the parameters, and that optimizer's state. A gradient is guarded when it is read from its parameter."""
        self._is_on = is_on
        for parameter in self._lineages:
            parameter.__class__ = DTensor
            if not is_on and isinstance(gradient := parameter.grad, DTensor):
                gradient.__class__ = DTensor
            parameter.__class__ = self._kind if is_on else DTensor
        if optimizer and is_on:
            self.watch_state(optimizer)
        elif optimizer:
            for entry, _ in self._state_of(optimizer):
                entry.__class__ = DTensor

    @contextlib.contextmanager
    def lifted(self) -> Iterator[None]:
        was_on = self._is_on
        self.switch(False)
        try:
            yield
        finally:
            self.switch(was_on)

    def watch(self, tensor: DTensor, parameter: DTensor) -> None:
        """From now on, also guard a tensor that is laid out like that parameter."""
        set_lineage(tensor, self._lineages[parameter])
        tensor.__class__ = self._kind

    def watch_state(self, optimizer: Optimizer) -> None:
        """What was made under the guard has its lineage already."""
        for entry, parameter in self._state_of(optimizer):
            if type(entry) is DTensor and lineage_of(entry).parameters:
                entry.__class__ = self._kind
            elif type(entry) is DTensor:
                with unobserved():
                    if entry.shape == parameter.shape:
                        self.watch(entry, parameter)

    def _state_of(self, optimizer: Optimizer) -> Iterator[tuple[DTensor, Any]]:
        for parameter, state in optimizer.state.items():
            if parameter in self._lineages:
                yield from ((entry, parameter) for entry in state.values() if isinstance(entry, DTensor))


class _Guarded(DTensor):
    __slots__ = ()
    refusals: ClassVar[Refusals]

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        call = TorchCall(func, args, kwargs or {})
        if call.name == "grad" and isinstance(args[0], DTensor):
            return cls._gradient_of(args[0], call)
        if call.name == "grad=" and args[1] is None:
            with unobserved():  # `zero_grad` comes here and above for each parameter, so these ways are short
                return call.run()
        if call.name == "__deepcopy__":  # its other argument holds all that has been copied so far
            with _as_plain_dtensors(args[:1]):
                copy = call.run()
            set_lineage(copy, lineage_of(args[0])._replace(is_gathered_copy=False))
            copy.__class__ = cls
            return copy
        with _as_plain_dtensors(call.tensors):
            cls.refusals.before(call)
            if call.name == "grad=":
                return func(args[0], in_order_of(*args) if isinstance(args[1], DTensor) else args[1])
            if call.name == "__reduce_ex__":  # a file must load without stageplan
                return func(args[0].detach().requires_grad_(args[0].requires_grad), *args[1:])
            if not call.is_foreach:
                return cls._run(call)
            if any(lineage_of(tensor).order for tensor in call.tensors):
                return tuple(made for each in call.for_each() for made in cls._run(each) or ())
            result = call.run()
            for each, made in zip(call.for_each(), result or ()):
                cls._adopt(made, each)
            return result

    @classmethod
    def _gradient_of(cls, tensor: DTensor, call: TorchCall) -> torch.Tensor | None:
        with unobserved():
            gradient = call.run()
        if type(gradient) is DTensor:
            set_lineage(gradient, lineage_of(tensor))
            gradient.__class__ = cls
        return gradient

    @classmethod
    def _run(cls, call: TorchCall) -> Any:
        call, result = run_in_order(call)
        for made in dtensors_in(result):
            cls._adopt(made, call)
        return result

    @classmethod
    def _adopt(cls, made: DTensor, call: TorchCall) -> None:
        """Guard a result. One that was written in place stays what it was, unless it is a running total."""
        is_new = all(made is not tensor for tensor in call.tensors)
        if not is_new and made.ndim:
            return
        parameters = frozenset[str]().union(*(lineage_of(tensor).parameters for tensor in call.tensors))
        set_lineage(made, Lineage(parameters, lineage_of(made).order, _is_gathered_copy(made, call.tensors[0])))
        cls.refusals.on_result(made)
        if is_new:
            made.__class__ = cls

    def redistribute(self, *args: Any, **kwargs: Any) -> DTensor:
        """`full_tensor` comes here too. Neither passes through `__torch_function__`."""
        kind = type(self)
        with _as_plain_dtensors([self]):
            kind.refusals.on_read(self)
            return in_model_order(self).redistribute(*args, **kwargs)


@contextlib.contextmanager
def _as_plain_dtensors(tensors: Iterable[DTensor]) -> Iterator[None]:
    kinds: dict[DTensor, type[DTensor]] = {each: type(each) for each in tensors if isinstance(each, _Guarded)}
    for tensor in kinds:
        tensor.__class__ = DTensor
    try:
        yield
    finally:
        for tensor, kind in kinds.items():
            tensor.__class__ = kind


def _is_gathered_copy(made: DTensor, source: DTensor) -> bool:
    return lineage_of(source).is_gathered_copy if shares_memory(made, source) else is_view_of(made, source)
