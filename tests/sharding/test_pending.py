"""Collectives that do not wait give the same by the backend's own calls, which NCCL gets, as by gloo's pairs."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

from stageplan.sharding import collectives
from stageplan.sharding.collectives import Axis, Pending


@pytest.mark.parametrize("in_pairs", [False, True])
def test_several_can_be_under_way_at_once(ranks, in_pairs):
    counts = torch.tensor([[2, 0, 1, 0], [0, 0, 0, 0], [3, 1, 0, 2], [1, 1, 1, 1]])

    def case():
        rank, every = dist.get_rank(), torch.arange(4 * 4 * 2 * 3.0).view(4, 4, 2, 3).mT
        axis, rows = (
            Axis(4, rank, dist.group.WORLD),
            [100 * at + torch.arange(own.sum()) for at, own in enumerate(counts)],
        )
        with mock.patch.object(collectives, "goes_in_pairs", lambda _: in_pairs):
            gathered, summed = Pending.all_gather(axis, every[rank]), Pending.reduce_scatter(axis, every[rank])
            traded = Pending.all_to_all(axis, rows[rank], counts[rank].tolist(), counts[:, rank].tolist())
        assert traded.wait().equal(torch.cat([own.split(sent.tolist())[rank] for own, sent in zip(rows, counts)]))
        assert summed.wait().equal(every.sum(0)[rank]) and gathered.wait().equal(every)

    ranks(4).run(case)
