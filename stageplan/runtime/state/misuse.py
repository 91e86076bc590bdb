"""Catches what a training loop may do to a rank's parameters that would not have one process's effect."""

import sys
import traceback
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.utils import clip_grad
from torch.optim import LBFGS, SGD, Adafactor, Optimizer, Rprop
from torch.optim.optimizer import register_optimizer_step_pre_hook

from stageplan.errors import InputError
from stageplan.runtime.distributed.mesh import Mesh
from stageplan.runtime.state.buffers import Buffers
from stageplan.runtime.state.parameters import Parameters
from stageplan.torch_internals import has_gradient_hooks, pytree, storage_id, unobserved


class MisuseChecks:
    def __init__(self, model: nn.Module, parameters: Parameters, buffers: Buffers, mesh: Mesh) -> None:
        self._model, self._buffers, self._released = model, buffers, dict(model.named_parameters())
        self._named = {name: held.parameter for name, held in parameters.held.items()}
        self._frozen, self._is_pipeline = set(mesh.plan.subject.frozen), mesh.schedule.submeshes > 1
        self._storages = list(map(storage_id, self._named.values()))
        self._replaced = self._refrozen = ""
        self._checked: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._watched: weakref.ref[torch.Tensor] | None = None
        self._clippings: list[None] = []
        self._watching = _watching(self._clippings)
        # No call of ours is handed the optimizer. The hook ends with this object.
        check = weakref.WeakMethod(self._before_update)
        hook = register_optimizer_step_pre_hook(lambda optimizer, *_: (method := check()) and method(optimizer))
        self.close = weakref.finalize(self, hook.remove)

    def look_at_model(self) -> None:
        """After a change to the user's model. What is found holds until the next change."""
        now = dict(self._model.named_parameters())
        names = (name for name in {**now, **self._released} if now.get(name) is not self._released.get(name))
        self._replaced = next(names, "") or ("" if self._buffers.are_in_place() else "A buffer, or its module,")
        with unobserved():
            self._refrozen = next((n for n, p in now.items() if p.requires_grad == (n in self._frozen)), "")
        if not self._replaced:
            self._buffers.move_to_device()

    def before_call(self, differentiated: Mapping[str, object] | None) -> None:
        """`differentiated` has the arguments of a call that computes gradients."""
        self._stop_watching()
        if self._replaced:
            raise InputError(
                f"{self._replaced} was added to the model, removed or replaced after parallelize. The plan is for the "
                "model as it was. Undo that, or save with parallel.full_state_dict() and parallelize a new model."
            )
        if lost := self.lost_assignment():
            raise InputError(lost)
        if differentiated is None:
            return
        for name, argument in differentiated.items():
            if isinstance(argument, torch.Tensor) and argument.requires_grad:
                raise InputError(
                    f"Input {name!r} requires a gradient, which step computes only for the model's parameters. Make "
                    "what computes it a part of the model. If that is not trained, pass it with detach()."
                )
        for name, parameter in self._named.items():
            if self._refrozen or parameter.requires_grad == (name in self._frozen):
                name = self._refrozen or name
                raise InputError(f"requires_grad of {name} has changed. Freeze and unfreeze before parallelize.")
            if has_gradient_hooks(parameter):
                raise InputError(
                    f"{name} has a gradient hook, which would not see the whole batch's gradient. Remove it, and work "
                    "on .grad after parallel.step."
                )

    def lost_assignment(self) -> str | None:
        """What to tell the user of one, once. It has changed nothing, so the job can go on."""
        before, self._storages = self._storages, list(map(storage_id, self._named.values()))
        if before == self._storages:
            return None
        name = next(name for name, old, new in zip(self._named, before, self._storages) if old != new)
        return (
            f"{name}.data was assigned to, which has no effect on a sharded parameter. Write into it instead: "
            "`with torch.no_grad(): parameter.copy_(...)`."
        )

    def _before_update(self, optimizer: Optimizer) -> None:
        self._stop_watching()
        if optimizer in self._checked:
            return
        ours = set(self._named.values())
        own = [parameter for group in optimizer.param_groups for parameter in group["params"] if parameter in ours]
        kind, is_split = type(optimizer).__name__, any(map(_is_split, own))
        if own and isinstance(optimizer, LBFGS) and (is_split or self._is_pipeline):
            raise InputError(
                f"{kind} needs the whole model's gradient, and this rank has a part of it. Use an elementwise "
                "optimizer such as AdamW, or pin Layout(pp=1, tp=1, zero=0)."
            )
        if is_split and isinstance(optimizer, Adafactor | Rprop):
            raise InputError(
                f"torch's {kind} cannot update sharded parameters. Use another optimizer, such as AdamW, or pin "
                "Layout(tp=1, zero=0)."
            )
        if own and isinstance(optimizer, SGD) and optimizer.defaults["fused"]:
            raise InputError("torch's fused SGD cannot update DTensors. Leave out fused=True.")
        self._checked.add(optimizer)

    def after_step(self) -> None:
        """torch's own clipping would take this stage's norm for the model's. One gradient looks out for that."""
        if not self._is_pipeline or self._clippings:
            return
        gradients = (parameter.grad for parameter in self._named.values())
        if (gradient := next((each for each in gradients if each is not None), None)) is not None:
            gradient.__class__ = self._watching
            self._watched = weakref.ref(gradient)

    def _stop_watching(self) -> None:
        if self._watched and (gradient := self._watched()) is not None:
            gradient.__class__ = DTensor
        self._watched = None


def _is_split(parameter: DTensor) -> bool:
    return any(each.is_shard() and ranks > 1 for each, ranks in zip(parameter.placements, parameter.device_mesh.shape))


def _watching(clippings: list[None]) -> type[DTensor]:
    """A class for a gradient that warns when torch's clipping takes its norm, and notes that in `clippings`."""

    class Gradient(DTensor):
        __slots__ = ()

        @classmethod
        def __torch_function__(
            cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
        ) -> Any:
            watched = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if type(leaf) is cls]
            for gradient in watched:
                gradient.__class__ = DTensor  # type: ignore[assignment]
            if "norm" in getattr(func, "__name__", "") and not clippings and _is_called_from(clip_grad.__file__):
                clippings.append(None)
                warnings.warn(
                    "torch's clip_grad_norm_ sees only this rank's pipeline stage, so each stage is clipped by another "
                    "norm than the model's. Use parallel.clip_grad_norm_(max_norm).",
                    stacklevel=2,
                )
            try:
                return func(*args, **(kwargs or {}))
            finally:
                for gradient in watched:
                    gradient.__class__ = cls

    return Gradient


def _is_called_from(filename: str) -> bool:
    return any(frame.f_code.co_filename == filename for frame, _ in traceback.walk_stack(sys._getframe()))


def is_updating() -> bool:
    """Whether an optimizer's step has been interrupted, as by a signal handler."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(f.f_code.co_name == "step" and isinstance(f.f_locals.get("self"), Optimizer) for f in frames)
