"""Runs the routine that computes a mask or the scores, for a slab of queries and keys."""

import torch

from stageplan.regions import routine


def look_up(table: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    """From a table with a column for each head, at 1 × 1 × queries × keys."""
    return torch.nn.functional.embedding(ids[:, 0], table).permute(0, 3, 1, 2)


def run(text: str, scores_and_operands: list[torch.Tensor | None]) -> torch.Tensor:
    return routine.run(text, scores_and_operands, look_up=look_up)[0]


def count_instructions(text: str) -> tuple[int, int]:
    """All of them, and those that are computed from the scores."""
    listed, from_scores = routine.parsed(text)[0], {0}
    for each in listed:
        from_scores.update(() if from_scores.isdisjoint(each.inputs) else each.outputs)
    return len(listed), len(from_scores) - 1


def cut(operand: torch.Tensor, queries: slice, keys: slice) -> torch.Tensor:
    """An operand's part of a slab. A table and a number are whole."""
    if operand.ndim != 4:
        return operand
    return operand[..., queries if operand.shape[2] > 1 else slice(None), keys if operand.shape[3] > 1 else slice(None)]
