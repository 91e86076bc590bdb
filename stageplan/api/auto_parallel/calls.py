"""Finds the lowered program for each call of a module. Every rank makes the same choices, and they check that."""

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from stageplan.api.auto_parallel.forward import Forward
from stageplan.api.auto_parallel.signature import Signature
from stageplan.api.planner import Example
from stageplan.capture.batch import Batch, take_tensors
from stageplan.capture.task import Task
from stageplan.errors import InputError
from stageplan.ir.blocks import digest
from stageplan.ir.graph import Sizes
from stageplan.lower.program import Program
from stageplan.plan.plan import Plan
from stageplan.runtime.dist.hosts import is_fake
from stageplan.search.adapt import adapt
from stageplan.torch_internals import hook_ids, pytree, version_of

_MOST_SHAPES_KEPT = 64
Shapes = Mapping[str, tuple[int, ...]]


def kind_of_call(model: torch.nn.Module, inputs: Any) -> str:
    """Equal for calls that one graph can serve, if it holds for their sizes."""
    tensors, slots, _ = take_tensors(inputs)
    settings = [
        (id(type(module)), hook_ids(module), list(map(_setting, vars(module).values()))) for module in model.modules()
    ]
    kinds = [(tensor.ndim, tensor.dtype, tensor.requires_grad) for tensor in (*tensors.values(), *model.parameters())]
    return digest(slots, settings, kinds)


def _setting(item: Any) -> Any:
    if type(item) in (bool, int, float, str):
        return item
    if isinstance(item, torch.Tensor):
        return id(item), item.is_inference() or version_of(item)
    return id(item) if isinstance(item, FunctionType | BuiltinFunctionType) else None


class Calls:
    def __init__(self, task: Task, signature: Signature, example: Example, kind: str, plan: Plan) -> None:
        """`kind` is that of the call which `example` is for."""
        self._task, self._signature, self._element_bytes, self._plan = task, signature, example.element_bytes, plan
        self._sample = example.subject.input_shapes
        self._programs = {tuple(signature.axes.hosts.gather(kind)): [Program(example.capture, plan)]}
        self._lowered: dict[object, Forward] = {}
        self._last: tuple[object, Forward] | None = None
        self._settings: list[object] = []
        """Kept, so that nothing else takes an id that a kind of call goes by."""

    def __deepcopy__(self, copies: dict[int, Any]) -> "Calls":
        """For a copy of the model, on the same process groups."""
        twin = copy.copy(self)
        twin._task = dataclasses.replace(self._task, model=copy.deepcopy(self._task.model, copies))
        twin._programs, twin._lowered, twin._last = {k: list(v) for k, v in self._programs.items()}, {}, None
        return twin

    def __call__(self, given: Any) -> Any:
        inputs = pytree.tree_map_only(DTensor, DTensor.to_local, given)

        def describe() -> tuple[str, Shapes]:
            self._signature.check_placements(given)
            shapes = {name: tuple(tensor.shape) for name, tensor in take_tensors(inputs)[0].items()}
            return kind_of_call(self._task.model, inputs), shapes

        axes = self._signature.axes
        try:
            is_as_before = self._last is not None and self._last[0] == describe()
        except InputError:  # all ranks raise it below
            is_as_before = False
        if axes.greatest(not is_as_before) or not self._last:
            call = axes.hosts.together(describe)
            kinds, shapes = zip(*axes.hosts.gather(call))
            self._last = call, self._find(inputs, kinds, self._whole_shapes(shapes))
        return self._last[1](take_tensors(inputs)[0])

    def _whole_shapes(self, every: Sequence[Shapes]) -> Shapes:
        """From the shapes on each rank."""
        axes, placements, sample = self._signature.axes, self._signature.inputs, self._sample
        for shapes in every:
            if shapes.keys() != sample.keys() or any(len(shapes[name]) != len(sample[name]) for name in shapes):
                raise InputError(f"The inputs are {shapes}. Pass them as the sample inputs were passed: {sample}.")
        whole = {name: axes.whole_shape([each[name] for each in every], placements[name]) for name in sample}
        for name, shape in whole.items() if not is_fake() else ():
            found = [each[name] for each in every]
            if found != [axes.local_shape(shape, placements[name], at) for at in axes.coordinates]:
                raise InputError(
                    f"The ranks pass the shapes {found} for input {name!r}, which are not the shards of one tensor "
                    f"placed as {placements[name]}. Cut it as torch.chunk does."
                )
        return whole

    def _find(self, inputs: Any, kinds: tuple[str, ...], shapes: Shapes) -> Forward:
        key = kinds, tuple(shapes.values())
        if key not in self._lowered:
            if len(self._lowered) == _MOST_SHAPES_KEPT:
                del self._lowered[next(iter(self._lowered))]
            batch = self._signature.batch(inputs, shapes)
            self._lowered[key] = Forward(self._task, self._signature, batch, *self._program(batch, kinds))
        return self._lowered[key]

    def _program(self, batch: Batch, kinds: tuple[str, ...]) -> tuple[Program, Sizes]:
        programs, hosts = self._programs.setdefault(kinds, []), self._signature.axes.hosts
        for program in programs:
            if (sizes := program.capture.sizes_for(batch, batch.rows)) and program.holds_at(sizes):
                return program, sizes
        new = self._signature.capture(self._task, batch)
        if not (program := Program(new, self._plan)).holds_at(new.sizes):
            program = Program(new, hosts.from_first_rank(lambda: adapt(self._plan, new, self._element_bytes)))
        programs.append(program)
        self._settings += [item for module in self._task.model.modules() for item in vars(module).values()]
        return program, new.sizes
