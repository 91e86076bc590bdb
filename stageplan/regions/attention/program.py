"""Runs the steps that compute a mask or the scores, for a slab of queries and keys.

They come as JSON, since a kernel that `torch.compile` must not look into can take only tensors, numbers and text.
"""

import collections
import functools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from stageplan.ir.graph import aten, unbind


def look_up(table: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    """From a table with a column for each head, at 1 × 1 × queries × keys."""
    return torch.nn.functional.embedding(ids[:, 0], table).permute(0, 3, 1, 2)


class _Step(NamedTuple):
    target: Any
    dtype: torch.dtype
    constants: dict[str, Any]
    tensors: dict[str, int]


@functools.lru_cache(maxsize=256)
def _parsed(program: str) -> tuple[list[_Step], int]:
    listed, result = json.loads(
        program, object_hook=lambda each: getattr(torch, each["dtype"]) if list(each) == ["dtype"] else each
    )
    steps = []
    for name, dtype, args in listed:
        target = look_up if name == look_up.__name__ else functools.reduce(getattr, name.split("."), aten)
        tensors = {name: arg["tensor"] for name, arg in args.items() if isinstance(arg, dict)}
        steps.append(_Step(target, dtype, args, tensors))
    return steps, result


def run(program: str, scores: torch.Tensor | None, operands: Sequence[torch.Tensor]) -> torch.Tensor:
    steps, result = _parsed(program)
    known: dict[int, Any] = dict(enumerate([scores, *operands]))
    uses = collections.Counter([result, *(at for step in steps for at in step.tensors.values())])
    del scores
    for number, step in enumerate(steps, len(known)):
        positional, keywords = unbind(step.target, step.constants | {n: known[at] for n, at in step.tensors.items()})
        known[number] = step.target(*positional, **keywords).to(step.dtype)
        uses.subtract(step.tensors.values())
        for at in {at for at in step.tensors.values() if not uses[at]}:
            del known[at]
    return known[result]


def count_steps(program: str) -> tuple[int, int]:
    """All of them, and those that are computed from the scores."""
    steps, result = _parsed(program)
    first, from_scores = result - len(steps) + 1, {0}
    for number, step in enumerate(steps, first):
        from_scores.update([number] * (not from_scores.isdisjoint(step.tensors.values())))
    return len(steps), len(from_scores) - 1


def cut(operand: torch.Tensor, queries: slice, keys: slice) -> torch.Tensor:
    """An operand's part of a slab. A table and a number are whole."""
    if operand.ndim != 4:
        return operand
    return operand[..., queries if operand.shape[2] > 1 else slice(None), keys if operand.shape[3] > 1 else slice(None)]
