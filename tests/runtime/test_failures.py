"""When a rank dies, stalls or raises, the others end and say who they waited for."""

import os
import re
import time

import pytest
import torch
import torch.distributed as dist

import stageplan as sp
from stageplan import Layout
from tests.support.marks import long
from tests.support.models import Calling, Layer, randn
from tests.support.ranks import Ranks


def fail_in_microbatch_two(how):
    calls = []

    class Trap(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            if type(x) is torch.Tensor and not x.is_meta and dist.get_rank() == 2:
                calls.append(None)
                if len(calls) == 4 + 3:
                    {"dies": lambda: os._exit(1), "stalls": lambda: time.sleep(600), "raises": lambda: 1 / 0}[how]()
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient

    layers = {name: Layer() for name in "abcd"}
    model = Calling(lambda m, x: m.d(Trap.apply(m.c(m.b(m.a(x))))).mean(), **layers)
    parallel = sp.parallelize(
        model, randn(4, 8), layout=Layout(cuts=list("bcd"), microbatches=4, schedule="1f1b"), timeout=10
    )
    parallel.step(randn(4, 8))
    with pytest.raises(sp.RankFailure) as caught:
        parallel.step(randn(4, 8))
    with pytest.raises(sp.RankFailure, match="Restart the job"):
        parallel.step(randn(4, 8))
    return str(caught.value)


@pytest.mark.parametrize(
    ("how", "blame"),
    [
        ("dies", "Rank 2 (stage 2) does not answer"),
        long("stalls", "Rank 2 (stage 2) is stalled in the forward of microbatch 2"),
        long("raises", "Rank 2 (stage 2) failed in the forward of microbatch 2, with ZeroDivisionError"),
    ],
)
def test_the_other_ranks_end_and_name_the_rank_stage_and_microbatch(how, blame):
    ranks = Ranks(4)
    try:
        outcomes = ranks.outcomes(fail_in_microbatch_two, how, expected=[0, 1, 3], timeout=120)
    finally:
        ranks.close()
    for rank in (0, 1, 3):
        kind, message = outcomes[rank]
        assert kind == "returned", message
        assert message.startswith(blame), message
        assert re.search(
            rf"Rank {rank} \(stage {rank}\) was waiting, and had reached the \w+ of microbatch \d", message
        )


@pytest.mark.own_captures
def test_an_error_in_one_ranks_set_up_is_raised_on_all(ranks):
    def case():
        def forward(model, x):
            return model.layer(x).mean() if dist.get_rank() == 0 else model.layer(x)

        with pytest.raises(sp.CaptureError, match="gives no scalar loss"):
            sp.parallelize(Calling(forward, layer=Layer()), randn(4, 8))
        with pytest.raises(sp.CaptureError, match="Ranks 0 and 1 traced different graphs"):
            sp.parallelize(Calling(lambda m, x: m.layer(x).mean() * (dist.get_rank() + 2), layer=Layer()), randn(4, 8))
        model = Calling(lambda m, x: m.layer(x).mean(), layer=Layer())
        with pytest.raises(sp.LayoutError, match="2 devices"):
            sp.parallelize(model, randn(4, 8), layout=Layout(dp=3))
        with pytest.raises(sp.NoPlanFits) as caught:
            sp.parallelize(model, randn(4, 8), cluster=sp.Cluster.preset("cpu", 1, 2, memory_gib=1e-7))
        assert caught.value.least_memory_bytes > 0
        assert sp.parallelize(model, randn(4, 8), layout=Layout(dp=2)).step(randn(4, 8)).isfinite()

    ranks(2).run(case)


def test_batches_that_differ_between_ranks_are_described_in_the_users_terms(ranks):
    def case():
        parallel = sp.parallelize(
            Calling(lambda m, x, flag: m.layer(x).mean(), layer=Layer()), {"x": randn(4, 8), "flag": True}
        )
        rank = dist.get_rank()
        for batch, message in [
            ({"x": randn(4 + rank, 8), "flag": True}, r"\(4, 8\).* for 'x', but rank 1 called with .*\(5, 8\)"),
            ({"x": randn(4, 8).to([torch.float32, torch.float64][rank]), "flag": True}, "float32.*float64"),
            ({"x": randn(4, 8), "flag": rank == 0}, "True for 'flag', but rank 1 called with False"),
        ]:
            with pytest.raises(sp.InputError, match=message) as caught:
                parallel.step(batch)
            assert not re.search(r"_[A-Z]|TreeSpec|<", str(caught.value))

    ranks(2).run(case)


def test_a_refused_model_gets_a_few_lines_and_no_dump_of_its_graph(capfd):
    model = Calling(lambda m, x: m.layer(x).sum() if x.sum() > 1e9 else {}[0], layer=Layer())
    with pytest.raises(sp.CaptureError, match="branches on a tensor's value") as caught:
        sp.Planner(model, randn(4, 8))
    assert len(str(caught.value).splitlines()) <= 6 and len("".join(capfd.readouterr()).splitlines()) <= 2
