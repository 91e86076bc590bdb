"""Tells a sharded module's calls apart, and checks that the ranks pass the shards of one batch."""

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from stageplan.api.auto_parallel.forward import Forward
from stageplan.api.auto_parallel.signature import Signature
from stageplan.api.example import Example
from stageplan.capture.batch import take_tensors
from stageplan.capture.capture import Capture
from stageplan.capture.task import Task
from stageplan.errors import InputError
from stageplan.ir.blocks import digest
from stageplan.plan.plan import Plan
from stageplan.runtime.batch_check import check_has_values
from stageplan.runtime.distributed.hosts import is_fake
from stageplan.runtime.programs import ShapeCache
from stageplan.torch_internals import hook_ids, pytree, version_of

Shapes = Mapping[str, tuple[int, ...]]


def kind_of_call(model: torch.nn.Module, inputs: object) -> str:
    """Equal for calls that one graph can serve, if it holds for their sizes."""
    tensors, slots, _ = take_tensors(inputs)
    settings = [
        (id(type(module)), hook_ids(module), list(map(_setting, vars(module).values()))) for module in model.modules()
    ]
    kinds = [(tensor.ndim, tensor.dtype, tensor.requires_grad) for tensor in (*tensors.values(), *model.parameters())]
    return digest(slots, settings, kinds)


def _setting(item: object) -> object:
    if type(item) in (bool, int, float, str):
        return item
    if isinstance(item, torch.Tensor):
        return id(item), item.is_inference() or version_of(item)
    return id(item) if isinstance(item, FunctionType | BuiltinFunctionType) else None


class Calls:
    def __init__(self, task: Task, signature: Signature, example: Example, kind: str, plan: Plan) -> None:
        """`kind` is that of the call which `example` is for."""
        self._task, self._signature, self._sample = task, signature, example.subject.input_shapes
        hosts = signature.axes.hosts
        self._programs = example.programs(hosts, plan, tuple(hosts.gather(kind)), "Replicated inputs keep it whole.")
        self._forwards = ShapeCache[Forward]()
        self._last: tuple[object, Forward] | None = None
        self._settings: list[object] = []
        """Kept, so that nothing else takes an id that a kind of call goes by."""

    def __deepcopy__(self, copies: dict[int, Any]) -> "Calls":
        """For a copy of the model, on the same process groups."""
        twin = copy.copy(self)
        twin._task = dataclasses.replace(self._task, model=copy.deepcopy(self._task.model, copies))
        twin._programs, twin._forwards, twin._last = self._programs.fork(), ShapeCache(), None
        return twin

    def __call__(self, given: object) -> object:
        inputs = pytree.tree_map_only(DTensor, DTensor.to_local, given)

        def describe() -> tuple[str, Shapes]:
            self._signature.check_placements(given)
            tensors = take_tensors(inputs)[0]
            check_has_values(tensors)
            return kind_of_call(self._task.model, inputs), {name: tuple(each.shape) for name, each in tensors.items()}

        axes = self._signature.axes
        try:
            is_as_before = self._last is not None and self._last[0] == describe()
        except InputError:  # all ranks raise it below
            is_as_before = False
        if axes.greatest(0 if is_as_before else 1) or not self._last:
            call = axes.hosts.together(describe)
            kinds, local_shapes = zip(*axes.hosts.gather(call))
            shapes = self._whole_shapes(local_shapes)
            forward = self._forwards.get((kinds, tuple(shapes.values())), lambda: self._lower(inputs, kinds, shapes))
            self._last = call, forward
        return self._last[1](self._task, take_tensors(inputs)[0])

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

    def _lower(self, inputs: object, kinds: tuple[str, ...], shapes: Shapes) -> Forward:
        batch = self._signature.batch(inputs, shapes)

        def capture() -> Capture:
            self._settings += [item for module in self._task.model.modules() for item in vars(module).values()]
            return self._signature.capture(self._task, batch)

        return Forward(self._signature, batch, *self._programs.find(kinds, batch, batch.rows, capture))
