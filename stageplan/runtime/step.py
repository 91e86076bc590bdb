"""What one rank does for a step, an evaluation or a prediction."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from stageplan.capture.batch import Batch
from stageplan.capture.task import METRIC, Mode
from stageplan.errors import InputError
from stageplan.runtime.batch_check import agree_on_batch
from stageplan.runtime.dist.failure import FailureMonitor
from stageplan.runtime.dist.mesh import Mesh
from stageplan.runtime.feed import Feed
from stageplan.runtime.lowered import ShapedStep
from stageplan.runtime.pipeline import TorchSchedule
from stageplan.runtime.programs import ProgramCache
from stageplan.runtime.results import Reports, assemble
from stageplan.runtime.state.buffers import Buffers
from stageplan.runtime.state.parameters import Parameters

_MOST_SHAPES_KEPT = 64
_CALLS: Mapping[Mode, str] = {"train": "step", "evaluate": "evaluate", "predict": "predict"}


@dataclass
class RandomState:
    """All that a step's random numbers depend on."""

    seed: int
    steps: int = 0
    calls_since: int = 0
    """Of `evaluate` and `predict`, since the last step. They draw anew each time, and leave the steps' draws alone."""

    def next_call(self, is_step: bool) -> tuple[int, ...]:
        if is_step:
            self.steps, self.calls_since = self.steps + 1, 0
            return self.seed, self.steps - 1, 1
        self.calls_since += 1
        return self.seed, self.steps, 2 * (self.calls_since - 1)


class Runtime:
    def __init__(self, programs: ProgramCache, mesh: Mesh, parameters: Parameters, buffers: Buffers, seed: int) -> None:
        self.mesh, self.parameters, self.buffers = mesh, parameters, buffers
        self.monitor = FailureMonitor(mesh)
        self.random_state = RandomState(seed)
        self._programs = programs
        self._frozen = set(mesh.plan.subject.frozen)
        self._runners: dict[object, ShapedStep] = {}
        self._pipeline: tuple[ShapedStep, TorchSchedule] | None = None
        self._modes_run: set[Mode] = set()
        self._has_warned_of_size = False

    def score(
        self, mode: Mode, inputs: Any, target: Any, is_local: bool, scale: Any = 1.0
    ) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        """The whole batch's loss and metrics. In train mode, its gradients are added too."""
        with self.monitor.during(_CALLS[mode]):
            runner, reports = self._run(mode, inputs, target, is_local, scale)
            loss, metrics = runner.scores(reports)
            return loss, {name.removeprefix(METRIC): metric for name, metric in metrics.items()}

    def predict(self, inputs: Any) -> Any:
        with self.monitor.during("predict"):
            runner, reports = self._run("predict", inputs, None, False, 1.0)
            form = runner.program.capture.output_form
            assert form is not None
            return form.fill(assemble(runner.program, self.mesh, runner.sizes, reports, runner.feed))

    def _run(self, mode: Mode, inputs: Any, target: Any, is_local: bool, scale: Any) -> tuple[ShapedStep, Reports]:
        mesh = self.mesh
        call = f"{_CALLS[mode]}(local={is_local}, scale={scale if isinstance(scale, int | float) else '...'})"
        batch, part_rows = agree_on_batch(
            mesh, lambda: self._read(inputs, target, scale), call, is_local, mode not in self._modes_run
        )
        self._modes_run.add(mode)
        runner = self._runner(mode, batch, Feed(mesh.plan, part_rows), is_local)
        totals = runner.totals(batch, is_local)
        if is_local:
            mesh.job.together(lambda: runner.check_indices(batch, totals))
        else:
            runner.check_indices(batch, totals)

        pipeline = self._pipeline_for(runner) if mode == "train" else None
        first_row = sum(part_rows[: mesh.part]) if is_local else 0
        key = self.random_state.next_call(mode == "train")
        # The graph has its own casts: an autocast around the call would change dtypes that the plan relies on.
        with torch.autocast(mesh.job.device.type, enabled=False, cache_enabled=False):
            reports = runner.run(pipeline, batch, first_row, totals, key, scale, self.monitor)
        self.buffers.share_updates(runner.program, mesh)
        return runner, reports

    def _pipeline_for(self, runner: ShapedStep) -> TorchSchedule:
        if not self._pipeline or self._pipeline[0] is not runner:
            self._pipeline = None  # free the old receive buffers first
            self._pipeline = runner, TorchSchedule(runner.stages, self.mesh)
        return self._pipeline[1]

    def _read(self, inputs: Any, target: Any, scale: Any) -> Batch:
        if not isinstance(scale, int | float) and not (isinstance(scale, torch.Tensor) and scale.ndim == 0):
            raise InputError(f"scale must be a number or a scalar tensor, not {type(scale).__name__}.")
        for name, held in self.parameters.held.items():
            if held.parameter.requires_grad == (name in self._frozen):
                raise InputError(f"requires_grad of {name} has changed. Freeze and unfreeze before parallelize.")
        batch = Batch.of(inputs, target, self.mesh.plan.subject.batch_dims)
        for name, tensor in batch.tensors.items():
            if tensor.is_meta:
                raise InputError(f"Input {name!r} is on the meta device, so it has no values to compute with.")
        return batch

    def _runner(self, mode: Mode, batch: Batch, feed: Feed, is_local: bool) -> ShapedStep:
        # The key is the same on every rank, so that all keep and drop the same runners.
        key = (
            mode,
            batch.structure,
            tuple(batch.shapes_with_rows(0).values()),
            feed.part_rows,
            is_local,
        )
        runner = self._runners.pop(key, None)
        if runner is None:
            program, sizes = self._programs.find(mode, batch, feed)
            runner = ShapedStep(program, sizes, feed, batch.rows, self.mesh, self.parameters, self.buffers)
            if mode == "train":
                self._warn_if_larger(batch.shapes_with_rows(feed.batch_rows))
        self._runners[key] = runner
        if len(self._runners) > _MOST_SHAPES_KEPT:
            del self._runners[next(iter(self._runners))]
        return runner

    def _warn_if_larger(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        for name, planned in self.mesh.plan.subject.input_shapes.items():
            if not self._has_warned_of_size and any(new > old for new, old in zip(shapes.get(name, ()), planned)):
                self._has_warned_of_size = True
                warnings.warn(
                    f"Input {name!r} has the shape {shapes[name]}, larger than the {tuple(planned)} that the plan was "
                    "made for, so it may not fit in memory. Give parallelize the largest batch that you expect.",
                    stacklevel=6,
                )
