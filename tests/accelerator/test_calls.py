"""Calls and `generate` on the pretend accelerator: no rank waits on the host, and their transfers fit together."""

from unittest import mock

import pytest
import torch

import stageplan as sp
from stageplan.plan.schedule import SCHEDULES
from tests.accelerator.device import NAME, host_waits
from tests.accelerator.job import as_rank
from tests.accelerator.replay import replay
from tests.accelerator.test_layouts import layout_of
from tests.support.marks import long, matrix
from tests.support.models import Calling, Tagger, fast_links, randn

IDS = torch.ones(16, 4, dtype=torch.long)


class Sampling(Calling):
    def generate(self, ids):
        return self.tagger(self.tagger(ids).argmax(-1))


def build():
    torch.manual_seed(0)
    return Sampling(lambda m, ids, x: (logits := m.tagger(ids) * x, logits.mean()), tagger=Tagger(tied=True))


def calling_rank(rank, plan):
    with as_rank(rank, plan.cluster.devices) as calls:
        parallel = sp.parallelize(build(), (IDS, randn(16, 4, 16)), plan=plan)
        optimizer = torch.optim.AdamW(parallel.parameters())
        for _ in range(2):
            ids, x = IDS[:4].to(NAME), randn(4, 4, 16).to(NAME).requires_grad_()
            with host_waits() as waits:
                (logits, mean), (other, _) = parallel(ids, x), parallel(ids, x)
                with torch.no_grad():
                    parallel(IDS[:4], randn(4, 4, 16))  # from the host
                (logits * other + mean).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
        samples = [parallel.generate(IDS[:4])]
        with mock.patch.object(sp.Plan, "has_room_to_generate", return_value=False):
            samples.append(parallel.generate(IDS[:4]))
        assert {each.device.type for each in (logits, mean, x.grad, *samples)} == {NAME}
    return calls, waits


def check(accelerator, layout):
    plan = sp.Planner(build(), (IDS, randn(16, 4, 16)), called=True).search(fast_links(4), layout)
    calls, waits = zip(*(accelerator(calling_rank, rank, plan) for rank in range(4)))
    replay(calls)
    assert not any(waits), waits


@pytest.mark.parametrize(("schedule", "zero"), matrix(SCHEDULES, [0, 1, 3], quick=[("gpipe", 3)]))
def test_each_schedule(accelerator, schedule, zero):
    check(accelerator, layout_of(schedule, 2, dp=2, zero=zero))


@pytest.mark.parametrize(
    "pins", [long({"pp": 2, "tp": 2}), long({"pp": 4}), long({"pp": 1, "dp": 2, "tp": 2, "zero": 2})]
)
def test_other_meshes(accelerator, pins):
    check(accelerator, sp.Layout(**pins, split_weights=True))
