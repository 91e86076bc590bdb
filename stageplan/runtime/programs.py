"""Finds the program for a call, capturing another graph or asking for other shardings where the known ones do not hold.

Every rank makes the same choices here, since they depend only on what the opening check has shown to be equal.
"""

import warnings
from collections.abc import Callable

from stageplan.capture.batch import Batch
from stageplan.capture.capture import Capture, capture
from stageplan.capture.task import Mode, Task
from stageplan.errors import CaptureError, InputError
from stageplan.ir.graph import Sizes
from stageplan.lower.program import Program
from stageplan.plan.plan import Plan
from stageplan.runtime.dist.hosts import Hosts
from stageplan.runtime.feed import Feed

Adapt = Callable[[Plan, Capture], Plan]
"""Gives a plan's shardings for another capture. The runtime itself knows no solver."""


class ProgramCache:
    def __init__(self, task: Task, job: Hosts, plan: Plan, adapt: Adapt, first: Capture, structure: str) -> None:
        self._task, self._job, self._plan, self._adapt = task, job, plan, adapt
        self._fused_orders = first.fused_orders
        self._captures: dict[tuple[Mode, str], list[Capture]] = {("train", structure): [first]}
        self._programs: dict[Capture, list[Program]] = {}
        self._has_warned = False
        self._admit(first)
        self.first = self._program(first, first.sizes)

    def find(self, mode: Mode, batch: Batch, feed: Feed) -> tuple[Program, Sizes]:
        captures = self._captures.setdefault((mode, batch.structure), [])
        holding = ((known, sizes) for known in captures if (sizes := known.sizes_for(batch, feed.batch_rows)))
        if not (found := next(holding, None)):
            arguments = (self._task, batch, feed.batch_rows, mode, self._job.device, self._fused_orders)
            new = self._job.together(lambda: capture(*arguments))
            self._admit(new)
            captures.append(new)
            found = new, new.sizes
        known, sizes = found
        if known.whole_batch.mixing:
            for rows in {feed.piece_rows(stage.dp) for stage in self._plan.stages}:
                if not known.domain.sizes(batch.shapes, rows):
                    raise InputError(
                        f"The model groups its rows, and does not accept the {rows} in a rank's part of a microbatch. "
                        "Change the batch size, or pin dp and microbatches."
                    )
        return self._program(known, sizes), sizes

    def _admit(self, new: Capture) -> None:
        plan = self._plan
        agree_on_graph(self._job, new)
        splits_rows = plan.microbatches > 1 or any(stage.dp > 1 for stage in plan.stages)
        if (mixing := new.whole_batch.mixing) and splits_rows and not self._has_warned:
            self._has_warned = True
            more = f" (and at {len(mixing) - 1} more operators)" if len(mixing) > 1 else ""
            warnings.warn(
                f"The rows of a batch interact, or may, at {mixing[0].describe()}{more}. The plan splits the batch, so "
                "such statistics are taken over each rank's part of a microbatch, and results can differ from one "
                "process on the whole batch. Layout(dp=1, microbatches=1) keeps the batch whole.",
                stacklevel=2,
            )

    def _program(self, known: Capture, sizes: Sizes) -> Program:
        programs = self._programs.setdefault(known, [])
        if not programs and known.fingerprint == self._plan.subject.graph_fingerprint:
            programs.append(Program(known, self._plan))
        for program in programs:
            if program.holds_at(sizes):
                return program
        programs.append(Program(known, self._job.from_first_rank(lambda: self._adapt(self._plan, known.at(sizes)))))
        return programs[-1]


def agree_on_graph(hosts: Hosts, new: Capture) -> None:
    fingerprints = hosts.gather(new.fingerprint)
    if len(set(fingerprints)) > 1:
        other = next(rank for rank, theirs in enumerate(fingerprints) if theirs != fingerprints[0])
        raise CaptureError(
            f"Ranks 0 and {other} traced different graphs. They must build the same model and loss, give an "
            "example batch of the same shapes, and use no Python random numbers in `forward`."
        )
    constants = new.graph.constants
    if constants:  # a plain tensor attribute may have been drawn differently on each rank
        shared = hosts.from_first_rank(lambda: [tensor.cpu() for tensor in constants.values()])
        constants.update(zip(list(constants), shared))  # type: ignore[attr-defined]
