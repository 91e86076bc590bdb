"""Runs the experts' body for the slots of one round. In a compiled block, the operators between products are fused."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.nn import functional

from stageplan.regions import routine
from stageplan.regions.experts.products import Groups
from stageplan.regions.routine import Instruction

_IDS = 1  # the number of that input


def run(
    body: str, first: int, is_compiled: bool, rows: torch.Tensor, groups: Groups, prepared: Sequence[Any], product: Any
) -> torch.Tensor:
    """`first` is the number of the rank's first expert."""
    instructions, results = _fused(body, first) if is_compiled else routine.parsed(body)
    ids = None
    if any(_IDS in each.inputs for each in instructions):
        ids = torch.repeat_interleave(groups.on_device, output_size=len(rows)) + first
    known = dict(enumerate([rows, ids, *prepared]))
    return routine.run_instructions(instructions, results, known, product=product, **_functions(first))[0]


def _functions(first: int) -> dict[str, Callable[..., Any]]:
    return {
        "look_up": lambda stack, ids, shape: functional.embedding(
            ids - first, stack.reshape(stack.shape[0], -1)
        ).reshape(ids.shape[0], *shape),
        "reshape_slots": lambda rows, shape: rows.reshape(rows.shape[0], *shape),
    }


@functools.lru_cache(maxsize=64)
def _fused(body: str, first: int) -> tuple[list[Instruction], list[int]]:
    (instructions, results), fused = routine.parsed(body), list[Instruction]()
    for is_product, group in itertools.groupby(instructions, lambda each: each.target == "product"):
        run = list(group)
        needed = {*results, *(at for each in instructions if each not in run for at in each.inputs)}
        fused += run if is_product else [_as_one(run, needed, first)]
    return fused, results


def _as_one(instructions: Sequence[Instruction], needed: set[int], first: int) -> Instruction:
    made = {at: dtype for each in instructions for at, dtype in each.outputs.items()}
    inputs = list(dict.fromkeys(at for each in instructions for at in each.inputs if at not in made))
    outputs = {at: dtype for at, dtype in made.items() if at in needed}

    graph = fx.Graph()
    tracer = fx.proxy.GraphAppendingTracer(graph)
    known = {at: fx.Proxy(graph.placeholder(f"v{at}"), tracer) for at in inputs}
    results: list[Any] = routine.run_instructions(instructions, list(outputs), known, **_functions(first))
    graph.output([each.node for each in results])
    compiled = torch.compile(fx.GraphModule({}, graph).forward)  # for any number of slots, once it has met two
    return Instruction(
        lambda tensors: compiled(*tensors), [], {"tensors": [{"tensor": at} for at in inputs]}, inputs, outputs
    )
