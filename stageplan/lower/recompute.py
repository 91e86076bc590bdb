"""Recomputation (activation checkpointing) and compilation, around a lowered block."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from stageplan.ir import Trait
from stageplan.lower.codegen import LoweredBlock, LoweringContext, lower_block
from stageplan.lower.kept_choices import KeptChoices
from stageplan.lower.program import PlacedBlock
from stageplan.lower.selective_recompute import SelectiveCheckpoint


def lower_with_recompute(context: LoweringContext, placed: PlacedBlock, compiled: bool) -> LoweredBlock:
    """torch compiles it for the first length, and for all lengths when it meets a second."""
    # Seeding a draw breaks the graph, and a break inside a checkpoint would leave all of it eager.
    is_one_graph = compiled and not any(operator.is_random for operator in placed.block.operators)
    if placed.recompute != "none":
        context, options = _recomputing(context, placed, is_one_graph)
    elif compiled:
        context = replace(context, regathers="compiled")
    lowered = lower_block(context, placed.block, placed.sharding)
    body: Callable[..., Any] = lowered.forward
    if compiled and not is_one_graph:
        body = torch.compile(body)
    if placed.recompute != "none":
        body = partial(checkpoint, body, use_reentrant=False, preserve_rng_state=False, **options)
    if is_one_graph:
        # torch keeps only a few compiled graphs for each code object. So every block gets a function of its own.
        names = {"inner": body}
        code = "def block(lengths, rng, *inputs): return inner(lengths, None, *inputs)"
        exec(compile(code, lowered.file, "exec"), names)
        body = torch.compile(names["block"])
    lowered.forward = body
    return lowered


def _recomputing(
    context: LoweringContext, placed: PlacedBlock, is_one_graph: bool
) -> tuple[LoweringContext, dict[str, Any]]:
    """How to lower a recomputed block, and the options of its checkpoint."""
    # What is deferred must be kept, and that is most of what recomputation would save.
    context = replace(context, deferred=None, regathers=None)
    selective = SelectiveCheckpoint(placed.recompute)
    is_routed = any(operator.is_a(Trait.ROUTED) for operator in placed.block.operators)
    if not selective.traits and not is_routed:
        return context, {}
    if is_one_graph:
        return context, {"context_fn": selective.for_one_graph()}
    if not is_routed:
        return replace(context, selective=selective), {"context_fn": selective.contexts}
    choices = KeptChoices()
    context_fn = partial(choices.around, selective.contexts if selective.traits else None)
    return replace(context, selective=selective, choices=choices), {"context_fn": context_fn}
