"""Traces a task with `torch.export`, or says why it cannot be traced."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.autograd import Function
from torch.export import Dim
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from stageplan.capture.batch import Batch, spans_name
from stageplan.capture.eager.callees import Choices, Untraceable, callees_of
from stageplan.capture.eager.regions import EagerRegions
from stageplan.capture.float8 import marking_float8
from stageplan.capture.guards import SYMBOLIC
from stageplan.capture.packed import refusing_packed_reads
from stageplan.capture.scans import marking_scans
from stageplan.capture.state.reads import Reads
from stageplan.capture.state.valueless import Valueless
from stageplan.capture.state.variables import NoVariables, StandIns
from stageplan.capture.task import Mode, Task
from stageplan.capture.tracing.contents import Contents
from stageplan.capture.tracing.frames import frames_of, locate
from stageplan.capture.tracing.markers import functions_behind, marking
from stageplan.capture.tracing.plain_tensors import PlainTensors
from stageplan.capture.tracing.python_state import keeping_state
from stageplan.capture.tracing.repeated_layers import RepeatedLayers
from stageplan.capture.tracing.seeds import watching_seeds
from stageplan.capture.tracing.watcher import TooLarge, Watcher
from stageplan.errors import CaptureError
from stageplan.integrations.fused_head import spelling_out_fused_heads
from stageplan.integrations.tracing import configured_for_tracing
from stageplan.ir import Output, Role
from stageplan.ir.outputs import Results
from stageplan.modules import copy_attributes, holding, in_place_of, named_tensors, restoring_dicts
from stageplan.torch_internals import (
    FakeTensorMode,
    backward_hook_owners,
    pytree,
    without_fake_tensor_cache,
    without_stack_traces,
)

_CONSTANTS = (type(None), bool, int, float, str)
_NO_BRANCHING = (
    "Python code branches on a tensor's value, and a graph can hold only one side. "
    "Compute both sides and choose with torch.where, or decide outside the model and pass a flag."
)


class _Branch(CaptureError):
    """No shortcut of the trace is at fault."""


@dataclass(frozen=True)
class OutputForm:
    """The structure of a model's output, to put predicted tensors back into."""

    spec: Any
    leaves: tuple[Any, ...]
    """Each leaf that is not a tensor."""

    def fill(self, tensors: Mapping[Output, object]) -> Any:
        leaves = [tensors.get(Output(Role.PREDICTION, at), leaf) for at, leaf in enumerate(self.leaves)]
        return pytree.tree_unflatten(leaves, self.spec)


@dataclass(frozen=True)
class Request:
    """To trace a task for a whole batch of `rows` rows, with the other sizes of `batch`."""

    task: Task
    batch: Batch
    rows: int
    mode: Mode
    device: torch.device
    reads: Reads
    eager: Choices

    @property
    def with_gradients(self) -> bool:
        return self.mode == "train" or (self.mode == "call" and not self.task.is_under_no_grad)


class _Traced(nn.Module):
    """Export looks for tensors in a module's attributes, and undoes writes to them. So this has only the model."""

    def __init__(self, model: nn.Module, run: Callable[[list[torch.Tensor]], list[torch.Tensor]]) -> None:
        super().__init__()
        self.model, self.run = model, run

    def forward(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        return self.run(tensors)


@dataclass
class Trace:
    """One export of a task, and what was seen on the way."""

    request: Request
    repeats: RepeatedLayers | None
    contents: Contents
    output_form: OutputForm | None = None

    def export(self, marked: Sequence[type[Function]]) -> None:
        request, batch, model = self.request, self.request.batch, self.request.task.model
        with FakeTensorMode():
            fakes, inputs = _fake_weights(request), _fake_inputs(request)
        spans = set(map(spans_name, batch.pictures))
        dynamic = [_dynamic_dims(t, dim, name in spans) for t, (name, dim) in zip(inputs, batch.dims.items())]
        if all(dim is None for dim in batch.dims.values()):  # fixed sizes then let any dimension be split
            dynamic = [{} for _ in inputs]
        self._regions = EagerRegions(request.task, batch, request.reads, request.eager, request.device)
        module = _Traced(model, functools.partial(self._run, named_tensors(model), fakes))
        with (
            # Export leaves copies in the place of a module's lists and dicts, which would part them from their aliases.
            restoring_dicts(map(vars, model.modules())),
            holding(model, fakes),
            configured_for_tracing(model),
            spelling_out_fused_heads(),
            self._regions.intercepting(),
            marking(marked) as self.function_calls,
            marking_scans(model, request.device, self.function_calls),
            marking_float8(self.function_calls),
            torch.set_grad_enabled(request.with_gradients),
            torch.autocast(request.device.type, enabled=False),  # the caller's is not the model's own
            without_stack_traces(),
            torch.compiler.set_stance("force_eager"),  # FlexAttention would compile its functions, and hide them
        ):
            # Where the user has chosen eval mode, parts keep theirs, such as a dropout that is left on to draw samples.
            if request.mode in ("evaluate", "predict") and model.training:
                model.eval()
            self.exported = torch.export.export(module, (inputs,), dynamic_shapes=(dynamic,), strict=False)

    @property
    def repeated_calls(self) -> Sequence[tuple[str, str]]:
        return self.repeats.calls if self.repeats else ()

    def _run(
        self, own: Mapping[str, torch.Tensor], fakes: Mapping[torch.Tensor, torch.Tensor], tensors: list[torch.Tensor]
    ) -> list[torch.Tensor]:
        request, task, batch = self.request, self.request.task, self.request.batch
        for name, tensor in named_tensors(task.model).items():  # export has put tensors of its own in their place
            copy_attributes(fakes[own[name]], tensor)
        inputs = dict(zip(batch.tensors, tensors))
        self.stand_ins = StandIns(task.variables, request.reads)
        with contextlib.ExitStack() as stack:
            # With symbolic sizes, caching an operator's result takes as long as working it out. Long traces gain.
            uncached = stack.enter_context(contextlib.ExitStack())
            uncached.enter_context(without_fake_tensor_cache(tensors[0]))
            seeds = stack.enter_context(watching_seeds(request.device))
            stack.enter_context(self.stand_ins.for_numbers_and_lists())
            self.effects = stack.enter_context(keeping_state(task, request.reads, self.stand_ins))
            stack.enter_context(self.stand_ins.for_others())
            stack.enter_context(self._regions.during(inputs, own, self.stand_ins, self.function_calls))
            self.watcher = Watcher(
                task=task,
                regions=self._regions,
                batch_sizes={name: inputs[name].shape[dim] for name, dim in batch.dims.items() if dim is not None},
                traced={own[name]: traced for name, traced in task.model.named_parameters()},
                plain_tensors=PlainTensors(request.device),
                contents=self.contents,
                stand_ins=self.stand_ins,
                seeds=seeds,
                operands=self.effects.operands,
                on_long_trace=uncached.close,
            )
            stack.enter_context(self.watcher)
            stack.enter_context(refusing_packed_reads(task.model, dict(task.model.named_parameters())))
            as_traced = stack.enter_context(self.repeats.taken(task.model, self.watcher)) if self.repeats else dict
            try:
                output, target = task.call(batch, inputs)
                output = task.output_fn(output, target) if task.output_fn is not None else output
                outputs = (
                    self._flatten(output)
                    if request.mode in ("predict", "call")
                    else self._regions.scoring().score(output, target)
                )
            except GuardOnDataDependentSymNode as error:  # export would print all that it has traced
                raise _Branch(_NO_BRANCHING) from error
            outputs = as_traced(outputs | self.contents.checks)
        self.watcher.finish()
        self.outputs: list[Output] = list(outputs)
        self.functions = functions_behind(outputs.values())
        return list(outputs.values())

    def _flatten(self, output: Any) -> Results:
        leaves, spec = pytree.tree_flatten(output)
        leaves = [... if isinstance(leaf, Valueless) else leaf for leaf in leaves]
        self.output_form = OutputForm(spec, tuple(leaf if type(leaf) in _CONSTANTS else None for leaf in leaves))
        tensors = {
            Output(Role.PREDICTION, at): leaf for at, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)
        }
        for leaf in leaves:
            if not isinstance(leaf, torch.Tensor) and type(leaf) not in _CONSTANTS:
                what = "a size" if isinstance(leaf, SYMBOLIC) else f"an instance of {type(leaf).__name__}"
                what = "a tensor whose shape depends on values" if leaf is ... else what
                problem = f"The model's output holds {what}, and only tensors in tuples, lists or dicts are returned."
                if not tensors:
                    raise CaptureError(f"{problem} Return one of those.")
                warnings.warn(f"{problem} It comes back as None.", stacklevel=1)
        return tensors


def trace(request: Request, every_layer: bool) -> Trace:
    if owner := next(backward_hook_owners(request.task.model), None):
        raise CaptureError(
            f"{owner!r} has a backward hook, which cannot be traced. Remove it, or write what it does as a "
            "torch.autograd.Function, which is kept."
        )
    return _export_until_sound(request, every_layer)


def _explained(error: Exception, traced: Trace) -> Exception:
    if isinstance(error, Untraceable | NoVariables):
        return error
    task, place = traced.request.task, locate(error, traced.request.task.model)
    if isinstance(error, CaptureError):
        cause = str(error)
    else:
        first_line = str(error).strip().partition("\n")[0]
        cause = f"{type(error).__name__}: {first_line}\nCheck that the model runs on this batch in one process."
    callees = callees_of([frame for frame, _ in frames_of(error)], task)
    callees += traced.watcher.failed if callees and not isinstance(error, TooLarge) else ()
    message = f"Cannot capture the model {place}\n{cause}" if place and not isinstance(error, TooLarge) else cause
    return Untraceable(message, callees, cause, is_certain=isinstance(error, TooLarge | _Branch))


def _export_until_sound(request: Request, every_layer: bool) -> Trace:
    """Each export tells the next which Functions to mark, which layers repeat, and where a check's condition ends."""
    repeats = None if every_layer else RepeatedLayers(request.with_gradients)
    functions: list[type[Function]] = []
    last_tests: set[int] = set()
    knows_functions = False
    while True:
        traced = Trace(request, repeats, Contents(last_tests))
        try:
            traced.export(functions)
        except Exception as error:
            if not traced.contents.learns_from(error):
                if (explained := _explained(error, traced)) is error:
                    raise
                raise explained from error
            repeats = repeats and RepeatedLayers(request.with_gradients, repeats.choices)
            continue
        unmarked = [function for function in traced.functions if function not in functions]
        if unmarked and knows_functions:
            raise CaptureError(
                f"The autograd.Function {unmarked[0].__name__} is another class in each forward pass, or is not called "
                "in all of them. Define it once, outside `forward`."
            )
        knows_functions = not repeats or repeats.is_sound
        if knows_functions and not unmarked:
            return traced
        functions, repeats = functions + unmarked, repeats and repeats.for_next_trace()


def _fake_weights(request: Request) -> dict[torch.Tensor, torch.Tensor]:
    task, device = request.task, request.device
    fakes = {buffer: torch.empty(buffer.shape, dtype=buffer.dtype, device=device) for buffer in task.model.buffers()}
    for parameter in task.model.parameters():
        empty = torch.empty(parameter.shape, dtype=task.compute_dtype(parameter), device=device)
        fakes[parameter] = in_place_of(parameter, empty)
    for tensor, fake in fakes.items():
        copy_attributes(tensor, fake)
    return fakes


def _fake_inputs(request: Request) -> list[torch.Tensor]:
    """Each is a tensor of its own: export would merge one tensor that is passed under two names."""
    shapes = request.batch.shapes_with_rows(max(request.rows, 2))  # one row would fix the size, and two also serve one
    fakes = []
    for name, real in request.batch.tensors.items():
        fake = torch.empty(shapes[name], dtype=real.dtype, device=request.device)
        fakes.append(fake.requires_grad_(request.mode == "call" and real.requires_grad))
    return fakes


def _dynamic_dims(tensor: torch.Tensor, batch_dim: int | None, is_fixed: bool) -> dict[int, Any]:
    """Sizes stay symbolic where the model allows. An image's do not: they seldom change, and are slow to trace."""
    is_fixed |= tensor.is_floating_point() and tensor.ndim > 3
    return {dim: Dim.AUTO for dim, size in enumerate(tensor.shape) if dim == batch_dim or (size > 1 and not is_fixed)}
