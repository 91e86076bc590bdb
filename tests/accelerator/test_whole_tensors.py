"""Muon and `stream_weights` make tensors whole on the device, in collectives that fit together."""

import pytest
import torch

import stageplan as sp
from tests.accelerator.device import NAME, host_waits
from tests.accelerator.job import as_rank
from tests.accelerator.replay import replay
from tests.support.models import fast_links, gpt2, tokens


@pytest.mark.long
@pytest.mark.parametrize("pins", [{"pp": 2}, {"tp": 2, "split_weights": True}], ids=str)
def test_muon_and_a_stream(accelerator, pins):
    def run(rank, **options):
        with as_rank(rank, 4) as calls:
            parallel = sp.parallelize(gpt2(2, vocab_size=97), tokens(), **options)
            optimizer = torch.optim.Muon([p for p in parallel.parameters() if p.ndim == 2])
            parallel.step(tokens())
            with host_waits() as waits:
                optimizer.step()
                devices = {tensor.device.type for _, tensor in parallel.stream_weights(torch.bfloat16)}
        assert (devices, waits) == ({NAME}, [])
        return parallel.plan, calls

    layout = sp.Layout(dp=2, zero=3, microbatches=2, **pins)
    plan, first = accelerator(run, 0, layout=layout, cluster=fast_links(4))
    replay([first, *(accelerator(run, rank, plan=plan)[1] for rank in range(1, 4))])
