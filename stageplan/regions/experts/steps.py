"""Runs the experts' body for the slots of one round. In a compiled block, the steps between products are fused."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.nn import functional

from stageplan.regions import program
from stageplan.regions.experts.products import Groups
from stageplan.regions.program import Step

_IDS = 1  # the number of that input


def run(
    body: str, first: int, is_compiled: bool, rows: torch.Tensor, groups: Groups, prepared: Sequence[Any], product: Any
) -> torch.Tensor:
    """`first` is the number of the rank's first expert."""
    steps, results = _fused(body, first) if is_compiled else program.parsed(body)
    ids = None
    if any(_IDS in step.inputs for step in steps):
        ids = torch.repeat_interleave(groups.on_device, output_size=len(rows)) + first
    known = dict(enumerate([rows, ids, *prepared]))
    return program.run_steps(steps, results, known, product=product, **_functions(first))[0]


def _functions(first: int) -> dict[str, Callable[..., Any]]:
    return {
        "look_up": lambda stack, ids, shape: functional.embedding(
            ids - first, stack.reshape(stack.shape[0], -1)
        ).reshape(ids.shape[0], *shape),
        "reshape_slots": lambda rows, shape: rows.reshape(rows.shape[0], *shape),
    }


@functools.lru_cache(maxsize=64)
def _fused(body: str, first: int) -> tuple[list[Step], list[int]]:
    (steps, results), fused = program.parsed(body), list[Step]()
    for is_product, group in itertools.groupby(steps, lambda step: step.target == "product"):
        run = list(group)
        needed = {*results, *(at for step in steps if step not in run for at in step.inputs)}
        fused += run if is_product else [_as_one(run, needed, first)]
    return fused, results


def _as_one(steps: Sequence[Step], needed: set[int], first: int) -> Step:
    made = {at: dtype for step in steps for at, dtype in step.outputs.items()}
    inputs = list(dict.fromkeys(at for step in steps for at in step.inputs if at not in made))
    outputs = {at: dtype for at, dtype in made.items() if at in needed}

    graph = fx.Graph()
    tracer = fx.proxy.GraphAppendingTracer(graph)
    known = {at: fx.Proxy(graph.placeholder(f"v{at}"), tracer) for at in inputs}
    results: list[Any] = program.run_steps(steps, list(outputs), known, **_functions(first))
    graph.output([each.node for each in results])
    compiled = torch.compile(fx.GraphModule({}, graph).forward)  # for any number of slots, once it has met two
    return Step(lambda tensors: compiled(*tensors), {"tensors": [{"tensor": at} for at in inputs]}, inputs, outputs)
