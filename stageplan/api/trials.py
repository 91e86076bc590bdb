"""Times the plans of a shortlist on the running job, and picks the fastest.

A trial has weights, buffers and process groups of its own, and frees them all. It never reads a weight file. So its
values may be made up, and it leaves out the model's checks of what a step computes: on a GPU, one that fails is a
device-side assertion, which no process survives. The batch is still checked on the host, before the step.
"""

import contextlib
import functools
import gc
import math
import os
import statistics
import time
import warnings
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist

from stageplan.api.example import Example
from stageplan.capture.batch import Batch
from stageplan.capture.state.reads import restoring
from stageplan.cluster.cluster import Cluster
from stageplan.errors import InputError, NoPlanFits
from stageplan.modules import holding, replace_tensors, restoring_modes
from stageplan.plan.layout import Layout
from stageplan.plan.plan import Plan, Trial
from stageplan.report.progress import announce
from stageplan.report.summary import layout_line
from stageplan.report.units import format_seconds
from stageplan.runtime.distributed.job import Job
from stageplan.runtime.distributed.mesh import Mesh
from stageplan.runtime.feed import part_of
from stageplan.runtime.runtime import BatchCall, Runtime
from stageplan.runtime.state.parameters import Parameters
from stageplan.runtime.state.released import ReleasedParameter, as_meta_model
from stageplan.runtime.state.state_dict import ModelState
from stageplan.search.outer.communicators import reserved_bytes
from stageplan.torch_internals import local, pytree

_SECONDS_EACH, _FEWEST_STEPS, _MOST_STEPS = 4.0, 2, 15
"""For the steps whose median counts. With the check of memory and a warm-up, a trial takes six steps at the least."""


def fastest_plan(
    job: Job,
    example: Example,
    batch: Batch,
    cluster: Cluster,
    layout: Layout | None,
    count: int,
    cache: str | os.PathLike[str] | None,
    time_limit: float | None = None,
) -> Plan:
    """Every rank calls this. Rank 0's cluster, layout, cache and batch count."""
    entry = job.from_first_rank(lambda: example.cache_entry(cache, cluster, layout, count))
    if known := job.from_first_rank(entry.read):
        return known
    plans = job.from_first_rank(lambda: example.shortlist(cluster, layout, count, time_limit))
    batch, trials = job.from_first_rank(batch.with_values), []
    for number, plan in enumerate(plans, 1):
        seconds = _measure(job, example, batch, plan) if _fits(job, example, batch, plan) else None
        trials.append(Trial(layout=plan.layout, step_seconds=plan.step_seconds, measured_seconds=seconds))
        if job.rank == 0:
            outcome = f"{format_seconds(seconds)} a step" if seconds else "out of memory"
            predicted = format_seconds(plan.step_seconds)
            announce(f"Trial {number} of {len(plans)}: {layout_line(plan.layout)}: {outcome} (predicted {predicted})")
    seconds, best = min((trial.measured_seconds or math.inf, at) for at, trial in enumerate(trials))
    if seconds == math.inf:
        raise NoPlanFits(
            f"All {len(plans)} plans that were tried ran out of memory, though they are predicted to fit. Other "
            "tensors or programs may be using the devices. Free those, or plan for a cluster with less memory_gib."
        )
    fastest = plans[best].model_copy(update={"trials": trials})
    if job.rank == 0:
        entry.write(fastest)
    return fastest


def _fits(job: Job, example: Example, batch: Batch, plan: Plan) -> bool:
    """Each rank tries alone, since one that runs out of memory inside a collective leaves the others stuck.

    On CPUs this cannot protect the job, since the system usually kills a process that runs out of memory.
    """
    fits, nccl_bytes = True, 0 if job.device.type == "cpu" else reserved_bytes(plan.cluster)
    try:
        with _training(Job(job.timeout_seconds, is_alone=True), example, batch, plan) as train:
            _held_for_nccl = torch.empty(nccl_bytes, dtype=torch.uint8, device=job.device)
            train(1)
            train(2)  # with Adam's state, and gradients that are being accumulated
    except Exception as error:  # any other comes of the values that fake collectives leave, or will come again
        fits = not _is_out_of_memory(error)
    _held_for_nccl = train = None  # type: ignore[assignment]
    _free_memory(job)
    return all(job.gather(fits))


def _is_out_of_memory(error: BaseException | None) -> bool:
    if error is None:
        return False
    is_own = isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)
    return is_own or _is_out_of_memory(error.__cause__)


def _measure(job: Job, example: Example, batch: Batch, plan: Plan) -> float:
    """The median time of a step on the slowest rank."""

    def timed(train: Callable[[int], None]) -> float:
        dist.barrier(job.slow_group)
        start = time.perf_counter()
        train(1)
        if job.device.type != "cpu":
            torch.accelerator.synchronize()
        return max(job.gather(time.perf_counter() - start))

    with _training(Job(job.timeout_seconds, is_trial=True), example, batch, plan) as train:
        timed(train)  # it connects, compiles and makes Adam's state
        times: list[float] = []
        while len(times) < _FEWEST_STEPS or (len(times) < _MOST_STEPS and sum(times) < _SECONDS_EACH):
            times.append(timed(train))
    del train
    _free_memory(job)
    return statistics.median_low(times)


def _free_memory(job: Job) -> None:
    gc.collect()  # FSDP's modules refer to each other
    if job.device.type == "cuda":
        torch.cuda.empty_cache()


@contextlib.contextmanager
def _training(job: Job, example: Example, batch: Batch, plan: Plan) -> Iterator[Callable[[int], None]]:
    """Yields a function that accumulates so many steps, and updates. Afterwards the model is as it was."""
    model = example.tracker.task.model
    with contextlib.ExitStack() as stack:
        stack.callback(job.close, in_good_order=False)
        for context in (warnings.catch_warnings(), restoring_modes(model), holding(model, {})):
            stack.enter_context(context)
        warnings.simplefilter("ignore")  # the plan that is chosen gives its own
        programs = example.first_programs(job, plan)
        with as_meta_model(model):
            state = ModelState(example.tracker.task, programs.first, Mesh(job, plan), seed=0)
        _fill(model, state.parameters, job.device)
        runtime = Runtime(programs, state)
        stack.enter_context(restoring(example.tracker.reads))
        stack.callback(runtime.close)
        held = [each.parameter for each in state.parameters.held.values()]
        optimizer = optimizer_for(plan)([{"params": held}], lr=0.0)

        def train(steps: int) -> None:
            nonlocal batch
            for _ in range(steps):
                try:
                    _step(runtime, example, batch)
                except InputError:  # an example need only have the right shapes
                    batch = batch.of_ones()
                    _step(runtime, example, batch)
            optimizer.step()
            optimizer.zero_grad()

        yield train


def optimizer_for(plan: Plan) -> Callable[..., torch.optim.Optimizer]:
    """One of torch's that is sure to fit."""
    return torch.optim.AdamW if plan.subject.optimizer == "adamw" else torch.optim.SGD


def _step(runtime: Runtime, example: Example, batch: Batch) -> None:
    job, called = runtime.mesh.job, example.tracker.task.called
    if not called:
        runtime.run(BatchCall(example.mode, *batch.arguments))
        return
    runtime.state.model.train(bool(example.capture.graph.trainable))
    own = batch.at_rows(part_of(batch.rows, job.ranks, job.rank) or [0])
    with torch.set_grad_enabled(bool(example.capture.graph.differentiable)):
        outputs = pytree.tree_leaves(runtime.call_model(called.entry, own.arguments[0]))
    if trained := [each for each in outputs if isinstance(each, torch.Tensor) and each.requires_grad]:
        torch.autograd.backward(trained, list(map(torch.ones_like, trained)))


@torch.no_grad()
def _fill(model: torch.nn.Module, parameters: Parameters, device: torch.device) -> None:
    """With the model's own values where it has them. Otherwise with any that keep the arithmetic ordinary."""
    generator_on = functools.cache(torch.Generator)
    for name, held in parameters.held.items():
        original, shard = model.get_parameter(name), local(held.parameter)
        if not isinstance(original, ReleasedParameter) and not original.is_meta:
            parameters.assign(name, original)
        elif original.ndim > 1 and original.is_floating_point():
            shard.normal_(0, 0.02, generator=generator_on(shard.device))
        else:
            shard.fill_(1)
    copies = {}
    for buffer in model.buffers():
        values = torch.full(buffer.shape, buffer.is_floating_point(), device="cpu") if buffer.is_meta else buffer
        copies[buffer] = values.to(device, buffer.dtype, copy=True)
    replace_tensors(model, copies)
