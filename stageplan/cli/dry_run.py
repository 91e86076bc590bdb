"""Runs one rank of a plan alone. Collectives move no data, so this shows time and memory, and no true loss."""

import math
import os
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from stageplan.api.example import policy_of
from stageplan.api.parallelize import parallelize
from stageplan.api.trials import optimizer_for
from stageplan.capture.batch import Batch
from stageplan.cli.models import IN_THE_PLAN, is_function, load, with_lora
from stageplan.cluster.detect import device_memory_bytes, uses_gpus
from stageplan.errors import InputError
from stageplan.plan.plan import Plan
from stageplan.report.summary import span
from stageplan.report.units import format_bytes, format_seconds, numbered
from stageplan.runtime.peak_memory import PeakMemory
from stageplan.torch_internals import start_fake_process_group


class DryRun(NamedTuple):
    seconds: float
    peak_bytes: int
    predicted_seconds: float
    """Without traffic and waiting. Plans of format 1 give 0."""
    predicted_bytes: int


def run_alone(name: str, plan: Plan, rank: int, steps: int, report: Callable[[str], None]) -> str:
    numbers = _stages_of(plan, rank)
    needed_bytes = plan.stages[numbers[0]].peak_memory_bytes
    if needed_bytes > device_memory_bytes():
        raise InputError(
            f"Rank {rank} needs about {format_bytes(needed_bytes)}, and this device has "
            f"{format_bytes(device_memory_bytes())}. Run it on a device like the plan's."
        )
    shape = max(plan.subject.input_shapes.values(), key=math.prod)
    length = shape[1] if len(shape) == 2 else None
    source = load(name, None, None) if is_function(name) else load(name, shape[0], length)
    adapters = {name: shape for name, shape in plan.subject.parameter_shapes.items() if ".lora_A." in name}
    if adapters.keys() - dict(source.model.named_parameters()).keys():
        source = with_lora(source, min(adapters.values())[0], policy_of(plan.subject.precision))
    options = {key: option for key, option in source.options.items() if key not in IN_THE_PLAN}
    run = measure_alone(source.model, source.inputs, options, plan, rank, steps, report)

    blocks = ", ".join(span([block.name for block in plan.stages[number].blocks], " … ") for number in numbers)
    predicted_step = f"{format_seconds(run.predicted_seconds)} a step, " if run.predicted_seconds else ""
    return (
        f"Rank {rank} ran {numbered('stage', numbers)} ({blocks}), with no traffic.\n"
        f"  measured on {torch.cuda.get_device_name() if uses_gpus() else 'this CPU'}: "
        f"{format_seconds(run.seconds)} a step, peak memory {format_bytes(run.peak_bytes)}\n"
        f"  predicted for {plan.cluster.name}: {predicted_step}peak memory {format_bytes(run.predicted_bytes)}"
    )


def measure_alone(
    model: nn.Module,
    inputs: object,
    options: Mapping[str, Any],
    plan: Plan,
    rank: int,
    steps: int,
    report: Callable[[str], None],
) -> DryRun:
    """`options` are for `parallelize`."""
    inputs, target = (
        Batch.of(inputs, options.get("target"), plan.subject.batch_dims, model=model).with_values().arguments
    )
    is_gpu = uses_gpus()
    if not is_gpu:
        torch.set_num_threads(int(os.environ.get("OMP_NUM_THREADS", 1)))  # as under torchrun
    start_fake_process_group(rank, plan.cluster.devices)
    try:
        report(f"Setting up rank {rank}")
        parallel = parallelize(model, inputs, plan=plan, **options)
        optimizer = optimizer_for(plan)(parallel.parameters())

        def timed_step(label: str) -> float:
            report(f"Running {label}")
            start = time.perf_counter()
            parallel.step(inputs, target)
            optimizer.step()
            optimizer.zero_grad()
            if is_gpu:
                torch.cuda.synchronize()
            return time.perf_counter() - start

        timed_step("a first step")
        seconds = statistics.median(timed_step(f"step {number + 1} of {steps}") for number in range(steps))
        with PeakMemory() as meter:
            parallel.step(inputs, target)  # a plan counts gradients that are being accumulated
            timed_step("a step to measure memory")
    finally:
        dist.destroy_process_group()
    stages = [plan.stages[number] for number in _stages_of(plan, rank)]
    times = [stage.time for stage in stages]
    work_seconds = sum(each.computation + each.recomputation + each.optimizer for each in times)
    return DryRun(seconds, meter.peak, work_seconds, stages[0].peak_memory_bytes)


def _stages_of(plan: Plan, rank: int) -> tuple[int, ...]:
    schedule = plan.schedule
    return schedule.stages_of(rank * schedule.submeshes // plan.cluster.devices)
