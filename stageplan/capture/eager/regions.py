"""Within a trace, puts a marker in the place of each call that is to be eager.

A region that has a *trunk* is the *front* of its module's call: all that runs before the trunk's. The marker gives the
trunk's arguments, and the trunk is traced. What the module does after that must be no more than to rearrange results.
"""

import contextlib
import dataclasses
import functools
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch import nn

from stageplan.capture.batch import Batch, spans_name
from stageplan.capture.eager.call import FOR_TRUNK, RESULT, STORED, WRITTEN, EagerCall, PassedOn
from stageplan.capture.eager.callees import LOSS_FN, Callee, Choices, Unsuitable, WrongArguments, callees_of
from stageplan.capture.eager.diverting import diverting
from stageplan.capture.eager.forms import Forms, rehearsed_forms
from stageplan.capture.eager.invocation import Invocation
from stageplan.capture.eager.isolation import Isolation
from stageplan.capture.eager.rehearsal import Rehearsal, Weight
from stageplan.capture.eager.samples import Form, Samples, number_for
from stageplan.capture.eager.sparing import made_up
from stageplan.capture.eager.state import OwnState, Unfit
from stageplan.capture.eager.trees import Leaves, Path, filled, leaves_of, mapped
from stageplan.capture.guards import SYMBOLIC
from stageplan.capture.state.reads import Reads
from stageplan.capture.state.valueless import Valueless
from stageplan.capture.state.variables import NoVariables, Number, StandIns
from stageplan.capture.task import Task
from stageplan.capture.tracing.call_log import logged
from stageplan.capture.tracing.frames import stack_of
from stageplan.capture.tracing.markers import MARKER, MarkedCall
from stageplan.errors import described
from stageplan.integrations.tracing import settings_for_running
from stageplan.ir.blocks import digest
from stageplan.modules import holding, restoring_dicts, slots_of_parameters
from stageplan.torch_internals import (
    FakeTensor,
    as_if_not_exporting,
    traced_node,
    unobserved,
    untraced,
    version_of,
)

T = TypeVar("T")


class EagerRegions:
    """Those of one trace."""

    def __init__(self, task: Task, batch: Batch, reads: Reads, choices: Choices, device: torch.device) -> None:
        self._task, self._batch, self._reads, self._device = task, batch, reads, device
        self._choices, self._is_tracing = choices.by_family, False
        named = (Callee.of_module(path, module) for path, module in task.model.named_modules()) if self._choices else ()
        self._modules = [callee for callee in named if callee.family in self._choices]
        self._originals = dict(task.model.named_parameters())
        self.pictures: dict[torch.Tensor, torch.Tensor] = {}
        """The traced inputs that only a region can take, with their spans."""

    def runs(self, layer: nn.Module) -> bool:
        """Whether a region may run some of that layer's Python."""
        has_functions = any(
            choice.callee.module is None and family != LOSS_FN for family, choice in self._choices.items()
        )
        return has_functions or any(layer in self._modules_of(callee).values() for callee in self._modules)

    @contextlib.contextmanager
    def intercepting(self) -> Iterator[None]:
        """Around the export."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(restoring_dicts(vars(callee.target) for callee in self._modules))
            for callee in self._modules:
                vars(callee.target)["forward"] = self._in_place_of(callee)
            for callee in (choice.callee for choice in self._choices.values()):
                if callee.module is None and callee.family != LOSS_FN and not callee.is_torchs:
                    stack.enter_context(diverting(callee.target, functools.partial(self._in_place_of, callee)))
            yield

    def scoring(self) -> Task:
        """The task whose `score` is to be traced."""
        choice = self._choices.get(LOSS_FN)
        return dataclasses.replace(self._task, loss_fn=self._in_place_of(choice.callee)) if choice else self._task

    def other_form(self, func: Callable[..., Any]) -> Callable[..., Any]:
        """Of a function of torch's."""
        is_eager = self._choices and (callee := Callee.of_torch(func)).family in self._choices
        return self._in_place_of(callee) if is_eager else func

    @contextlib.contextmanager
    def during(
        self,
        inputs: Mapping[str, torch.Tensor],
        own: Mapping[str, torch.Tensor],
        stand_ins: StandIns,
        marked: list[MarkedCall],
    ) -> Iterator[None]:
        """Around the traced forward pass. `own` are the model's parameters and buffers, as they are outside it."""
        self.pictures = {inputs[name]: inputs[spans_name(name)] for name in self._batch.pictures}
        if not self._choices:
            yield
            return
        model, self._stand_ins, self._marked = self._task.model, stand_ins, marked
        self._parameters = dict(model.named_parameters())
        self._buffers = {traced: own[name] for name, traced in model.named_buffers()}
        self._samples, self._weights = Samples(self._batch, inputs, self._buffers), dict[str, Weight]()
        with untraced():
            self._buffers |= {
                traced: made_up(own.shape, own.dtype) for traced, own in self._buffers.items() if own.is_meta
            }
        with Isolation(self._reads, stand_ins) as self._isolation:
            self._is_tracing = True
            try:
                yield
            finally:
                self._is_tracing = False

    def _in_place_of(self, callee: Callee, own: Callable[..., Any] | None = None) -> Callable[..., Any]:
        """`own` runs the callee's own code, if its function no longer does."""
        function = own or callee.function

        @functools.wraps(function, updated=())
        def stub(*args: Any, **kwargs: Any) -> Any:
            return self._call(callee, (args, kwargs)) if self._is_tracing else function(*args, **kwargs)

        return stub

    def _modules_of(self, callee: Callee) -> dict[str, nn.Module]:
        """By path. A trunk's are not the region's."""
        if callee.family == LOSS_FN or callee.module is None:
            return {}
        trunk = self._trunk_of(callee)
        traced = set(trunk.modules()) if trunk is not None else ()
        return {
            path: module for path, module in callee.module.named_modules(prefix=callee.name) if module not in traced
        }

    def _trunk_of(self, callee: Callee) -> nn.Module | None:
        name = self._choices[callee.family].trunk
        return None if name is None else callee.target.get_submodule(name)

    def _call(self, callee: Callee, arguments: tuple[Any, Any]) -> Any:
        around = [each for each in callees_of(stack_of(sys._getframe()), self._task) if each != callee]
        leaves = leaves_of(arguments)
        if objection := self._objection_to(leaves):
            raise WrongArguments(objection, [*around, callee])
        with _refusing([*around, callee]):
            rehearsal, tensors, numbers = self._rehearsal(callee, arguments, leaves)
            forms = self._outside_the_trace(lambda: rehearsed_forms(rehearsal))
            for size in self._samples.sizes(has_rows=False):
                if size.node.hint in forms.fixed_lengths:
                    int(size)  # the graph then holds for this one alone

        weights = self._weights_of(callee, forms)
        detached = self._without_gradient(forms, weights)
        likes = [torch.empty(form.shape, dtype=form.dtype, device=self._device) for form in forms.tensors.values()]
        number = len(self._marked)
        self._marked.append(MarkedCall(None, (), ()))
        traced_weights = [self._parameters[name] for name in weights]
        made = dict(zip(forms.tensors, MARKER([*tensors, *traced_weights], likes, number)))
        made |= {path: made[path].detach() for path in detached}
        for path in (path for path in made if path[0] == WRITTEN):
            leaves[path[1]].copy_(made[path])

        versions = {tensor: version_of(tensor) for tensor in (*tensors, *made.values())}
        selected = {path: made[path][made[mask]] for path, mask in forms.selections.items()}
        given = _traced_form(callee, forms, made | selected, leaves)
        invocation = dataclasses.replace(rehearsal.invocation, written=[p[1] for p in made if p[0] == WRITTEN])
        if invocation.trunk is not None:
            result = invocation.trunk(*given[FOR_TRUNK][0], **given[FOR_TRUNK][1])
            with _refusing([*around, callee]):
                invocation, given[RESULT] = self._after_trunk(rehearsal, invocation, forms, result)
        with _refusing([*around, callee]):
            stored = {address: None for run in forms.runs for address in run.given[STORED]}
            stored |= {
                address: item for address, item in given[STORED].items() if (STORED, address) not in forms.varying
            }
            self._isolation.hide(invocation.state, stored, around)

        invocation.state.is_rehearsing = False
        first, choice = forms.runs[0], self._choices[callee.family]
        sized = [
            *(Form.of(t) if isinstance(t, torch.Tensor) else t for _, t in rehearsal.tensors),
            *forms.tensors.values(),
        ]
        at_first = self._samples.numbers(first.variant)
        tensor_bytes = sum(math.prod(number_for(form.shape, at_first)) * form.dtype.itemsize for form in sized)
        plain = {path: leaf for path, leaf in (*leaves.items(), *forms.fixed.items()) if type(leaf) in _PLAIN}
        call = EagerCall(
            invocation,
            choice.reason,
            choice.trunk and f"{callee.name}.{choice.trunk}".lstrip("."),
            f"{callee.title}, {digest(number, choice.trunk, plain, list(made), list(invocation.modes.values()))}",
            [self._weights[name].slots for name in weights],
            list(made),
            forms.selections,
            detached,
            forms.fixed,
            forms.varying | forms.unchecked,
            first.measured._replace(tensor_bytes=tensor_bytes),
        )
        shapes, dtypes = zip(*((form.shape, form.dtype) for form in forms.tensors.values()))
        self._marked[number] = MarkedCall(call, (tensors, traced_weights, numbers, shapes, dtypes), ())
        self._watch(call, forms, versions, given[RESULT], around)
        return given[RESULT]

    def _watch(
        self, call: EagerCall, forms: Forms, versions: Mapping[torch.Tensor, int], result: Any, around: list[Callee]
    ) -> None:
        """For the rest of the trace. A marker's results have memory of their own, where the call's may not."""

        def writes_to_shared_memory() -> bool:
            call.invocation.state.is_written_to = any(version_of(t) != version for t, version in versions.items())
            return call.invocation.state.is_written_to and any(run.shares_memory for run in forms.runs)

        self._isolation.forbid(
            writes_to_shared_memory, "writes in place to what an eager region takes or gives", around
        )
        lost = [leaf for leaf in leaves_of(result).values() if isinstance(leaf, Valueless)]
        self._isolation.forbid(lambda: any(each.was_used for each in lost), "uses a result whose form varies", around)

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
        self, callee: Callee, arguments: tuple[Any, Any], leaves: Leaves
    ) -> tuple[Rehearsal, list[torch.Tensor], list[Any]]:
        """With the tensors and the numbers that the operator takes."""
        tensors = {path: leaf for path, leaf in leaves.items() if isinstance(leaf, torch.Tensor)}
        numbers = {path: leaf for path, leaf in leaves.items() if isinstance(leaf, SYMBOLIC)}
        spans = {path: self.pictures[tensor] for path, tensor in tensors.items() if tensor in self.pictures}
        modules, trunk = self._modules_of(callee), self._trunk_of(callee)
        invocation = Invocation(
            callee,
            filled(arguments, dict.fromkeys([*tensors, *numbers], ...)),
            [*tensors, *numbers],
            list(spans),
            {module: settings_for_running(module) for module in modules.values()},
            torch.is_grad_enabled(),
            OwnState(callee, modules),
            trunk,
        )
        self._isolation.check_unchanged(invocation.state, callee.module)
        self._samples.look()
        operands = [*tensors.values(), *spans.values()]
        with unobserved():
            traced = [(traced_node(t), Form.of(t) if isinstance(t, FakeTensor) else t) for t in operands]
            forms = {name: Form.of(parameter) for name, parameter in self._parameters.items() if not self._weights}
        with untraced():
            slots = slots_of_parameters(self._task.model) if forms else {}
            self._weights |= {name: Weight.like(slots[self._parameters[name]], form) for name, form in forms.items()}
        kind = self._device.type
        autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        rehearsal = Rehearsal(
            invocation, traced, [*numbers.values()], self._samples, self._weights, self._originals.values(), autocast
        )
        return rehearsal, operands, [*numbers.values()]

    def _outside_the_trace(self, work: Callable[[], T]) -> T:
        """Export's modes belong to its thread."""
        self._is_tracing = False
        try:
            with (
                self._isolation.unnoticed(),
                self._stand_ins.lifted(),
                as_if_not_exporting(),
                holding(self._task.model, self._buffers),
                ThreadPoolExecutor(1) as thread,
            ):
                return thread.submit(work).result()
        finally:
            self._is_tracing = True

    def _weights_of(self, callee: Callee, forms: Forms) -> list[str]:
        """All its modules', since another batch may take other branches, and any others that it has used."""
        own = {p for module in self._modules_of(callee).values() for p in module.parameters(recurse=False)}
        return [n for n, p in self._parameters.items() if p in own or any(n in run.weights for run in forms.runs)]

    def _without_gradient(self, forms: Forms, weights: list[str]) -> list[Path]:
        """Such as a mask or a table of rotations, which would be slow to differentiate."""
        used = {name for run in forms.runs for name in run.weights}
        if any(self._weights[name].made_up.requires_grad for name in set(weights) - used):
            return []
        return [path for path, form in forms.tensors.items() if len(form.shape) > 1 and not form.requires_grad]

    def _after_trunk(
        self, rehearsal: Rehearsal, invocation: Invocation, forms: Forms, result: Any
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
        returned = _traced_form(invocation.callee, forms, {}, {}, last.given)[RESULT]
        return invocation, mapped(returned, lambda _, leaf: sources.get(id(leaf), leaf))


_PLAIN = (type(None), bool, int, float, str, torch.dtype)


@contextlib.contextmanager
def _refusing(callees: list[Callee]) -> Iterator[None]:
    try:
        yield
    except NoVariables:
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
