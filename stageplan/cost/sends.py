"""What the cuts of a pipeline cost: the time of each send, and the buffers on both sides."""

import functools
from typing import NamedTuple

import numpy as np

from stageplan.cluster.cluster import Cluster
from stageplan.cost.collectives import SEND, Group, stride_between
from stageplan.cost.cost import Amount
from stageplan.plan.schedule import SINGLE, Schedule


class CutBytes(NamedTuple):
    """What crosses a cut for one microbatch, on one rank."""

    values: Amount
    gradients: Amount


class Sends:
    """Cut `n` lies before stage `n`, and one more lies after the last. Each method takes one number or an array."""

    def __init__(self, cluster: Cluster, schedule: Schedule) -> None:
        self._microbatches = schedule.microbatches
        self._latency_seconds, self._seconds_per_byte = np.zeros((2, schedule.stages + 1))
        # Schedules with several stages on a submesh hold on to what they have sent, until the step ends.
        self._held_copies = np.full(schedule.stages + 1, 0 if schedule.name in SINGLE else 1)
        self._held_copies[0] = 0
        link_at = functools.cache(lambda stride: Group.of(cluster, 2, stride).links[SEND])
        for stage in range(1, schedule.stages):
            sender, receiver = schedule.submesh_of(stage - 1), schedule.submesh_of(stage)
            if sender == receiver:
                self._held_copies[stage] = 0
            else:
                latency, rate = link_at(stride_between(cluster, schedule.submeshes, sender, receiver))
                self._latency_seconds[stage], self._seconds_per_byte[stage] = latency, 1 / rate

    def seconds(self, cut: int | np.ndarray, sent_bytes: Amount) -> Amount:
        return self._latency_seconds[cut] + self._seconds_per_byte[cut] * sent_bytes

    def buffer_bytes(self, stage: int | np.ndarray, received: CutBytes, sent: CutBytes) -> Amount:
        """torch's pipelining allocates the buffers for all microbatches' inputs and output gradients at once.

        torch 2.16 allocates them only as it needs them, but a plan must fit on the earlier releases too.
        """
        held = self._held_copies[stage] * received.gradients + self._held_copies[stage + 1] * sent.values
        return self._microbatches * (received.values + sent.gradients + held)
