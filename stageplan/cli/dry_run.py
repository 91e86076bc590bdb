"""Runs one rank of a plan alone. Collectives move no data, so this shows time and memory, and no true loss."""

import math
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from stageplan.api.parallelize import parallelize
from stageplan.cli.models import IN_THE_PLAN, is_function, load
from stageplan.cluster.detect import device_memory_bytes, uses_gpus
from stageplan.errors import InputError
from stageplan.plan.plan import Plan
from stageplan.report.summary import span
from stageplan.report.units import format_bytes, format_seconds
from stageplan.runtime.peak_memory import PeakMemory
from stageplan.torch_internals import pytree, start_fake_process_group


def run_alone(name: str, plan: Plan, rank: int, steps: int, report: Callable[[str], None]) -> str:
    schedule, is_gpu = plan.layout.timetable(), uses_gpus()
    numbers = schedule.stages_of(rank * schedule.submeshes // plan.cluster.devices)
    stages = [plan.stages[number] for number in numbers]
    if stages[0].peak_memory_bytes > device_memory_bytes():
        raise InputError(
            f"Rank {rank} needs about {format_bytes(stages[0].peak_memory_bytes)}, and this device has "
            f"{format_bytes(device_memory_bytes())}. Run it on a device like the plan's."
        )
    shape = max(plan.subject.input_shapes.values(), key=math.prod)
    length = shape[1] if len(shape) == 2 else None
    source = load(name, None, None) if is_function(name) else load(name, shape[0], length)
    inputs, target = pytree.tree_map_only(torch.Tensor, _with_values, (source.inputs, source.options.get("target")))
    options = {key: option for key, option in source.options.items() if key not in IN_THE_PLAN}

    if not is_gpu:
        torch.set_num_threads(int(os.environ.get("OMP_NUM_THREADS", 1)))  # as under torchrun
    start_fake_process_group(rank, plan.cluster.devices)
    try:
        report(f"Setting up rank {rank}")
        parallel = parallelize(source.model, inputs, plan=plan, **options)
        optimizer = torch.optim.AdamW(parallel.parameters())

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
            parallel.step(inputs, target)  # a plan leaves room for gradients that are being accumulated
            timed_step("a step to measure memory")
        peak_bytes = meter.peak
    finally:
        dist.destroy_process_group()

    work = sum(
        stage.time.computation + stage.time.recomputation + stage.time.optimizer for stage in stages if stage.time
    )
    blocks = ", ".join(span([block.name for block in stage.blocks], " … ") for stage in stages)
    return (
        f"Rank {rank} ran stage{'s' * (len(stages) > 1)} {', '.join(map(str, numbers))} ({blocks}), with no traffic.\n"
        f"  measured on {torch.cuda.get_device_name() if is_gpu else 'this CPU'}: "
        f"{format_seconds(seconds)} a step, peak memory {format_bytes(peak_bytes)}\n"
        f"  predicted for {plan.cluster.name}: {f'{format_seconds(work)} a step, ' if work else ''}"
        f"peak memory {format_bytes(stages[0].peak_memory_bytes)}"
    )


def _with_values(tensor: Any) -> torch.Tensor:
    """Ones are a valid id, label and mask."""
    return torch.ones(tensor.shape, dtype=tensor.dtype) if tensor.is_meta else tensor
