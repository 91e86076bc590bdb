"""Catches what a training loop may do to a rank's parameters that would not have one process's effect."""

import contextlib
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim import LBFGS, SGD, Optimizer, Rprop
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from stageplan.errors import InputError
from stageplan.runtime.state.guard.lineage import is_split
from stageplan.runtime.state.state_dict import ModelState
from stageplan.torch_internals import compilers_callback, has_gradient_hooks, unobserved


class MisuseChecks:
    def __init__(self, state: ModelState) -> None:
        parameters, mesh = state.parameters, state.mesh
        self._model, self._buffers, self._released = state.model, state.buffers, dict(state.model.named_parameters())
        self._named = parameters.named
        self._frozen, self._is_pipeline = set(mesh.plan.subject.frozen), mesh.schedule.submeshes > 1
        self._replaced = self._refrozen = ""
        self._checked: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._updates = state.updates
        self._guard, self._parameters = parameters.guard, parameters
        # No call of ours is handed the optimizer. The hooks end with this object.
        checks, ending = weakref.proxy(self), contextlib.ExitStack()
        ending.enter_context(self._guard.active())
        ending.enter_context(
            register_optimizer_step_pre_hook(lambda *call: checks._before_update(bool(compilers_callback()), *call))
        )
        ending.enter_context(register_optimizer_step_post_hook(lambda optimizer, *_: checks._after_update(optimizer)))
        ending.enter_context(register_module_module_registration_hook(lambda *added: checks._before_adding(*added)))
        self.close = weakref.finalize(self, ending.close)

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
        self._parameters.check_loaded()
        if self._replaced:
            raise InputError(
                f"{self._replaced} was added to the model, removed or replaced after parallelize. The plan is for the "
                "model as it was. Undo that, or save with parallel.full_state_dict() and parallelize a new model."
            )
        if differentiated is None:
            return
        for name, argument in differentiated.items():
            if isinstance(argument, torch.Tensor) and argument.requires_grad:
                raise InputError(
                    f"Input {name!r} requires a gradient, which step computes only for the model's parameters. Call "
                    "the ParallelModel itself, and run your own backward. Or pass it with detach()."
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

    def _before_adding(self, parent: nn.Module, _: str, child: nn.Module | None) -> None:
        """To any module."""
        if child is None or not isinstance(parent, DistributedDataParallel | nn.DataParallel):
            return
        if not {*self._named.values(), self._parameters.placeholder}.isdisjoint(child.parameters()):
            raise InputError(
                f"{type(parent).__name__} cannot wrap a ParallelModel, which already sums the ranks' gradients. Call "
                "it as it is. Under Lightning, use the strategy that docs/calls.md shows."
            )

    @torch.compiler.disable
    def _before_update(self, is_compiled: bool, optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        """Returns other arguments for the optimizer's `step`, if it needs any."""
        if optimizer not in self._checked:
            self._check_optimizer(optimizer)
            self._checked.add(optimizer)
        if self._parameters.unsummed:
            self._check_summed(optimizer)
        has_stand_ins = self._updates.wants_stand_ins(optimizer, is_compiled)
        if has_stand_ins or type(optimizer).__module__.split(".")[:2] == ["torch", "optim"]:
            self._guard.switch(False, optimizer)
        return ((optimizer, self._updates.closure_for(*args, **kwargs)), {}) if has_stand_ins else None

    @torch.compiler.disable
    def _after_update(self, optimizer: Optimizer) -> None:
        self._guard.switch(True, optimizer)

    def _check_summed(self, optimizer: Optimizer) -> None:
        given = {parameter for group in optimizer.param_groups for parameter in group["params"]}
        if any(
            each in given and each.grad is not None for each in map(self._named.__getitem__, self._parameters.unsummed)
        ):
            raise InputError("The last backward ran under no_sync, so the ranks' gradients have not been summed yet.")

    def _check_optimizer(self, optimizer: Optimizer) -> None:
        ours = set(self._named.values())
        own = [parameter for group in optimizer.param_groups for parameter in group["params"] if parameter in ours]
        kind, has_shards = type(optimizer).__name__, any(map(is_split, own))
        if own and isinstance(optimizer, LBFGS) and (has_shards or self._is_pipeline):
            raise InputError(
                f"{kind} needs the whole model's gradient, and this rank has a part of it. Use an elementwise "
                "optimizer such as AdamW, or pin Layout(pp=1, tp=1, zero=0)."
            )
        if has_shards and isinstance(optimizer, Rprop):
            raise InputError(
                f"torch's {kind} cannot update sharded parameters. Use another optimizer, such as AdamW, or pin "
                "Layout(tp=1, zero=0)."
            )
        if own and isinstance(optimizer, SGD) and optimizer.defaults["fused"]:
            raise InputError("torch's fused SGD cannot update DTensors. Leave out fused=True.")
