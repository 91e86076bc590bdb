"""Runs the model's own `generate` on gathered weights. Decoding through a training plan would be far slower."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from stageplan.capture.task import Task, cast_floats
from stageplan.modules import calling_instead, copy_attributes, holding, in_place_of, layers_of, restoring_modes
from stageplan.plan.plan import Generation
from stageplan.runtime.checks.opening import exchange
from stageplan.runtime.state.state_dict import ModelState
from stageplan.torch_internals import CALL_WITH_HOOKS, pytree

_DONE = -1


def generation_of(task: Task) -> Generation:
    def size(module: nn.Module) -> int:
        return sum(each.numel() * task.compute_dtype(each).itemsize for each in module.parameters())

    whole, layers = size(task.model), list(map(size, layers_of(task.model).values()))
    return Generation(whole_bytes=whole, least_bytes=whole - sum(layers) + max(layers, default=0))


def generate(state: ModelState, task: Task, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Every rank calls this. An error of the model's own code is returned, once the others have been told of it."""
    mesh, model = state.mesh, state.model

    gathered = functools.partial(gathered_parameters, state, task.compute_dtype)
    held = state.parameters.held.values()
    is_at_hand = (
        mesh.schedule.submeshes == 1
        and not mesh.offloads_state
        and not any(each.splits or each.compute_dtype != each.parameter.dtype for each in held)
    )
    has_room = is_at_hand or mesh.plan.has_room_to_generate(generation_of(task).whole_bytes)
    layers = _LayerByLayer(state, [] if has_room else [*layers_of(model).values()], gathered)
    device, policy = mesh.job.device, task.mp_policy
    args, kwargs = _on_device(tuple(args), device), _on_device(dict(kwargs), device)
    if policy and policy.cast_forward_inputs:
        args, kwargs = cast_floats((args, kwargs), policy.param_dtype)
    state.parameters.end_call()
    resident = gathered([each for each in state.names if each not in layers.parameters])
    with torch.no_grad(), restoring_modes(model), holding(model, resident), layers.serving():
        try:
            result = model.eval().generate(*args, **kwargs)  # type: ignore[operator]
        except Exception as error:
            if layers.has_failed:
                raise
            result = error
    mesh.job.share_failure(result if isinstance(result, Exception) else None)
    return result


def gathered_parameters(
    state: ModelState, dtype_of: Callable[[torch.Tensor], torch.dtype], parameters: Iterable[torch.Tensor]
) -> dict[torch.Tensor, torch.Tensor]:
    """What to put in the model in the place of these. Every rank calls this."""
    wholes = {each: in_place_of(each, state.to_compute_with(state.names[each], dtype_of(each))) for each in parameters}
    for parameter, whole in wholes.items():
        copy_attributes(parameter, whole)
    return wholes


def _on_device(tree: Any, device: torch.device) -> Any:
    return pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), tree)


class _LayerByLayer:
    """The ranks say which layer each needs next, and all gather one of those, until none needs any."""

    def __init__(
        self, state: ModelState, layers: Sequence[nn.Module], gathered: Callable[..., Mapping[torch.Tensor, Any]]
    ) -> None:
        self._job, self._layers, self._gathered = state.mesh.job, layers, gathered
        self._by_layer = [list(layer.parameters()) for layer in layers]
        self.parameters = {parameter for own in self._by_layer for parameter in own}
        self._latest, self.has_failed = -1, False

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for at, layer in enumerate(self._layers):
                own = getattr(layer, CALL_WITH_HOOKS)
                stack.enter_context(calling_instead(layer, functools.partial(self._call, at, own)))
            yield
        if self._layers:
            self._wait_for(_DONE)

    def _call(self, at: int, own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with holding(self._layers[at], self._wait_for(at)):
            return own(*args, **kwargs)

    def _wait_for(self, wanted: int) -> Mapping[torch.Tensor, torch.Tensor]:
        self.has_failed, weights = True, None  # until the ranks are in step again
        while weights is None and (asked := set(exchange(self._job, wanted)) - {_DONE}):
            # Going round in order brings ranks that are at different layers together.
            self._latest = min(asked, key=lambda at: (at - self._latest - 1) % len(self._layers))
            weights = self._gathered(self._by_layer[self._latest])
            weights = weights if self._latest == wanted else None
        self.has_failed = False
        return weights or {}
