"""A plan's memory estimate holds. `make bench NAME=memory` shows how close it is."""

import gc
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import stageplan as sp
from stageplan.plan.recomputation import recompute_levels
from stageplan.runtime.peak_memory import PeakMemory
from tests.support.marks import long, matrix
from tests.support.models import Tagger, llama, token_loss, tokens

VOCABULARY = 8192


def measured_and_estimated(parallel, *batch):
    """This rank's peak bytes over an update and an accumulated step, once Adam's state exists."""
    optimizer = torch.optim.AdamW(parallel.parameters())
    parallel.step(*batch)
    optimizer.step()
    with PeakMemory() as meter:
        optimizer.step()
        parallel.step(*batch)
    stage = next(stage for stage in parallel.plan.stages if torch.distributed.get_rank() in stage.ranks)
    return meter.peak, stage.peak_memory_bytes


@pytest.mark.parametrize(
    "pins",
    [
        {"tp": 2, "split_weights": True, "recompute": "none"},
        long({"tp": 2, "split_weights": True, "recompute": "selective"}),
        long({"dp": 2, "zero": 3, "recompute": "full"}),
    ],
    ids=str,
)
def test_a_transformer_stays_within_an_estimate_that_is_near(ranks, pins):
    """Rows are so long that attention's scores, if they were kept, would take more than all the rest."""

    def peaks():
        batch, layout = tokens(4, 512), sp.Layout(microbatches=2, **pins)
        return measured_and_estimated(sp.parallelize(llama(2), batch, layout=layout), batch)

    for measured, estimate in ranks(2).run(peaks):
        assert 0.98 * measured <= estimate <= 1.1 * measured


@pytest.mark.parametrize(
    ("size", "tp", "recompute"),
    matrix([(2, 512), (6, 1024)], [2, 1], recompute_levels(), quick=[((2, 512), 1, "selective")]),
    ids=str,
)
def test_attention_keeps_a_mask_that_is_passed_whole_unless_it_is_recomputed(ranks, size, tp, recompute):
    layers, length = size

    def peaks():
        batch = tokens(4, length) | {"attention_mask": torch.ones(4, 1, length, length, dtype=torch.bool).tril()}
        layout = sp.Layout(tp=tp, microbatches=2, recompute=recompute, split_weights=True)
        return measured_and_estimated(sp.parallelize(llama(layers), batch, layout=layout), batch)

    for measured, estimate in ranks(tp).run(peaks):
        assert 0.98 * measured <= estimate <= 1.1 * measured


@pytest.mark.parametrize("schedule", [long("1f1b"), "zbv"])
def test_more_microbatches_of_one_size_stay_within_the_estimate(ranks, schedule):
    def peaks(microbatches):
        ids, labels = tokens(2 * microbatches, 32, VOCABULARY).values()
        layout = sp.Layout(pp=2, microbatches=microbatches, schedule=schedule)
        parallel = sp.parallelize(Tagger(VOCABULARY, 2, 16), ids, target=labels, loss_fn=token_loss, layout=layout)
        return measured_and_estimated(parallel, ids, labels)

    results = ranks(2).run(lambda: [peaks(count) for count in (2, 8, 16)])
    logits_bytes = 2 * 32 * VOCABULARY * 4
    for of_rank in results:
        assert all(measured <= estimate for measured, estimate in of_rank), of_rank
        assert of_rank[2][0] - of_rank[1][0] < logits_bytes  # no microbatch's logits are kept
    assert max(of_rank[0][0] for of_rank in results) > 2 * logits_bytes


def test_the_thread_that_watches_a_slow_step_keeps_none_of_its_tensors(ranks):
    def case():
        monitor = sp.parallelize(
            torch.nn.Linear(4, 4), torch.ones(2, 4), loss_fn=lambda y, _: y.sum(), timeout=9
        )._runtime.monitor

        def slow_pass(activation):
            time.sleep(0.4)
            with ThreadPoolExecutor(1) as pool:
                pool.submit(monitor.check).result()
            return weakref.ref(activation)

        gc.disable()
        try:
            with monitor.during("a step"):
                return slow_pass(torch.ones(4))() is None
        finally:
            gc.enable()

    assert ranks(2).run(case) == [True, True]
