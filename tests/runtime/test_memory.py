"""A plan's memory estimate holds. `make bench-memory` shows how close it is."""

import pytest
import torch

import stageplan as sp
from stageplan.runtime.peak_memory import PeakMemory
from tests.support.models import Tagger, token_loss, tokens

VOCABULARY = 8192


@pytest.mark.parametrize("schedule", ["1f1b", "zbv"])
def test_more_microbatches_of_one_size_stay_within_the_estimate(ranks, schedule):
    def peaks(microbatches):
        ids, labels = tokens(2 * microbatches, 32, VOCABULARY).values()
        layout = sp.Layout(pp=2, microbatches=microbatches, schedule=schedule)
        parallel = sp.parallelize(Tagger(VOCABULARY, 2, 16), ids, target=labels, loss_fn=token_loss, layout=layout)
        optimizer = torch.optim.AdamW(parallel.parameters())
        parallel.step(ids, labels)
        optimizer.step()
        with PeakMemory() as meter:
            optimizer.step()
            parallel.step(ids, labels)
        return meter.peak, parallel.plan.stages[torch.distributed.get_rank()].peak_memory_bytes

    results = ranks(2).run(lambda: [peaks(count) for count in (2, 8, 32)])
    logits_bytes = 2 * 32 * VOCABULARY * 4
    for of_rank in results:
        assert all(measured <= estimate for measured, estimate in of_rank), of_rank
        assert of_rank[2][0] - of_rank[1][0] < logits_bytes  # no microbatch's logits are kept
    assert max(of_rank[0][0] for of_rank in results) > 2 * logits_bytes
