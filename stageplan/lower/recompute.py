"""Recomputation and compilation, around a lowered block."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from stageplan.lower.codegen import Site, lower_block
from stageplan.lower.program import PlacedBlock
from stageplan.lower.selective_recompute import Selection, keep_all_products


def lower_wrapped(site: Site, placed: PlacedBlock, compiled: bool) -> Callable[..., Any]:
    # Seeding a draw breaks the graph, and a break inside a checkpoint would leave all of it eager.
    is_one_graph = compiled and not any(operator.is_random for operator in placed.block.operators)
    options: dict[str, Any] = {"use_reentrant": False, "preserve_rng_state": False}
    if placed.recompute != "none":  # what is put off must be kept, and that is most of what recomputation would save
        site = replace(site, backlog=None)
    if placed.recompute == "selective":
        site = replace(site, selection=None if is_one_graph else Selection())
        options["context_fn"] = site.selection.contexts if site.selection else keep_all_products

    body: Callable[..., Any] = lower_block(site, placed.block, placed.sharding).forward
    if compiled and not is_one_graph:
        body = torch.compile(body, dynamic=False)
    if placed.recompute != "none":
        body = partial(checkpoint, body, **options)
    if not is_one_graph:
        return body
    # torch keeps compiled graphs by code object, and only a few for each. So every block gets a function of its own.
    names = {"inner": body}
    exec("def block(draws, *inputs): return inner(None, *inputs)", names)
    return torch.compile(names["block"], dynamic=False)
