"""One rank's side of `step`, `evaluate` and `predict`: checks the call, finds what is lowered for it, and runs it."""

import functools
import warnings
from collections.abc import Mapping
from typing import Any

import torch

from stageplan.capture.batch import Batch
from stageplan.capture.capture import capture
from stageplan.capture.task import METRIC, Mode, Task
from stageplan.errors import InputError
from stageplan.lower.program import Program
from stageplan.runtime.batch_check import agree_on_batch, check_has_values
from stageplan.runtime.distributed.failure import FailureMonitor
from stageplan.runtime.distributed.mesh import Mesh
from stageplan.runtime.feed import Feed
from stageplan.runtime.pipeline import TorchSchedule
from stageplan.runtime.programs import ProgramCache, ShapeCache
from stageplan.runtime.results import Reports, assemble
from stageplan.runtime.state.buffers import Buffers
from stageplan.runtime.state.parameters import Parameters
from stageplan.runtime.state.random_state import RandomState
from stageplan.runtime.step import Step

Scale = float | torch.Tensor

_CALLS: Mapping[Mode, str] = {"train": "step", "evaluate": "evaluate", "predict": "predict"}


class Runtime:
    def __init__(
        self, task: Task, programs: ProgramCache, mesh: Mesh, parameters: Parameters, buffers: Buffers, seed: int
    ) -> None:
        self.mesh, self.parameters, self.buffers = mesh, parameters, buffers
        self.monitor = FailureMonitor(mesh)
        self.random_state = RandomState(seed)
        self._task, self._programs = task, programs
        self._frozen = set(mesh.plan.subject.frozen)
        self._steps = ShapeCache[Step]()
        self._scheduled: tuple[Step, TorchSchedule] | None = None
        self._modes_run: set[Mode] = set()
        self._has_warned_of_size = False

    def score(
        self, mode: Mode, inputs: object, target: object, is_local: bool, scale: Scale = 1.0
    ) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        """The whole batch's loss and metrics. In train mode, its gradients are added too."""
        with self.monitor.during(_CALLS[mode]):
            step, reports = self._run(mode, inputs, target, is_local, scale)
            loss, metrics = step.scores(reports)
            return loss, {name.removeprefix(METRIC): metric for name, metric in metrics.items()}

    def predict(self, inputs: object) -> Any:
        with self.monitor.during("predict"):
            step, reports = self._run("predict", inputs, None, False, 1.0)
            form = step.program.capture.output_form
            assert form is not None
            return form.fill(assemble(step.program, self.mesh, step.sizes, reports, step.feed))

    def _run(self, mode: Mode, inputs: object, target: object, is_local: bool, scale: Scale) -> tuple[Step, Reports]:
        mesh = self.mesh
        call = f"{_CALLS[mode]}(local={is_local}, scale={scale if isinstance(scale, int | float) else '...'})"
        batch, part_rows = agree_on_batch(
            mesh, lambda: self._read(inputs, target, scale), call, is_local, mode not in self._modes_run
        )
        self._modes_run.add(mode)
        shape = (mode, batch.structure, tuple(batch.shapes_with_rows(0).values()), part_rows, is_local)
        step = self._steps.get(shape, lambda: self._lower(mode, batch, Feed(mesh.plan, part_rows)))
        if mode == "train":
            self._warn_if_larger(batch.shapes_with_rows(step.feed.batch_rows))
        totals = step.checked_totals(batch, is_local)

        schedule = self._schedule_for(step) if mode == "train" else None
        first_row = sum(part_rows[: mesh.part]) if is_local else 0
        key = self.random_state.next_call(mode == "train")
        return step, step.run(schedule, batch, first_row, totals, key, scale, self.monitor)

    def _read(self, inputs: object, target: object, scale: object) -> Batch:
        if not isinstance(scale, int | float) and not (isinstance(scale, torch.Tensor) and scale.ndim == 0):
            raise InputError(f"scale must be a number or a scalar tensor, not {type(scale).__name__}.")
        for name, held in self.parameters.held.items():
            if held.parameter.requires_grad == (name in self._frozen):
                raise InputError(f"requires_grad of {name} has changed. Freeze and unfreeze before parallelize.")
        batch = Batch.of(inputs, target, self.mesh.plan.subject.batch_dims)
        check_has_values(batch.tensors)
        return batch

    def _lower(self, mode: Mode, batch: Batch, feed: Feed) -> Step:
        fused_orders = self._programs.first.capture.fused_orders
        anew = functools.partial(capture, self._task, batch, feed.batch_rows, mode, self.mesh.job.device, fused_orders)
        program, sizes = self._programs.find((mode, batch.structure), batch, feed.batch_rows, anew)
        _check_pieces(program, batch, feed)
        return Step(program, sizes, feed, batch.rows, self.mesh, self.parameters, self.buffers)

    def _schedule_for(self, step: Step) -> TorchSchedule:
        if not self._scheduled or self._scheduled[0] is not step:
            self._scheduled = None  # free the old receive buffers first
            self._scheduled = step, TorchSchedule(step.lowered.stages, self.mesh)
        return self._scheduled[1]

    def _warn_if_larger(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        for name, planned in self.mesh.plan.subject.input_shapes.items():
            if not self._has_warned_of_size and any(new > old for new, old in zip(shapes.get(name, ()), planned)):
                self._has_warned_of_size = True
                warnings.warn(
                    f"Input {name!r} has the shape {shapes[name]}, larger than the {tuple(planned)} that the plan was "
                    "made for, so it may not fit in memory. Give parallelize the largest batch that you expect.",
                    stacklevel=5,
                )


def _check_pieces(program: Program, batch: Batch, feed: Feed) -> None:
    """Where rows interact, the graph may hold for the whole batch's rows and not for a piece's."""
    if not program.capture.whole_batch.mixing:
        return
    for rows in {feed.piece_rows(stage.dp) for stage in program.plan.stages}:
        if not program.capture.domain.sizes(batch.shapes, rows):
            raise InputError(
                f"The model groups its rows, and does not accept the {rows} in a rank's part of a microbatch. "
                "Change the batch size, or pin dp and microbatches."
            )
