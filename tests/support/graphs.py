"""Captures, and graphs run in one process."""

import torch

from stageplan.capture.batch import Batch
from stageplan.capture.capture import capture
from stageplan.capture.task import Task

CPU = torch.device("cpu")


def captured(model, inputs, target=None, loss_fn=None, mode="train"):
    batch = Batch.of(inputs, target)
    return capture(Task(model, loss_fn), batch, batch.rows, mode, CPU)


def names(operators):
    return [operator.name for operator in operators]


def squares_in(graph):
    """The names of the operators that make a tensor with two dimensions that grow with a length."""

    def grows(size):
        return any(str(symbol).startswith("length") for symbol in getattr(size, "free_symbols", ()))

    return [op.name for op in graph.operators if sum(map(grows, op.output.shape)) > 1]
