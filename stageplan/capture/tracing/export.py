"""Traces a task with `torch.export`, or says why it cannot be traced."""

import contextlib
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.autograd import Function
from torch.export import Dim, ExportedProgram
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from stageplan.capture.batch import Batch
from stageplan.capture.guards import SYMBOLIC
from stageplan.capture.state.reads import Reads
from stageplan.capture.state.variables import NoVariables, Source, StandIns
from stageplan.capture.task import Mode, Task, copy_attributes, named_tensors, prepared
from stageplan.capture.tracing.markers import MarkedCall, functions_behind, marking
from stageplan.capture.tracing.plain_tensors import PlainTensors
from stageplan.capture.tracing.python_state import Effects, keeping_state
from stageplan.capture.tracing.repeated_layers import RepeatedLayers
from stageplan.capture.tracing.seeds import watching_seeds
from stageplan.capture.tracing.sites import Sites
from stageplan.capture.tracing.watcher import FixedBatchSize, TooLarge, Watcher, locate
from stageplan.errors import CaptureError
from stageplan.ir.outputs import Output, Results, Role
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
class Trace:
    program: ExportedProgram
    mode: Mode
    device: torch.device
    outputs: Sequence[Output]
    output_form: OutputForm | None
    function_calls: Sequence[MarkedCall]
    first_read_of_contents: str
    repeated_calls: Sequence[tuple[str, str]]
    plain_tensors: PlainTensors
    sites: Sites
    scalars: Mapping[torch.Tensor, Source]
    """The constants that follow from variables."""
    conditions: Sequence[Source]
    effects: Effects


@dataclass(frozen=True)
class Request:
    """To trace a task for a whole batch of `rows` rows, with the other sizes of `batch`."""

    task: Task
    batch: Batch
    rows: int
    mode: Mode
    device: torch.device
    reads: Reads

    @property
    def with_gradients(self) -> bool:
        return self.mode == "train" or (self.mode == "call" and not self.task.is_under_no_grad)


class _Traced(nn.Module):
    """The task as a module from the batch's tensors to a flat list of tensors."""

    def __init__(
        self,
        request: Request,
        fakes: Mapping[torch.Tensor, torch.Tensor],
        notes: dict[str, Any],
        repeats: RepeatedLayers | None,
    ) -> None:
        super().__init__()
        self.model = request.task.model
        self.shortcuts = repeats.taken if repeats else lambda *_: contextlib.nullcontext(lambda outputs: outputs)
        # Export looks for tensors in a module's attributes, and undoes what a forward pass writes to them.
        given = request, {new: old for old, new in fakes.items()}, named_tensors(self.model)
        self.note, self.given = notes.update, lambda: given

    def forward(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        request, own, fakes = self.given()
        task, batch, plain_tensors = request.task, request.batch, PlainTensors(request.device)
        for name, tensor in named_tensors(self.model).items():  # export has put tensors of its own in their place
            copy_attributes(fakes[name], tensor)
        parameters = {own[fakes[name]]: traced for name, traced in self.model.named_parameters()}
        named, stand_ins = dict(zip(batch.tensors, tensors)), StandIns(task.variables, request.reads)
        rows = {name: named[name].shape[dim] for name, dim in batch.dims.items() if dim is not None}
        # With symbolic sizes, to cache an operator's result takes as long as to work it out. Only a long trace gains.
        uncached = contextlib.ExitStack()
        uncached.enter_context(without_fake_tensor_cache(tensors[0]))
        try:
            with (
                uncached,
                watching_seeds(request.device) as seeds,
                stand_ins.for_numbers_and_lists(),
                keeping_state(task, request.reads, operands := set[torch.Tensor](), stand_ins) as effects,
                stand_ins.for_others(),
                Watcher(rows, parameters, plain_tensors, stand_ins, seeds, operands, uncached.close) as watcher,
                self.shortcuts(self.model, watcher) as as_traced,
            ):
                output, target = task.call(batch, named)
                output = task.output_fn(output, target) if task.output_fn is not None else output
                outputs = self._flatten(output) if request.mode in ("predict", "call") else task.score(output, target)
                outputs = as_traced(outputs | watcher.contents.checks)
        except GuardOnDataDependentSymNode as error:  # export would print all that it has traced
            raise CaptureError(_NO_BRANCHING) from error
        watcher.finish()
        self.note(outputs=list(outputs), functions=functions_behind(outputs.values()))
        self.note(first_read_of_contents=watcher.first_read_of_contents, sites=watcher.sites)
        self.note(plain_tensors=plain_tensors, effects=effects)
        self.note(scalars=stand_ins.sources, conditions=tuple(stand_ins.conditions))
        return list(outputs.values())

    def _flatten(self, output: Any) -> Results:
        leaves, spec = pytree.tree_flatten(output)
        self.note(output_form=OutputForm(spec, tuple(leaf if type(leaf) in _CONSTANTS else None for leaf in leaves)))
        tensors = {
            Output(Role.PREDICTION, at): leaf for at, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)
        }
        for leaf in leaves:
            if not isinstance(leaf, torch.Tensor) and type(leaf) not in _CONSTANTS:
                what = "a size" if isinstance(leaf, SYMBOLIC) else f"an instance of {type(leaf).__name__}"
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
    try:
        return _export_until_sound(request, every_layer)
    except FixedBatchSize as error:
        raise CaptureError(str(error)) from None
    except (TooLarge, NoVariables):
        raise
    except Exception as error:
        place = locate(error, request.task.model)
        if isinstance(error, CaptureError):
            cause = str(error)
        else:
            first_line = str(error).strip().partition("\n")[0]
            cause = (
                f"{type(error).__name__}: {first_line}\nCheck that the model runs on this batch in one process, "
                "and that it uses its tensors through torch's operators only."
            )
        raise CaptureError(f"Cannot capture the model {place}\n{cause}" if place else cause) from error


def _export_until_sound(request: Request, every_layer: bool) -> Trace:
    """Each export tells the next which Functions to mark, and which layers repeat."""
    repeats = None if every_layer else RepeatedLayers(request.with_gradients)
    functions: list[type[Function]] = []
    knows_functions = False
    while True:
        traced, found = _export(request, functions, repeats)
        unmarked = [function for function in found if function not in functions]
        if unmarked and knows_functions:
            raise CaptureError(
                f"The autograd.Function {unmarked[0].__name__} is another class in each forward pass, or is not called "
                "in all of them. Define it once, outside `forward`."
            )
        knows_functions = not repeats or repeats.is_sound
        if knows_functions and not unmarked:
            return traced
        functions, repeats = functions + unmarked, repeats and repeats.for_next_trace()


def _export(
    request: Request, functions: Sequence[type[Function]], repeats: RepeatedLayers | None
) -> tuple[Trace, list[type[Function]]]:
    task, batch, mode, device = request.task, request.batch, request.mode, request.device
    with FakeTensorMode():
        fakes: dict[torch.Tensor, torch.Tensor] = {
            buffer: torch.empty(buffer.shape, dtype=buffer.dtype, device=device) for buffer in task.model.buffers()
        }
        for parameter in task.model.parameters():
            fake = torch.empty(parameter.shape, dtype=task.compute_dtype(parameter), device=device)
            fakes[parameter] = nn.Parameter(fake, parameter.requires_grad)
        for tensor, fake in fakes.items():
            copy_attributes(tensor, fake)
        # Each input is a tensor of its own: export would merge one tensor that is passed under two names.
        # One row would fix the batch size at 1, while a graph for two rows also runs one.
        shapes = batch.shapes_with_rows(max(request.rows, 2))
        tensors = [torch.empty(shapes[name], dtype=t.dtype, device=device) for name, t in batch.tensors.items()]
        for fake, real in zip(tensors, batch.tensors.values()):
            fake.requires_grad_(mode == "call" and real.requires_grad)
    has_rows = any(dim is not None for dim in batch.dims.values())  # if not, fixed sizes let any dimension be split
    dynamic = [_dynamic_dims(tensor, dim) if has_rows else {} for tensor, dim in zip(tensors, batch.dims.values())]
    notes: dict[str, Any] = {"output_form": None}
    with (
        prepared(task.model, mode, fakes),
        marking(functions) as calls,
        torch.set_grad_enabled(request.with_gradients),
        torch.autocast(device.type, enabled=False),  # the caller's is not the model's own
        without_stack_traces(),
    ):
        module = _Traced(request, fakes, notes, repeats)
        program = torch.export.export(module, (tensors,), dynamic_shapes=(dynamic,), strict=False)
    found, repeated = notes.pop("functions"), repeats.calls if repeats else ()
    return Trace(program, mode, device, function_calls=calls, repeated_calls=repeated, **notes), found


def _dynamic_dims(tensor: torch.Tensor, batch_dim: int | None) -> dict[int, Any]:
    """Sizes stay symbolic where the model allows. An image's do not: they seldom change, and are slow to trace."""
    is_image = tensor.is_floating_point() and tensor.ndim > 3
    return {dim: Dim.AUTO for dim, size in enumerate(tensor.shape) if dim == batch_dim or (size > 1 and not is_image)}
