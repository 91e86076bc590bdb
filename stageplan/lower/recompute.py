"""Recomputation (activation checkpointing) and compilation, around a lowered block."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from stageplan.ir import Operator, Trait
from stageplan.ir.custom_functions import FunctionCall
from stageplan.lower.codegen import LoweredBlock, LoweringContext, lower_block
from stageplan.lower.program import PlacedBlock
from stageplan.lower.saving.keeper import Keeper
from stageplan.plan.recomputation import KEPT_TRAITS
from stageplan.torch_internals import COMPILER_LOSES_GRADIENTS


def _breaks_the_graph(operator: Operator) -> bool:
    """A break inside a checkpoint would leave all of it eager. A draw's is in its seeding."""
    is_left_out = COMPILER_LOSES_GRADIENTS and isinstance(operator.target, FunctionCall)
    return is_left_out or operator.is_random or operator.is_a(Trait.SCAN)


def lower_with_recompute(context: LoweringContext, placed: PlacedBlock, compiled: bool) -> LoweredBlock:
    """torch compiles it for the first length, and for all lengths when it meets a second."""
    is_one_graph = compiled and not any(map(_breaks_the_graph, placed.block.operators))
    options: dict[str, Any] = {}
    keeps_products = "PRODUCT" in KEPT_TRAITS.get(placed.recompute, ())
    context = replace(context, pauses_experts=not compiled and not keeps_products)
    if placed.recompute != "none":
        # What is deferred must be kept, and that is most of what recomputation would save.
        context = replace(context, deferred=None, regathers=None)
        is_routed = any(operator.is_a(Trait.ROUTED) for operator in placed.block.operators)
        if is_routed or KEPT_TRAITS[placed.recompute]:
            keeper = Keeper(placed.recompute, is_routed)
            if is_one_graph:
                context = replace(context, keeps_compiled_products=keeps_products)
                options["context_fn"] = keeper.for_one_graph()
            else:
                context, options["context_fn"] = replace(context, keeper=keeper), keeper.contexts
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
