"""Has torch's Muon orthogonalise each update as one process does: as a whole matrix, in the model's own order.

Left to DTensor, each product of the Newton-Schulz iteration is a sum of parts that were rounded to bfloat16 one by one,
and the iteration magnifies that. So during Muon's step, a parameter and all that comes of it are of a subclass. Muon's
cast to bfloat16 then gives a plain whole matrix, and of the result each rank adds its own part. The momentum and the
weight decay stay on the shards.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch.distributed.tensor import DTensor
from torch.optim import Muon, Optimizer

from stageplan.runtime.state.guard import as_plain_dtensors
from stageplan.runtime.state.sharded import ShardedParameter, local
from stageplan.torch_internals import unobserved


class WholeUpdates:
    def __init__(self, parameters: Iterable[ShardedParameter]) -> None:
        self._held = {held.parameter: held for held in parameters if held.splits or held.order}
        self._kinds: dict[DTensor, type[_Matrix]] = {}

    def begin(self, optimizer: Optimizer) -> Mapping[DTensor, type[DTensor]]:
        """Returns the class that each parameter must have during the step."""
        if not isinstance(optimizer, Muon):
            return {}
        own = [
            parameter for group in optimizer.param_groups for parameter in group["params"] if parameter in self._held
        ]
        for parameter in own:
            if parameter not in self._kinds:
                self._kinds[parameter] = type("DTensor", (_Matrix,), {"__slots__": (), "held": self._held[parameter]})
            _set_class(optimizer.state.get(parameter, {}).values(), self._kinds[parameter])
        return {parameter: self._kinds[parameter] for parameter in own}

    def end(self, optimizer: Optimizer) -> None:
        for parameter in self._kinds if isinstance(optimizer, Muon) else ():
            _set_class(optimizer.state.get(parameter, {}).values(), DTensor)


class _Matrix(DTensor):
    """Laid out like one parameter."""

    __slots__ = ()
    held: ClassVar[ShardedParameter]
    uncopied: ClassVar[tuple[torch.Tensor, torch.Tensor] | None] = None
    """A shard that was in bfloat16 already, and its whole. One process would have written to the tensor itself."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        with as_plain_dtensors((args, kwargs), _Matrix), unobserved():
            result = cls._run(func, args, kwargs or {})
            if type(result) is DTensor and result.shape == cls.held.parameter.shape:
                result.__class__ = cls
        return result

    @classmethod
    def _run(cls, func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        name = getattr(func, "__name__", "")
        if name == "bfloat16":
            shard = local(args[0])
            whole = cls.held.whole(cls.held.like(shard.bfloat16())).contiguous()
            cls.uncopied = (shard, whole) if shard.dtype == torch.bfloat16 else None
            return whole
        if name == "add_" and _is_whole(args[1], args[0]):
            if cls.uncopied:
                cls.uncopied[0].copy_(cls.held.shard_of(cls.uncopied[1]))
                cls.uncopied = None
            local(args[0]).add_(cls.held.shard_of(args[1]), **kwargs)
            return args[0]
        return func(*args, **kwargs)


def _is_whole(update: object, parameter: DTensor) -> bool:
    return isinstance(update, torch.Tensor) and not isinstance(update, DTensor) and update.shape == parameter.shape


def _set_class(entries: Iterable[object], kind: type[DTensor]) -> None:
    for entry in entries:
        if isinstance(entry, DTensor):
            entry.__class__ = kind
