"""Recomputation (activation checkpointing) and compilation, around a lowered block."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from stageplan.ir.traits import Trait
from stageplan.lower.codegen import LoweredBlock, LoweringContext, lower_block
from stageplan.lower.kept_choices import KeptChoices
from stageplan.lower.program import PlacedBlock
from stageplan.lower.selective_recompute import SelectiveCheckpoint, keep_all_products, keep_choices


def lower_with_recompute(context: LoweringContext, placed: PlacedBlock, compiled: bool) -> LoweredBlock:
    """torch compiles it for the first length, and for all lengths when it meets a second."""
    # Seeding a draw breaks the graph, and a break inside a checkpoint would leave all of it eager.
    is_one_graph = compiled and not any(operator.is_random for operator in placed.block.operators)
    options: dict[str, Any] = {"use_reentrant": False, "preserve_rng_state": False}
    if placed.recompute != "none":  # what is deferred must be kept, and that is most of what recomputation would save
        context = replace(context, deferred=None, regathers=None)
    elif compiled:
        context = replace(context, regathers="compiled")
    if placed.recompute == "selective":
        context = replace(context, selective=None if is_one_graph else SelectiveCheckpoint())
        options["context_fn"] = context.selective.contexts if context.selective else keep_all_products

    if placed.recompute != "none" and any(operator.is_a(Trait.ROUTED) for operator in placed.block.operators):
        if is_one_graph:
            options.setdefault("context_fn", keep_choices)
        else:
            context = replace(context, choices=(choices := KeptChoices()))
            options["context_fn"] = partial(choices.around, options.get("context_fn"))
    lowered = lower_block(context, placed.block, placed.sharding)
    body: Callable[..., Any] = lowered.forward
    if compiled and not is_one_graph:
        body = torch.compile(body)
    if placed.recompute != "none":
        body = partial(checkpoint, body, **options)
    if is_one_graph:
        # torch keeps only a few compiled graphs for each code object. So every block gets a function of its own.
        names = {"inner": body}
        code = "def block(lengths, rng, *inputs): return inner(lengths, None, *inputs)"
        exec(compile(code, lowered.file, "exec"), names)
        body = torch.compile(names["block"])
    lowered.forward = body
    return lowered
