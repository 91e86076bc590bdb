"""A sharded module's calls, in which the ranks pass the shards of one batch."""

import copy
import functools
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from stageplan.api.auto_parallel.passes import Lowered, ShardedPasses
from stageplan.api.auto_parallel.signature import Signature
from stageplan.capture.batch import Batch, take_tensors
from stageplan.errors import InputError
from stageplan.runtime.calls.call import Call
from stageplan.runtime.calls.opening import kind_of_call, open_call
from stageplan.runtime.calls.part import Shapes
from stageplan.runtime.calls.weights import Weights
from stageplan.runtime.checks.batch import check_has_values
from stageplan.runtime.distributed.hosts import first_other, is_fake
from stageplan.runtime.programs import ProgramCache
from stageplan.torch_internals import is_inside_a_function, pytree


def as_given(inputs: object) -> Batch:
    """With no dimension taken for rows."""
    return Batch.of(inputs, None, dict.fromkeys(take_tensors(inputs)[0]), needs_rows=False)


class Calls:
    def __init__(self, signature: Signature, sample: Shapes, programs: ProgramCache) -> None:
        self.signature, self._sample, self._programs = signature, sample, programs
        self._tracker, self._count, model = programs.tracker, 0, programs.tracker.task.model
        self._weights = Weights(lambda: dict(model.named_parameters()))

    def __deepcopy__(self, copies: dict[int, Any]) -> "Calls":
        """For a copy of the model, on the same process groups."""
        model = copy.deepcopy(self._tracker.task.model, copies)
        return Calls(self.signature, self._sample, self._programs.for_model(model))

    def __call__(self, given: object) -> object:
        hosts, inputs = self.signature.axes.hosts, pytree.tree_map_only(DTensor, DTensor.to_local, given)
        # A reentrant checkpoint's first pass does not count: its second must run the same graph, for the same dropout.
        is_under_no_grad = not torch.is_grad_enabled() and not is_inside_a_function()

        def read() -> tuple[str, Batch]:
            self.signature.check_placements(given)
            check_has_values((batch := as_given(inputs)).tensors)
            self._tracker.task.numbers.update(batch.numbers)
            self._tracker.has_changed()
            return f"the module{' under no_grad' * is_under_no_grad}", batch

        batches = open_call(hosts, read, self._programs, compares_values=False)
        shapes = self._whole_shapes(batches.shapes)
        if other := first_other(batches.structures):
            raise InputError(f"Ranks 0 and {other} pass other dtypes, numbers or flags, or not the same requires_grad.")
        kind = kind_of_call("", is_under_no_grad, batches.own, batches.orders)
        lower = functools.partial(self._lower, inputs, shapes, kind, batches.states, is_under_no_grad)
        lowered = self._programs.lowered((kind, batches.states, tuple(shapes.values())), lower)
        self._count += 1
        passes = ShardedPasses(lowered, batches.own.tensors, self._programs)
        call = Call(self._count, hosts, self._tracker, self._weights, [passes])
        return call.forward(batches.own.tensors, torch.is_grad_enabled())

    def _whole_shapes(self, every: Sequence[Shapes]) -> Shapes:
        """From the shapes on each rank."""
        axes, placements, sample = self.signature.axes, self.signature.inputs, self._sample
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

    def _lower(
        self, inputs: object, shapes: Shapes, kind: Hashable, states: Hashable, is_under_no_grad: bool
    ) -> Lowered:
        batch = self.signature.batch(inputs, shapes)
        capture = functools.partial(self.signature.capture, is_under_no_grad=is_under_no_grad)
        program, sizes = self._programs.find(kind, states, batch, batch.rows, capture)
        return Lowered.of(self.signature, batch, program, sizes, self._tracker)
