"""Has torch's Muon orthogonalise each update as one process does: as a whole matrix, in the model's own order.

Left to DTensor, each product of the Newton-Schulz iteration is a sum of parts that were rounded to bfloat16 one by one,
and the iteration magnifies that. An optimizer's `step` calls its closure, and then goes through `param_groups`. So Muon
gets a closure that puts an iterator in their place. That hands out each sharded matrix as a group of its own, whole and
as a plain tensor, and keeps this rank's part of the result when the next group is asked for.
"""

import contextlib
import inspect
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.optim import Muon, Optimizer

from stageplan.runtime.state.sharded import ShardedParameter
from stageplan.torch_internals import local

_Group = dict[str, Any]


class WholeUpdates:
    def __init__(self, parameters: Iterable[ShardedParameter]) -> None:
        self._held = {held.parameter: held for held in parameters if held.splits or held.order}
        self._entered: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        """Those of a subclass whose own `step` is running."""

    def is_muons_step(self, optimizer: Optimizer) -> bool:
        """For a hook before a step. Under a subclass with a `step` of its own, that is the second such hook."""
        if not isinstance(optimizer, Muon):
            return False
        if optimizer in self._entered or inspect.unwrap(type(optimizer).step) is inspect.unwrap(Muon.step):
            return True
        self._entered.add(optimizer)
        Muon([torch.empty(0, 0)])  # a class's `step` runs hooks only once the class has had an instance
        return False

    def after_step(self, optimizer: Optimizer) -> None:
        self._entered.discard(optimizer)

    def closure_for(self, optimizer: Any, closure: Callable[[], object] | None = None) -> Callable[[], object]:
        """It takes the arguments of Muon's `step`."""

        def then_swap_groups() -> object:
            loss = closure() if closure else None
            optimizer.param_groups = self._one_matrix_at_a_time(optimizer, optimizer.param_groups)
            return loss

        return then_swap_groups

    def _one_matrix_at_a_time(self, optimizer: Optimizer, groups: list[_Group]) -> Iterator[_Group]:
        optimizer.param_groups = groups  # Muon's loop has begun, and nothing else is to see this iterator
        for group in groups:
            yield group | {"params": [parameter for parameter in group["params"] if parameter not in self._held]}
            for parameter in group["params"]:
                if parameter in self._held and parameter.grad is not None:
                    with _made_whole(self._held[parameter], parameter.grad, optimizer) as matrix:
                        yield group | {"params": [matrix]}


@contextlib.contextmanager
def _made_whole(held: ShardedParameter, gradient: torch.Tensor, optimizer: Optimizer) -> Iterator[torch.Tensor]:
    """A plain stand-in for the parameter, with its whole gradient and state. Their shards then get the changes."""
    shard, state = local(held.parameter), optimizer.state[held.parameter]
    matrix = shard.new_zeros(held.parameter.shape, device=held.device)
    held.place(matrix, 0)  # a weight's update depends on no other weight, so the rest need not be gathered
    matrix.grad = held.whole(gradient).contiguous()
    optimizer.state[matrix] = {
        key: held.whole(entry).contiguous() if isinstance(entry, DTensor) else entry for key, entry in state.items()
    }
    try:
        yield matrix
    finally:
        updated = optimizer.state.pop(matrix)
    assert updated, "Muon asked for the next group before it had updated this one"
    shard.copy_(held.shard_of(matrix))
    for key, entry in updated.items():
        if isinstance(entry, torch.Tensor) and entry.shape == matrix.shape:
            state[key] = held.like(held.shard_of(entry).clone(memory_format=torch.contiguous_format))
        else:
            state[key] = entry
