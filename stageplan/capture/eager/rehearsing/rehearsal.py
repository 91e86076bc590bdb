"""Runs a region on made-up weights and a few of the example's rows, to see what it gives, writes and costs."""

import dataclasses
import gc
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction

from stageplan.capture.continuation import statement_of
from stageplan.capture.eager.call import FOR_TRUNK, RESULT, VARIABLE, PassedOn, all_given, shares_memory
from stageplan.capture.eager.callees import Unfit
from stageplan.capture.eager.invocation import Invocation, Outcome
from stageplan.capture.eager.layers.recomputing import SavedBytes
from stageplan.capture.eager.layers.usage import Usage
from stageplan.capture.eager.measured import Measured
from stageplan.capture.eager.rehearsing.samples import Form, Samples, Variant, number_for
from stageplan.capture.eager.rehearsing.sparing import Sparing, is_hollow, made_up
from stageplan.capture.eager.weights import CHANGES_A_PARAMETER, Slots
from stageplan.capture.state.reads import Address, Snapshot
from stageplan.capture.state.trees import Path, leaves_of, mapped
from stageplan.capture.state.valueless import Valueless
from stageplan.capture.tracing.markers import functions_behind
from stageplan.capture.tracing.raising import is_always_reached
from stageplan.ir.traits import SDPA
from stageplan.ir.work import Work
from stageplan.torch_internals import CALL_WITH_HOOKS, CPU_FLASH, is_inside_a_function, seeded_generator, storage_id

_CPU = torch.device("cpu")
_REENTRANT_CHECKPOINT = CheckpointFunction.forward.__code__


class Rehearsed(NamedTuple):
    variant: Variant
    given: dict[str, Any]
    """`all_given`, with a `Form` or a `PassedOn` for each tensor."""
    usage: Usage
    measured: Measured
    shares_memory: bool


class Weight(NamedTuple):
    slots: Slots
    made_up: torch.Tensor

    @classmethod
    def like(cls, slots: Slots, form: Form) -> "Weight":
        values = made_up(form.shape, form.dtype, is_weight=True, may_be_hollow=True)
        with torch.enable_grad():  # as in a step, it is no leaf
            return cls(slots, values.requires_grad_(form.requires_grad).view(form.shape))


class _Calls(TorchFunctionMode):
    has_hook = False
    autocast: torch.dtype | None = None

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("backward", "grad"):
            raise Unfit("it runs a backward pass inside the forward pass.")
        if (kwargs or {}).get("generator") is not None:
            raise Unfit("it draws from a torch.Generator, which a second run could not repeat. Leave out generator=.")
        callers = traceback.walk_stack(sys._getframe()) if is_inside_a_function() else ()
        if any(frame.f_code is _REENTRANT_CHECKPOINT for frame, _ in callers):
            raise Unfit("it calls torch's checkpoint in the form that runs a backward. Pass use_reentrant=False.")
        if kind := next(filter(torch.is_autocast_enabled, ("cpu", "cuda")), None):
            self.autocast = torch.get_autocast_dtype(kind)
        self.has_hook |= name == "register_hook"
        is_fused = name == SDPA and len(args) > 2 and args[0].ndim == 4 and args[0].shape[-1] == args[2].shape[-1]
        if is_fused and any(map(is_hollow, args[:3])):  # for whose strides torch would keep all the scores
            return CPU_FLASH(*args[:3])[0]
        return func(*args, **(kwargs or {}))


@dataclass(frozen=True)
class Rehearsal:
    """Of one call in a trace. It runs outside that trace."""

    invocation: Invocation
    tensors: Sequence[tuple[fx.Node | None, Form | torch.Tensor]]
    """Each traced one with its node, or else a plain one."""
    numbers: Sequence[Any]
    samples: Samples
    weights: Mapping[str, Weight]
    """All the model's."""
    originals: Iterable[torch.Tensor]
    autocast: torch.dtype | None

    def run(self, variant: Variant, with_backward: bool = False) -> Rehearsed:
        sparing = Sparing(self.originals, self.invocation.state.reads.plain_tensors())
        given = {weight.made_up.untyped_storage() for weight in self.weights.values()}
        sparing.unreal.update(given)
        with seeded_generator(_CPU) as generator:
            generator.manual_seed(len(variant.rows))
            rehearsed = self._run(variant, sparing, with_backward)
        if not given.issuperset(sparing.unreal):
            gc.collect()
        if not given.issuperset(sparing.unreal):
            raise Unfit("it keeps a result in a place that stageplan does not watch.")
        return rehearsed

    def _run(self, variant: Variant, sparing: Sparing, with_backward: bool) -> Rehearsed:
        with sparing:
            values = self.samples.values(self.tensors, variant, sparing)
            leaves = [t.detach().requires_grad_(form.requires_grad) for t, (_, form) in zip(values, self.tensors)]
            tensors = [leaf.clone() for leaf in leaves]

        sparing.start_counting()
        calls, saved, usage = _Calls(), SavedBytes(), Usage(sparing, self.invocation.state, self.weights)
        weights = [weight.made_up for weight in self.weights.values()]
        autocast = torch.autocast("cpu", self.autocast, enabled=bool(self.autocast), cache_enabled=False)
        with sparing, calls, autocast, torch.autograd.graph.saved_tensors_hooks(saved.save, lambda tensor: tensor):
            numbers = number_for(tuple(self.numbers), self.samples.numbers(variant))
            around = [usage.around, saved.around] if with_backward else [usage.around]
            outcome = self.invocation.run(tensors, numbers, [*self.weights.values()], self._at_trunk(), around)
        if not sparing.written.isdisjoint(map(storage_id, weights)):
            raise Unfit(CHANGES_A_PARAMETER)

        tree = all_given(outcome, {place: item for place, item in outcome.changes.items() if type(place) is Address})
        results = [leaf for leaf in leaves_of(tree).values() if type(leaf) is torch.Tensor]
        is_linear = not calls.has_hook and not functions_behind(results)
        usage.finish(results)
        forward, dispatches = sparing.kernels, sparing.dispatches
        used = [self.weights[name].made_up for name in usage.readers]
        sparing.start_counting()
        if with_backward and (ends := [result for result in results if result.requires_grad]):
            with sparing:
                seeds = [sparing.made_up(end.shape, end.dtype) for end in ends]
                torch.autograd.grad(ends, [t for t in (*leaves, *weights) if t.requires_grad], seeds, allow_unused=True)

        operands = set(map(storage_id, (*tensors, *weights)))
        floats = [t.dtype for t in (*used, *results) if t.is_floating_point()]
        work = Work(
            forward,
            sparing.kernels,
            dispatches=(dispatches, sparing.dispatches),
            saved_bytes=sum(saved.sizes(operands)),
            temporary_bytes=2 * max(saved.sizes(operands), default=0),
            dtype=self.autocast or min(floats, key=lambda dtype: dtype.itemsize, default=torch.float32),
        )
        measured = Measured(work, is_linear, sparing.has_batch_norm, calls.autocast)
        if (sizes := saved.if_recomputed(operands)) and sum(sizes) < work.saved_bytes and not sparing.has_batch_norm:
            again = work._replace(
                backward=[*work.forward, *work.backward],
                dispatches=(dispatches, dispatches + sparing.dispatches),
                saved_bytes=sizes[0],
                temporary_bytes=sizes[1] + work.temporary_bytes,
            )
            measured = measured._replace(with_recomputed_layers=again)
        return Rehearsed(
            variant, mapped(tree, _former(outcome)), usage, measured, shares_memory(leaves_of(tree), outcome)
        )

    def _at_trunk(self) -> Callable[[FrameType], None]:
        """The trunk is traced on its own, so it must find all as it was at the region's start."""
        invocation, reads = self.invocation, self.invocation.state.reads
        snapshot = Snapshot(reads) if invocation.trunk is not None else None

        def check(caller: FrameType) -> None:
            is_sure = is_always_reached(caller) or (invocation.resumes and invocation.pictures)  # it goes by its config
            if caller.f_code.co_name != "forward" or not is_sure:
                raise Unfit("it may not call its trunk.")
            if invocation.resumes and not (
                statement_of(caller) and caller.f_locals.get("self") is invocation.callee.module
            ):
                raise Unfit("it cannot be resumed at the call of its trunk.")
            modes = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")
            own = {id(vars(module)) for module in invocation.state.modules.values()}
            changed = (a for a in (snapshot.changes() if snapshot else ()) if not reads.is_a_weight(a))
            owners = (reads.entries.get(reads.owner_of(a)) for a in changed if a.key != (CALL_WITH_HOOKS,))
            shares_state = any(not owner or id(getattr(owner.item, "__dict__", None)) not in own for owner in owners)
            if shares_state or modes != (invocation.grad_enabled, bool(self.autocast)):
                raise Unfit("it changes how its trunk runs.")

        return check


def _former(outcome: Outcome) -> Callable[[Path, Any], Any]:
    given = {id(leaf): path for path, leaf in outcome.arguments.items() if path not in outcome.written}

    def form_of(path: Path, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor) or isinstance(leaf, Valueless):
            return leaf
        if outcome.for_trunk and path[0] in (FOR_TRUNK, VARIABLE, RESULT) and id(leaf) in given:
            return PassedOn(given[id(leaf)])
        is_mask = leaf.dtype == torch.bool and leaf.ndim == 2
        return dataclasses.replace(Form.of(leaf), trues=int(leaf.sum()) if is_mask else None)

    return form_of
