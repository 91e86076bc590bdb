"""What the cuts of a pipeline cost: the time of each send, and the buffers on both sides."""

import functools
from typing import NamedTuple

import numpy as np

from stageplan.cluster.cluster import Cluster
from stageplan.cost.collectives import SEND, Group, stride_between
from stageplan.cost.cost import Amount
from stageplan.plan.schedule import Schedule


class CutBytes(NamedTuple):
    """What crosses a cut for one microbatch, on one rank."""

    values: Amount
    gradients: Amount


class Sends:
    """Cut `n` lies before stage `n`, and one more lies after the last. Each method takes one number or an array."""

    def __init__(self, cluster: Cluster, schedule: Schedule) -> None:
        self._latency_seconds, self._seconds_per_byte = np.zeros((2, schedule.stages + 1))
        self._is_remote = np.zeros(schedule.stages + 1, bool)
        link_at = functools.cache(lambda stride: Group.of(cluster, 2, stride).links[SEND])
        for stage in range(1, schedule.stages):
            sender, receiver = schedule.submesh_of(stage - 1), schedule.submesh_of(stage)
            if sender != receiver:
                self._is_remote[stage] = True
                latency, rate = link_at(stride_between(cluster, schedule.submeshes, sender, receiver))
                self._latency_seconds[stage], self._seconds_per_byte[stage] = latency, 1 / rate

    def seconds(self, cut: int | np.ndarray, sent_bytes: Amount) -> Amount:
        return self._latency_seconds[cut] + self._seconds_per_byte[cut] * sent_bytes

    def buffer_bytes(
        self, stage: int | np.ndarray, received: CutBytes, sent: CutBytes, inputs: Amount, gradients: Amount
    ) -> Amount:
        """With so many of each at once. What a stage sends on counts among its activations."""
        return self._is_remote[stage] * inputs * received.values + gradients * sent.gradients
