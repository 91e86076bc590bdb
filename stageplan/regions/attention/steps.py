"""Runs the steps that compute a mask or the scores, for a slab of queries and keys."""

import torch

from stageplan.regions import program


def look_up(table: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    """From a table with a column for each head, at 1 × 1 × queries × keys."""
    return torch.nn.functional.embedding(ids[:, 0], table).permute(0, 3, 1, 2)


def run(steps: str, scores_and_operands: list[torch.Tensor | None]) -> torch.Tensor:
    return program.run(steps, scores_and_operands, look_up=look_up)[0]


def count_steps(steps: str) -> tuple[int, int]:
    """All of them, and those that are computed from the scores."""
    listed, from_scores = program.parsed(steps)[0], {0}
    for step in listed:
        from_scores.update(() if from_scores.isdisjoint(step.inputs) else step.outputs)
    return len(listed), len(from_scores) - 1


def cut(operand: torch.Tensor, queries: slice, keys: slice) -> torch.Tensor:
    """An operand's part of a slab. A table and a number are whole."""
    if operand.ndim != 4:
        return operand
    return operand[..., queries if operand.shape[2] > 1 else slice(None), keys if operand.shape[3] > 1 else slice(None)]
