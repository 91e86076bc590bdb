"""`AutoParallel` and `auto_parallel`."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import DTensor, Replicate, Shard

from stageplan.api.arguments import check_task, require
from stageplan.api.auto_parallel.axes import Axes, checked
from stageplan.api.auto_parallel.calls import Calls, as_given
from stageplan.api.auto_parallel.module import ShardedModule, distributed_copy
from stageplan.api.auto_parallel.outputs import InOrder
from stageplan.api.auto_parallel.placement import ShardingPlacement, place
from stageplan.api.auto_parallel.signature import Signature
from stageplan.api.example import Example
from stageplan.capture.batch import take_tensors
from stageplan.capture.task import Task
from stageplan.errors import InputError, LayoutError
from stageplan.runtime.calls.opening import kind_of_call
from stageplan.runtime.read_tracker import ReadTracker
from stageplan.sharding.custom import Rule


class AutoParallel:
    """Shards a model on a mesh of one or two dimensions. Every rank of the mesh makes each call.

    `input_fn()` gives whole-shaped inputs: one tensor, a tuple or a mapping. The model is left as it is.
    """

    def __init__(
        self,
        model: nn.Module,
        input_fn: Callable[[], Any],
        mesh: DeviceMesh,
        mp_policy: MixedPrecisionPolicy | None = None,
        *,
        rules: Sequence[Rule] = (),
        exact_loss: bool = True,
    ) -> None:
        self._task, self._mesh = Task(model, None, mp_policy, rules, exact_loss), mesh
        check_task(self._task)
        require("mesh", mesh, DeviceMesh)
        if mesh.ndim > 2:
            raise LayoutError(f"The mesh has {mesh.ndim} dimensions. Pass one with one or two.")
        if not callable(input_fn):
            raise InputError(f"input_fn must be a function that returns the inputs, not {type(input_fn).__name__}.")
        self._inputs = input_fn()
        self._tensors = take_tensors(self._inputs)[0]
        self.add_input_constraints([None] * len(self._tensors))
        self._outputs: object = None
        self._low, self._high = 0.0, 1.0
        self._solved: tuple[ShardingPlacement, Signature, Example] | None = None

    def __enter__(self) -> "AutoParallel":
        return self

    def __exit__(self, *error: object) -> None:
        """There is nothing to undo."""

    def add_input_constraints(self, constraints: Sequence[Any]) -> None:
        """For each input tensor, a placement per mesh dimension. `None` splits its rows on the first."""
        if not isinstance(constraints, list | tuple) or len(constraints) != len(self._tensors):
            raise LayoutError(f"There are {len(self._tensors)} input tensors. Pass a list with placements for each.")
        self._placements = {}
        for (name, tensor), given in zip(self._tensors.items(), constraints):
            usual = (Shard(0) if tensor.ndim else Replicate(), Replicate())[: self._mesh.ndim]
            self._placements[name] = checked(given or usual, self._mesh, tensor.ndim, f"Input {name!r}")
            if any(placement.is_partial() for placement in self._placements[name]):
                raise LayoutError(f"Input {name!r} cannot be Partial. Sum it first.")

    def add_output_constraints(self, constraints: Sequence[Any]) -> None:
        """For each output tensor, a placement per mesh dimension. `None` keeps its rows split as the inputs' are."""
        self._outputs = InOrder(constraints)

    def add_parameter_memory_constraint(self, low: float | None = None, high: float | None = None) -> None:
        """Bounds on the share of the parameters' bytes that one device holds. The defaults are 0 and 1 / devices."""
        require("low", low, int | float | None)
        require("high", high, int | float | None)
        least = 1 / self._mesh.size()
        low, high = low or 0.0, least if high is None else high
        if not (0 <= low <= high and low <= 1 and high >= least * (1 - 1e-9)):
            raise LayoutError(
                f"No sharding leaves between {low:g} and {high:g} of the parameters on a device. "
                f"On {self._mesh.size()} devices, the share lies between {least:g} and 1."
            )
        self._low, self._high = low, high

    def optimize_placement(self, verbose: bool = True) -> ShardingPlacement:
        """Solve the ILP. With `verbose`, the result goes to the `stageplan` logger, at the level INFO."""
        axes = Axes(self._mesh, list(self._placements.values()))
        self._task.numbers.update(as_given(self._inputs).numbers)
        tracker = ReadTracker(self._task)
        signature, batch, captured = Signature.settle(tracker, axes, self._placements, self._outputs, self._inputs)
        example = Example(tracker, batch, captured, batch.dims, False)
        sharded = axes.hosts.from_first_rank(lambda: place(example, axes, self._low, self._high))
        if verbose and axes.hosts.rank == 0:
            logging.getLogger("stageplan").info("%s", sharded)
        self._solved = sharded, signature, example
        return sharded

    def apply_placement(self, sharding_placement: ShardingPlacement | None = None) -> nn.Module:
        """The module that takes this rank's shard of each input, and returns its shard of each output."""
        if sharding_placement is None and self._solved is None:
            self.optimize_placement(verbose=False)
        if self._solved is None or sharding_placement not in (None, self._solved[0]):
            raise InputError("apply_placement takes what the last optimize_placement returned.")
        sharded, signature, example = self._solved
        hosts = signature.axes.hosts
        given = as_given(self._inputs)
        kind = kind_of_call("", False, given, tuple(hosts.gather(given.keyword_order)))
        programs = example.programs(hosts, sharded.plan, example.capture, kind)
        model = distributed_copy(self._task.model, signature.axes, sharded.placements)
        shapes = {name: tuple(shape) for name, shape in example.subject.input_shapes.items()}
        calls = Calls(signature, shapes, programs.for_model(model))
        return ShardedModule(model, calls, self._task.model)


def auto_parallel(
    model: nn.Module,
    mesh: DeviceMesh,
    sample_inputs: Any,
    out_shardings: Any,
    *,
    mp_policy: MixedPrecisionPolicy | None = None,
    parameter_memory_budget: tuple[float | None, float | None] | None = None,
    rules: Sequence[Rule] = (),
    exact_loss: bool = True,
) -> nn.Module:
    """`AutoParallel` in one call.

    Args:
        sample_inputs: a tuple or mapping of DTensors, or of plain tensors, which count as replicated.
        out_shardings: a placement per mesh dimension for every output, or such a tuple for each, in their structure.
        parameter_memory_budget: the `low` and `high` of `add_parameter_memory_constraint`.
        exact_loss: whether operators in which rows interact, such as batch norm, see the rows of all ranks.
    """
    inputs = sample_inputs() if callable(sample_inputs) else sample_inputs
    autop = AutoParallel(model, lambda: inputs, mesh, mp_policy, rules=rules, exact_loss=exact_loss)
    tensors, whole = take_tensors(inputs)[0].values(), [Replicate()] * mesh.ndim
    if any(isinstance(tensor, DTensor) and tensor.device_mesh != mesh for tensor in tensors):
        raise LayoutError("A sample input is a DTensor on another mesh than the one that is given.")
    budget = parameter_memory_budget or (None, None)
    if not isinstance(budget, list | tuple) or len(budget) != 2:
        raise InputError(f"parameter_memory_budget must be (low, high), not {budget!r}.")
    autop.add_input_constraints([getattr(tensor, "placements", whole) for tensor in tensors])
    autop.add_parameter_memory_constraint(*budget)
    autop._outputs = out_shardings
    return autop.apply_placement()
