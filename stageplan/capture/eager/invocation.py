"""One run of a region's Python, on given tensors. Rehearsals, probes and steps all run it so."""

import contextlib
import sys
import traceback
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from stageplan.capture.batch import entries_at
from stageplan.capture.continuation import statement_of, variables_from_there
from stageplan.capture.eager.callees import Callee, Unfit
from stageplan.capture.eager.layers.calls import Around, calling_through
from stageplan.capture.eager.layers.lending import Ungathered
from stageplan.capture.eager.state import Changes, OwnState
from stageplan.capture.eager.weights import HOOKS_A_GRADIENT, Weights, in_their_slots
from stageplan.capture.flex import AsPlainAttention
from stageplan.capture.state.trees import Leaves, Path, filled, leaves_of
from stageplan.capture.state.valueless import Valueless
from stageplan.capture.tracing.frames import is_users
from stageplan.integrations.pictures import as_argument
from stageplan.integrations.tracing import always_building_masks, configured_for_tracing
from stageplan.modules import calling_instead
from stageplan.torch_internals import has_gradient_hooks, version_of

STATEMENT = "<statement>"


class Outcome(NamedTuple):
    result: Any
    arguments: Leaves
    """As they were given."""
    written: dict[Path, torch.Tensor]
    """Those of them that it has written in place."""
    changes: Changes
    for_trunk: tuple[Any, Any] | None
    """The positional and keyword arguments with which it has called the trunk."""
    variables: dict[str, Any]
    """If it is to be resumed there: those of its `forward`, and the `STATEMENT` of that call."""


class _AtTrunk(BaseException):
    """Ends a run. The user's `except Exception` lets it pass."""


@dataclass(frozen=True, eq=False)
class Invocation:
    callee: Callee
    arguments: tuple[Any, Any]
    """The positional and the keyword ones, without their tensors and sizes."""
    paths: Sequence[Path]
    """Of the tensors, and then of the sizes."""
    pictures: Sequence[Path]
    """The tensors of which a run takes only its own rows' entries. For each, their spans follow the other tensors."""
    modes: Mapping[nn.Module, Mapping[str, bool]]
    """The attributes that each module has for the run, such as `training`."""
    grad_enabled: bool
    state: OwnState
    layers: Mapping[nn.Module, OwnState]
    trunk: nn.Module | None = None
    """It is not run. The graph has its operators."""
    trunk_result: Any = None
    """What the trunk then returns, with tensors that have no values. Without this, the run ends at the trunk's call."""
    resumes: bool = False
    """Whether the graph also has what follows the trunk's call."""
    written: Collection[Path] = ()
    """The arguments that it is known to write in place. It gets copies of them."""

    def run(
        self,
        tensors: Sequence[torch.Tensor],
        numbers: Sequence[Any],
        weights: Weights,
        at_trunk: Any = lambda caller: None,
        around_layers: Sequence[Around] = (),
    ) -> Outcome:
        count, own = len(tensors) - len(self.pictures), [each for _, each in weights if type(each) is not Ungathered]
        given: Leaves = dict(zip(self.paths, [*tensors[:count], *numbers], strict=True))
        for path, spans in zip(self.pictures, tensors[count:]):
            given[path] = as_argument(entries_at(given[path], spans))
        given |= {path: given[path].clone() for path in self.written}
        args, kwargs = filled(self.arguments, given)
        before = leaves_of((args, kwargs))
        versions = {path: version_of(leaf) for path, leaf in before.items() if isinstance(leaf, torch.Tensor)}

        operands = (*(each for _, each in weights), *tensors)
        device = next((tensor.device for tensor in operands if not tensor.is_cpu), torch.device("cpu"))
        calls, variables = list[tuple[Any, Any]](), dict[str, Any]()
        with (
            self.state.undoing(device) as changes,
            self.state.using(own),
            in_their_slots(weights),
            self._as_traced(),
            self._meeting(calls, variables, at_trunk),
            calling_through(around_layers, list(self.layers)),
        ):
            try:
                result = self._called(args, kwargs, device)
            except _AtTrunk:
                result = None
            finally:
                if any(isinstance(each, Valueless) and each.was_used for each in leaves_of(self.trunk_result).values()):
                    raise Unfit(
                        "it computes with what its trunk returns, which it did not when the model was captured."
                    )

        after = leaves_of((args, kwargs))
        if after.keys() != before.keys() or any(after[path] is not before[path] for path in versions):
            raise Unfit("it changes a list, a dict or an object that it is given.")
        if any(has_gradient_hooks(before[path]) for path in versions):
            raise Unfit(HOOKS_A_GRADIENT)
        if self.trunk is not None and len(calls) != 1:
            raise Unfit(f"it calls its {type(self.trunk).__name__} {len(calls)} times, and not once.")
        written = {path: before[path] for path, version in versions.items() if version_of(before[path]) != version}
        return Outcome(result, before, written, changes, calls[0] if calls else None, variables)

    def _called(self, args: Any, kwargs: Any, device: torch.device) -> Any:
        """A step has only the modes that a rehearsal has needed, since each slows all of torch's functions."""
        state = self.state
        with contextlib.ExitStack() as stack:
            if state.is_rehearsing or state.checkpoints.are_expected:
                stack.enter_context(state.checkpoints.ignoring())
            if device.type == "cpu" and (state.is_rehearsing or state.uses_flex_attention):
                stack.enter_context(torch.compiler.set_stance("force_eager"))
                mode = stack.enter_context(AsPlainAttention())
                stack.callback(
                    lambda: setattr(state, "uses_flex_attention", state.uses_flex_attention or mode.was_needed)
                )
            return self.callee.function(*args, **kwargs)

    @contextlib.contextmanager
    def _as_traced(self) -> Iterator[None]:
        """With the modes and settings under which the rest of the model was traced."""
        with contextlib.ExitStack() as stack:
            for module, modes in self.modes.items():
                if others := {name: vars(module)[name] for name, mode in modes.items() if vars(module)[name] != mode}:
                    stack.callback(vars(module).update, others)
                    vars(module).update(modes)
            if self.callee.module is not None:
                stack.enter_context(configured_for_tracing(self.callee.module))
            if self.trunk is not None:
                stack.enter_context(always_building_masks())
            stack.enter_context(torch.set_grad_enabled(self.grad_enabled and torch.is_grad_enabled()))
            yield

    @contextlib.contextmanager
    def _meeting(self, calls: list[tuple[Any, Any]], variables: dict[str, Any], at_trunk: Any) -> Iterator[None]:
        """Notes the calls of the trunk, and the caller's variables. `at_trunk` is given the caller's frame."""

        def meet(*args: Any, **kwargs: Any) -> Any:
            calls.append(filled((args, kwargs), {}))
            caller = next(frame for frame, _ in traceback.walk_stack(sys._getframe(1)) if is_users(frame))
            at_trunk(caller)
            if self.resumes:
                variables.update(filled(variables_from_there(caller), {}), **{STATEMENT: statement_of(caller)})
            if self.trunk_result is None:
                raise _AtTrunk
            return filled(self.trunk_result, {})

        if self.trunk is None:
            yield
            return
        with calling_instead(self.trunk, meet):
            yield
