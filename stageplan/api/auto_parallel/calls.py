"""Tells a sharded module's calls apart, and checks that the ranks pass the shards of one batch."""

import copy
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from stageplan.api.auto_parallel.forward import Forward
from stageplan.api.auto_parallel.signature import Signature
from stageplan.capture.batch import take_tensors
from stageplan.errors import InputError
from stageplan.ir.blocks import digest
from stageplan.runtime.checks.batch import check_has_values
from stageplan.runtime.distributed.hosts import is_fake
from stageplan.runtime.programs import ProgramCache
from stageplan.torch_internals import is_inside_a_function, pytree

Shapes = Mapping[str, tuple[int, ...]]

_LOOK_UP, _DOUBT = 1, 2
"""What a rank may ask all to do before a call: to find its program, or also to capture that again."""


def kind_of_call(inputs: object, is_under_no_grad: bool = False) -> str:
    """Equal for calls that one graph can serve, in one state of the model, if it holds for their sizes."""
    tensors, skeleton, _ = take_tensors(inputs)
    kinds = [(tensor.ndim, tensor.dtype, tensor.requires_grad) for tensor in tensors.values()]
    return digest(skeleton, kinds, is_under_no_grad)


def _is_under_no_grad() -> bool:
    """A reentrant checkpoint's first pass does not count: its second must run the same graph, for the same dropout."""
    return not torch.is_grad_enabled() and not is_inside_a_function()


class _Agreed(NamedTuple):
    """What the ranks last told each other. It holds for as long as each rank's own call is as it was then."""

    own: object
    kinds: Hashable
    states: Hashable
    shapes: Shapes


class Calls:
    def __init__(self, signature: Signature, sample: Shapes, programs: ProgramCache) -> None:
        self.signature, self._sample, self._programs = signature, sample, programs
        self._agreed: _Agreed | None = None

    def __deepcopy__(self, copies: dict[int, Any]) -> "Calls":
        """For a copy of the model, on the same process groups."""
        model = copy.deepcopy(self._programs.tracker.task.model, copies)
        return Calls(self.signature, self._sample, self._programs.for_model(model))

    def __call__(self, given: object) -> object:
        inputs = pytree.tree_map_only(DTensor, DTensor.to_local, given)
        self._programs.tracker.has_changed()
        agreed = self._agree(functools.partial(self._describe, given, inputs))
        key = agreed.kinds, agreed.states, tuple(agreed.shapes.values())
        forward = self._programs.lowered(key, lambda: self._lower(inputs, agreed))
        return forward(take_tensors(inputs)[0], self._programs)

    def _describe(self, given: object, inputs: object) -> tuple[str, int, Shapes]:
        self.signature.check_placements(given)
        tensors = take_tensors(inputs)[0]
        check_has_values(tensors)
        shapes = {name: tuple(each.shape) for name, each in tensors.items()}
        return kind_of_call(inputs, _is_under_no_grad()), self._programs.tracker.state, shapes

    def _agree(self, describe: Callable[[], tuple[str, int, Shapes]]) -> _Agreed:
        """While nothing changes, it takes one all-reduce of a number."""
        axes, staleness = self.signature.axes, self._programs.staleness
        try:
            is_as_before = self._agreed is not None and self._agreed.own == describe()
        except InputError:  # all ranks raise it below
            is_as_before = False
        work = axes.greatest(_DOUBT if staleness.is_due else 0 if is_as_before else _LOOK_UP)
        if work == _DOUBT:
            staleness.doubt_all()
        if work or not self._agreed:
            own = axes.hosts.together(describe)
            kinds, states, local_shapes = zip(*axes.hosts.gather(own))
            self._agreed = _Agreed(own, kinds, states, self._whole_shapes(local_shapes))
        return self._agreed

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

    def _lower(self, inputs: object, agreed: _Agreed) -> Forward:
        batch = self.signature.batch(inputs, agreed.shapes)
        capture = functools.partial(self.signature.capture, is_under_no_grad=_is_under_no_grad())
        program, sizes = self._programs.find(agreed.kinds, agreed.states, batch, batch.rows, capture)
        return Forward(self.signature, batch, program, sizes, self._programs.tracker)
