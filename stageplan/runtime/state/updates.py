"""Has Adam, and optimizers that cannot update a DTensor (`integrations/optimizers.py`), work on plain *stand-ins*.

Muon and Adafactor get each parameter whole, in the model's own order. Left to DTensor, each product of Muon's iteration
would be a sum of parts that were rounded to bfloat16 one by one. Those with 8-bit state get this rank's shard.
So does Adam, whose operators would each take DTensor longer to dispatch than a small parameter takes to update.

An optimizer's `step` calls its closure, and then goes through `param_groups`. So it gets a closure that puts an
iterator in their place. That hands out groups of stand-ins, and keeps the results when the next group is asked for.
Between steps, all state that has a parameter's shape is a DTensor like it.
"""

import contextlib
import inspect
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from stageplan.errors import InputError
from stageplan.integrations import optimizers
from stageplan.integrations.optimizers import State, needs_of
from stageplan.runtime.state.sharded import ShardedParameter
from stageplan.torch_internals import laid_out_as, local

_Group = dict[str, Any]
_ADAMS = (torch.optim.Adam, torch.optim.AdamW)


class Updates:
    def __init__(self, held: Mapping[str, ShardedParameter], model: torch.nn.Module) -> None:
        self._held, self._model = held, model
        self._names = {each.parameter: name for name, each in held.items()}

    def wants_stand_ins(self, optimizer: Optimizer, is_compiled: bool) -> bool:
        """For a hook before a step. Under a subclass with a `step` of its own, that is a hook within that."""
        kind = type(optimizer)
        if not (kind in _ADAMS or needs_of(kind)) or self._names.keys().isdisjoint(_parameters(optimizer.param_groups)):
            return False
        if is_compiled and kind in _ADAMS:  # it would use up the iterator, and has no dispatch to save
            return False
        if is_compiled:
            raise InputError(f"The step of {kind.__name__} cannot be compiled under a plan. Call it as it is.")
        stock: Any = optimizers.stock_class(kind)
        step, running = (
            inspect.unwrap(kind.step),
            (frame.f_code for frame, _ in traceback.walk_stack(inspect.currentframe())),
        )
        if step is inspect.unwrap(stock.step) or step.__code__ in running:
            return True
        stock([torch.empty(0, 0)])  # a class's `step` runs hooks only once the class has had an instance
        return False

    def closure_for(self, optimizer: Any, closure: Callable[[], object] | None = None) -> Callable[[], object]:
        """It takes the arguments of the optimizer's `step`."""
        optimizers.prepare_for_step(optimizer)
        groups = self._one_at_a_time if needs_of(type(optimizer)) == "whole tensors" else self._with_plain_shards

        def then_swap_groups() -> object:
            loss = closure() if closure else None
            optimizer.param_groups = groups(optimizer, optimizer.param_groups)
            return loss

        return then_swap_groups

    def _one_at_a_time(self, optimizer: Optimizer, groups: list[_Group]) -> Iterator[_Group]:
        optimizer.param_groups = groups  # the optimizer's loop has begun, and nothing else is to see this iterator
        for group in groups:
            yield group | {"params": [parameter for parameter in group["params"] if parameter not in self._names]}
            for parameter in group["params"]:
                if parameter in self._names and parameter.grad is not None:
                    with _made_whole(self._held[self._names[parameter]], parameter.grad, optimizer) as whole:
                        yield group | {"params": [whole]}

    def _with_plain_shards(self, optimizer: Optimizer, groups: list[_Group]) -> Iterator[_Group]:
        optimizer.param_groups, packs = groups, is_packed(optimizer)

        def plain(parameter: Any, stack: contextlib.ExitStack) -> torch.Tensor:
            if parameter not in self._names or (gradient := parameter.grad) is None:
                return parameter
            if gradient.placements != parameter.placements:  # the user has assigned it
                gradient = gradient.redistribute(placements=parameter.placements)
            if packs:
                shard = stack.enter_context(self._stand_in(optimizer, parameter))
                shard.grad = _not_empty(local(gradient))
            elif _lie_alike(parameter, optimizer.state[parameter]):
                shard = _with_a_dimension(local(parameter).detach())
                shard.grad = _with_a_dimension(local(gradient))
            else:
                return parameter
            return stack.enter_context(_with_state_of(parameter, shard, optimizer))

        for group in groups:
            with contextlib.ExitStack() as stack:
                given = [plain(parameter, stack) for parameter in group["params"]]
                if not packs:  # Adam's `foreach` cannot mix the two kinds. bitsandbytes goes by places in groups.
                    yield group | {"params": [each for each in given if isinstance(each, DTensor)]}
                yield group | {"params": [each for each in given if packs or not isinstance(each, DTensor)]}

    @contextlib.contextmanager
    def _stand_in(self, optimizer: Optimizer, parameter: DTensor) -> Iterator[torch.Tensor]:
        shard, in_the_model = _not_empty(local(parameter)), self._model.get_parameter(self._names[parameter])
        with optimizers.with_settings_of(optimizer, shard, [parameter, in_the_model]):
            yield shard

    def load_packed(self, optimizer: Optimizer, place: tuple[int, int], saved: State) -> None:
        """From what `portable_state` has given under any plan, for the parameter at that place in the groups."""
        parameter = optimizer.param_groups[place[0]]["params"][place[1]]
        own = {key: _not_empty(local(each)) if isinstance(each, DTensor) else each for key, each in saved.items()}
        with self._stand_in(optimizer, parameter) as shard:
            optimizer.state[parameter] = _like(parameter, optimizers.packed(optimizer, place, shard, own))


def is_packed(optimizer: Optimizer) -> bool:
    """Whether its state depends on where the shards begin and end."""
    return needs_of(type(optimizer)) == "plain shards"


def portable_state(optimizer: Optimizer, parameter: DTensor) -> State:
    """The parameter's, in a form that does not."""
    state = optimizer.state.get(parameter, {})
    if not is_packed(optimizer):
        return state
    state, is_empty = optimizers.unpacked(_on_this_rank(state)), not local(parameter).numel()
    if is_empty:
        state |= {key: torch.empty(local(parameter).shape) for key, each in state.items() if getattr(each, "ndim", 0)}
    return _like(parameter, state)


def _parameters(groups: Iterable[_Group]) -> Iterator[torch.Tensor]:
    return (parameter for group in groups for parameter in group["params"])


def _lie_alike(parameter: DTensor, state: State) -> bool:
    """The user may have loaded moments with other placements."""
    moments = (each for key, each in state.items() if key != "step")
    return all(isinstance(each, DTensor) and each.placements == parameter.placements for each in moments)


@contextlib.contextmanager
def _with_state_of(parameter: DTensor, shard: torch.Tensor, optimizer: Optimizer) -> Iterator[torch.Tensor]:
    """What the optimizer adds to the stand-in's state, or replaces in it, goes to the parameter's."""
    lent = _on_this_rank(optimizer.state[parameter])
    optimizer.state[shard] = dict(lent)
    try:
        yield shard
    finally:
        changed = {key: each for key, each in optimizer.state.pop(shard).items() if lent.get(key) is not each}
        optimizer.state[parameter] |= _like(parameter, changed)


def _with_a_dimension(shard: torch.Tensor) -> torch.Tensor:
    """That tells a scalar's moments from its count of steps."""
    return shard if shard.ndim else shard[None]


def _not_empty(shard: torch.Tensor) -> torch.Tensor:
    """A kernel cannot be launched for no elements."""
    return _with_a_dimension(shard.detach()) if shard.numel() else shard.new_zeros(1)


def _on_this_rank(state: State) -> State:
    return {key: _with_a_dimension(local(each)) if isinstance(each, DTensor) else each for key, each in state.items()}


def _like(parameter: DTensor, state: State) -> State:
    shape = local(parameter).shape

    def entry(each: Any) -> Any:
        if not isinstance(each, torch.Tensor) or each.shape != (shape or (1,)):
            return each
        return laid_out_as(parameter, each if shape else each[0])

    return {key: entry(each) for key, each in state.items()}


@contextlib.contextmanager
def _made_whole(held: ShardedParameter, gradient: torch.Tensor, optimizer: Optimizer) -> Iterator[torch.Tensor]:
    """A plain stand-in for the parameter, with its whole gradient and state. Their shards then get the changes."""
    shard, state = local(held.parameter), optimizer.state[held.parameter]

    def whole_entry(entry: Any) -> Any:
        if isinstance(entry, DTensor):
            return held.whole(entry).contiguous()
        return entry.to(held.device) if isinstance(entry, torch.Tensor) and entry.ndim else entry

    if isinstance(optimizer, torch.optim.Muon):  # its update of a weight depends on no other, so none is gathered
        held.place(whole := shard.new_zeros(held.parameter.shape, device=held.device), 0)
    else:
        whole = held.whole(held.parameter).contiguous()
    whole.grad = held.whole(gradient).contiguous()
    optimizer.state[whole] = {key: whole_entry(entry) for key, entry in state.items()}
    try:
        yield whole
    finally:
        updated = optimizer.state.pop(whole)
    assert updated, "the optimizer asked for the next group before it had updated this one"
    shard.copy_(held.shard_of(whole))
    for key, entry in updated.items():
        if isinstance(entry, torch.Tensor) and entry.shape == whole.shape and entry.ndim:
            state[key] = held.like(held.shard_of(entry).clone(memory_format=torch.contiguous_format))
        else:
            state[key] = entry
