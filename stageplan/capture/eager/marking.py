"""Within a trace, puts a marker in the place of a call that is to be eager.

A region that has a *trunk* is the *front* of its module's call: all that runs before the trunk's. The marker gives the
trunk's arguments, and the trunk is traced. If the module then does more than to rearrange results, the trace resumes
its code at that call, with variables that the marker gives too.
"""

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import nn

from stageplan.capture.continuation import skipping_to
from stageplan.capture.eager.call import FOR_TRUNK, RESULT, STORED, VARIABLE, WRITTEN, EagerCall, PassedOn
from stageplan.capture.eager.callees import (
    Callee,
    Choice,
    Unfit,
    Unsuitable,
    WrongArguments,
    callees_of,
)
from stageplan.capture.eager.invocation import STATEMENT, Invocation
from stageplan.capture.eager.isolation import Isolation
from stageplan.capture.eager.layers.calls import layers_within
from stageplan.capture.eager.rehearsing.forms import Forms, rehearsed_forms
from stageplan.capture.eager.rehearsing.rehearsal import Rehearsal
from stageplan.capture.eager.rehearsing.samples import Form, Samples
from stageplan.capture.eager.rehearsing.sparing import made_up
from stageplan.capture.eager.rehearsing.stand_in_weights import StandInWeights
from stageplan.capture.eager.state import OwnState
from stageplan.capture.guards import SYMBOLIC
from stageplan.capture.packed import ReadsPacked, refusing_packed_reads
from stageplan.capture.state.trees import Leaves, Path, filled, leaves_of, mapped
from stageplan.capture.state.valueless import Valueless
from stageplan.capture.state.variables import NoVariables, Number, StandIns
from stageplan.capture.task import Task
from stageplan.capture.tracing.call_log import logged
from stageplan.capture.tracing.frames import stack_of
from stageplan.capture.tracing.markers import MARKER, MarkedCall
from stageplan.errors import described
from stageplan.integrations.tracing import settings_for_running
from stageplan.ir.blocks import digest
from stageplan.modules import calling_instead, holding
from stageplan.torch_internals import (
    FakeTensor,
    as_if_not_exporting,
    traced_node,
    unobserved,
    untraced,
    version_of,
)

T = TypeVar("T")


_PLAIN = (type(None), bool, int, float, str, torch.dtype)


def modules_of(callee: Callee, choice: Choice) -> dict[str, nn.Module]:
    """By path. A trunk's are not the region's."""
    if callee.module is None:
        return {}
    traced = set(callee.module.get_submodule(choice.trunk).modules()) if choice.trunk else ()
    return {path: module for path, module in callee.module.named_modules(prefix=callee.name) if module not in traced}


@dataclass
class Marking:
    """For one traced forward pass."""

    task: Task
    device: torch.device
    own: Mapping[str, torch.Tensor]
    """The model's parameters and buffers, as they are outside the trace."""
    samples: Samples
    pictures: Mapping[torch.Tensor, torch.Tensor]
    stand_ins: StandIns
    isolation: Isolation
    marked: list[MarkedCall]
    is_rehearsing: bool = False

    def __post_init__(self) -> None:
        model = self.task.model
        self._weights = StandInWeights(model)
        buffers = {traced: self.own[name] for name, traced in model.named_buffers()}
        with untraced():
            self._buffers = {t: made_up(own.shape, own.dtype) if own.is_meta else own for t, own in buffers.items()}

    def call(self, callee: Callee, choice: Choice, function: Callable[..., Any], arguments: tuple[Any, Any]) -> Any:
        """What the trace gets for the call. `function` runs the callee's own code."""
        around = [each for each in callees_of(stack_of(sys._getframe()), self.task) if each != callee]
        leaves = leaves_of(arguments)
        if objection := self._objection_to(leaves):
            raise WrongArguments(objection, [*around, callee])
        with _refusing([*around, callee]):
            rehearsal, tensors = self._rehearsal(callee, choice, arguments, leaves)
            forms = self._outside_the_trace(lambda: rehearsed_forms(rehearsal))
            if choice.has_rule and any(path[0] != RESULT for path in forms.tensors):
                raise Unfit("it writes to an argument, or stores a tensor.")
        for size in self.samples.sizes(has_rows=False):
            if size.node.hint in forms.fixed_lengths:
                int(size)  # the graph then holds for this one alone

        number, weights = len(self.marked), self._weights.taken_by(rehearsal.invocation, forms)
        self.marked.append(MarkedCall(None, (), ()))  # the trunk's calls come later
        operands = tensors, [self._weights.traced[name] for name in weights]
        detached = self._weights.results_without_gradient(forms, weights)
        made = self._marker(number, [*operands[0], *operands[1]], forms, detached, leaves)
        versions = {tensor: version_of(tensor) for tensor in (*tensors, *made.values())}

        selected = {path: made[path][made[mask]] for path, mask in forms.selections.items()}
        given = _traced_form(callee, forms, made | selected, leaves)
        invocation = dataclasses.replace(rehearsal.invocation, written=[p[1] for p in made if p[0] == WRITTEN])
        if invocation.trunk is not None:
            self._forbid_changes_to({kind: given[kind] for kind in (FOR_TRUNK, VARIABLE, STORED)}, [*around, callee])
            result = invocation.trunk(*given[FOR_TRUNK][0], **given[FOR_TRUNK][1])
        with _refusing([*around, callee]):
            if invocation.trunk is not None and not choice.resumes:
                invocation, given[RESULT] = self._after_trunk(rehearsal, invocation, forms, result, leaves)
            self._isolate(invocation.state, forms, given, versions, [*around, *[callee] * choice.resumes])

        plain = {path: leaf for path, leaf in (*leaves.items(), *forms.fixed.items()) if type(leaf) in _PLAIN}
        call = EagerCall(
            invocation,
            reason=choice.reason,
            trunk_path=choice.trunk and f"{callee.name}.{choice.trunk}".lstrip("."),
            identity=f"{callee.title}, {digest(number, choice.trunk, plain, [*made], [*invocation.modes.values()])}",
            slots=[self._weights.made_up[name].slots for name in weights],
            lent_layers=() if choice.has_rule else self._weights.lent_layers(invocation, forms, weights, len(tensors)),
            results=list(made),
            selections=forms.selections,
            without_gradient=detached,
            fixed=forms.fixed,
            ignored=forms.varying | forms.unchecked,
            measured=forms.measured(rehearsal),
            tensor_count=len(tensors),
            has_rule=choice.has_rule,
        )
        shapes, dtypes = zip(*((form.shape, form.dtype) for form in forms.tensors.values()))
        names = "tensors", "weights", "numbers", "shape", "dtype"
        self.marked[number] = MarkedCall(call, (*operands, rehearsal.numbers, shapes, dtypes), (), names)
        if invocation.trunk is None or not choice.resumes:
            return given[RESULT]
        statement = (variables := dict(given[VARIABLE])).pop(STATEMENT)
        with calling_instead(invocation.trunk, lambda *args, **kwargs: result), skipping_to(statement, variables):
            return function(*arguments[0], **arguments[1])

    def _forbid_changes_to(self, tree: Any, around: list[Callee]) -> None:
        """The trace has copies of a front's lists and dicts, so a change to one would not reach its other names."""
        before = leaves_of(tree)

        def has_changed() -> bool:
            after = leaves_of(tree)
            return after.keys() != before.keys() or any(after[path] is not leaf for path, leaf in before.items())

        self.isolation.forbid(has_changed, "changes a list or a dict that an eager region has made", around)

    def _objection_to(self, arguments: Leaves) -> str | None:
        for leaf in arguments.values():
            if type(leaf) is Number:
                leaf.refuse()
            if isinstance(leaf, Valueless | nn.Module):
                return f"it is given {'a module' if isinstance(leaf, nn.Module) else repr(leaf)}."
        tensors = [leaf for leaf in arguments.values() if isinstance(leaf, torch.Tensor)]
        with unobserved():
            sizes = [*arguments.values(), *(size for tensor in logged(tensors) for size in tensor.shape)]
        if any(isinstance(size, SYMBOLIC) and not size.node.has_hint() for size in sizes):
            return "it is given something whose size depends on values."
        has_ids = any(tensor not in self.pictures and not tensor.is_floating_point() for tensor in tensors)
        if not has_ids and any(tensor in self.pictures for tensor in tensors):
            return "it is given pictures without the text that they go with."
        return None

    def _rehearsal(
        self, callee: Callee, choice: Choice, arguments: tuple[Any, Any], leaves: Leaves
    ) -> tuple[Rehearsal, list[torch.Tensor]]:
        """With the tensors that the operator takes."""
        tensors = {path: leaf for path, leaf in leaves.items() if isinstance(leaf, torch.Tensor)}
        numbers = {path: leaf for path, leaf in leaves.items() if isinstance(leaf, SYMBOLIC)}
        spans = {path: self.pictures[tensor] for path, tensor in tensors.items() if tensor in self.pictures}
        state = OwnState(callee, modules_of(callee, choice))
        reach = self.isolation.reach_of(state, callee.module)
        reached = (module for module in self.task.model.modules() if reach.path_to(module) is not None)
        invocation = Invocation(
            callee,
            filled(arguments, dict.fromkeys([*tensors, *numbers], ...)),
            paths=[*tensors, *numbers],
            pictures=list(spans),
            modes={module: settings_for_running(module) for module in reached},
            grad_enabled=torch.is_grad_enabled(),
            state=state,
            layers=layers_within(callee, state.modules),
            trunk=callee.target.get_submodule(choice.trunk) if choice.trunk else None,
            resumes=choice.resumes,
        )
        self.samples.look()
        operands, kind = [*tensors.values(), *spans.values()], self.device.type
        with unobserved():
            traced = [(traced_node(t), Form.of(t) if isinstance(t, FakeTensor) else t) for t in operands]
        autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        originals = [self.own[name] for name in self._weights.traced]
        return Rehearsal(
            invocation, traced, [*numbers.values()], self.samples, self._weights.made_up, originals, autocast
        ), operands

    def _outside_the_trace(self, work: Callable[[], T]) -> T:
        """Export's modes belong to its thread."""

        def watched() -> T:
            weights = {name: weight.made_up for name, weight in self._weights.made_up.items()}
            with refusing_packed_reads(self.task.model, weights):
                return work()

        self.is_rehearsing = True
        try:
            with (
                self.isolation.unnoticed(),
                self.stand_ins.lifted(),
                as_if_not_exporting(),
                holding(self.task.model, self._buffers),
                ThreadPoolExecutor(1) as thread,
            ):
                return thread.submit(watched).result()
        finally:
            self.is_rehearsing = False

    def _marker(
        self, number: int, operands: list[torch.Tensor], forms: Forms, detached: Sequence[Path], arguments: Leaves
    ) -> Leaves:
        """Its results. Those that the call leaves in its arguments are written there."""
        likes = [torch.empty(form.shape, dtype=form.dtype, device=self.device) for form in forms.tensors.values()]
        made = dict(zip(forms.tensors, MARKER(operands, likes, number)))
        made |= {path: made[path].detach() for path in detached}
        for path in (path for path in made if path[0] == WRITTEN):
            arguments[path[1]].copy_(made[path])
        return made

    def _after_trunk(
        self, rehearsal: Rehearsal, invocation: Invocation, forms: Forms, result: Any, arguments: Leaves
    ) -> tuple[Invocation, Any]:
        """What the module returns, once its trunk has returned this. `forms` gains what each run must return."""
        name = f"what {invocation.callee.title} gets from its trunk"
        traced = {path: leaf for path, leaf in leaves_of(result).items() if isinstance(leaf, (torch.Tensor, *SYMBOLIC))}
        with untraced():
            stand_ins = {path: Valueless.like(None, name) for path in traced}
        invocation = dataclasses.replace(invocation, trunk_result=filled(result, stand_ins))
        whole = dataclasses.replace(rehearsal, invocation=invocation)
        last = self._outside_the_trace(lambda: whole.run(forms.runs[0].variant))
        forms.add_results_after_trunk(last, may_gain=bool(invocation.pictures))
        sources = {id(stand_in): traced[path] for path, stand_in in stand_ins.items()}
        returned = _traced_form(invocation.callee, forms, {}, arguments, last.given)[RESULT]
        return invocation, mapped(returned, lambda _, leaf: sources.get(id(leaf), leaf))

    def _isolate(
        self, state: OwnState, forms: Forms, given: Any, versions: Mapping[torch.Tensor, int], around: list[Callee]
    ) -> None:
        """From the rest of the trace. A marker's results have memory of their own, where the call's may not."""
        stored = {address: None for run in forms.runs for address in run.given[STORED]}
        stored |= {address: item for address, item in given[STORED].items() if (STORED, address) not in forms.varying}
        self.isolation.hide(state, stored, around)
        state.is_rehearsing = False

        def writes_to_shared_memory() -> bool:
            state.is_written_to = any(version_of(tensor) != version for tensor, version in versions.items())
            return state.is_written_to and any(run.shares_memory for run in forms.runs)

        lost = [leaf for leaf in leaves_of(given[RESULT]).values() if isinstance(leaf, Valueless)]
        self.isolation.forbid(writes_to_shared_memory, "writes to what an eager region takes or gives", around)
        self.isolation.forbid(lambda: any(each.was_used for each in lost), "uses a result whose form varies", around)


@contextlib.contextmanager
def _refusing(callees: list[Callee]) -> Iterator[None]:
    try:
        yield
    except (NoVariables, ReadsPacked):
        raise
    except Exception as error:
        why = str(error) if isinstance(error, Unfit) else f"on made-up weights it raises {described(error)}"
        raise Unsuitable(why, callees) from error


def _traced_form(callee: Callee, forms: Forms, made: Leaves, arguments: Leaves, tree: Any = None) -> dict[str, Any]:
    """What the call gives to the trace. It has the form of the rehearsal that gave most."""

    def traced(path: Path, leaf: Any) -> Any:
        if path[:2] in forms.varying:
            with untraced():
                return Valueless.like(None, f"A result of {callee.title}", "its form depends on values.")
        return made[path] if path in made else arguments.get(leaf.path) if isinstance(leaf, PassedOn) else leaf

    return mapped(tree or max((run.given for run in forms.runs), key=lambda each: len(leaves_of(each))), traced)
