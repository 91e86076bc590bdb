"""Activations that are gathered again in backward, and whole weights whose state is sharded on the model axis."""

import functools

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy

import stageplan as sp
from stageplan.torch_internals import local
from tests.runtime.test_memory import measured_and_estimated
from tests.support import forcing
from tests.support.compare import Pair, assert_near, whole_gradients
from tests.support.marks import matrix
from tests.support.models import fast_links, gpt2, llama, tokens

BATCH = tokens(8, 11)  # no model axis divides its length
LAYOUTS = [
    {"tp": 2, "microbatches": 2},
    {"tp": 2, "dp": 2, "zero": 3, "microbatches": 2, "recompute": "none"},
    {"tp": 2, "dp": 2, "zero": 0, "microbatches": 2, "recompute": "selective"},
    {"tp": 2, "dp": 2, "zero": 1, "microbatches": 2, "recompute": "full"},
    {"tp": 2, "dp": 2, "zero": 2, "microbatches": 1, "recompute": "none"},
    {"tp": 2, "pp": 2, "schedule": "zbv", "microbatches": 4, "recompute": "none"},
    {"tp": 2, "pp": 2, "schedule": "1f1b", "microbatches": 4, "recompute": "none"},
    {"tp": 4, "pp": 1, "microbatches": 2, "recompute": "none"},
]
FORCES = [forcing.regathering, forcing.whole_for_a_step]


def train(build, plan, folder, **options):
    pair = Pair(build, BATCH, plan=plan, **options)
    optimizers = [torch.optim.SGD(each.parameters(), 0.1, momentum=0.5) for each in (pair.parallel, pair.reference)]
    for batch in (BATCH, tokens(5, 7, seed=2)):
        pair.step(batch)
        pair.step(BATCH, scale=0.5)
        norm = nn.utils.clip_grad_norm_(pair.reference.parameters(), 0.5)
        assert_near(pair.parallel.clip_grad_norm_(0.5), norm, "the norm")
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        pair.parallel.save_checkpoint(folder, optimizers[0])
        pair.parallel.load_checkpoint(folder, optimizers[0])
    pair.assert_same_weights()
    return pair


@pytest.mark.parametrize(
    ("model", "force", "pins"),
    matrix(
        [llama, gpt2], FORCES, LAYOUTS, quick=[(llama, force, {"tp": 2, "microbatches": 2}) for force in FORCES[1:]]
    ),
    ids=lambda each: getattr(each, "__name__", str(each)),
)
def test_training_matches(ranks, tmp_path, model, force, pins):
    build = functools.partial(model, 2)
    count = pins["tp"] * pins.get("dp", 1) * pins.get("pp", 1)
    plan = force(sp.Planner(build(), BATCH), count, **pins)
    ranks(count).run(lambda: train(build, plan, tmp_path).evaluate(BATCH))


@pytest.mark.long
@pytest.mark.parametrize("zero", [1, 3])
def test_whole_weights_under_hsdp(ranks, tmp_path, zero):
    build = functools.partial(llama, 1)
    plan = forcing.whole_for_a_step(sp.Planner(build(), BATCH), 8, dp=4, tp=2, zero=zero, shard_group=2, microbatches=2)
    ranks(8).run(lambda: train(build, plan, tmp_path).evaluate(BATCH))


@pytest.mark.long
@pytest.mark.parametrize("force", FORCES)
def test_bfloat16_is_as_near_as_under_another_plan(ranks, force):
    policy, pins = MixedPrecisionPolicy(torch.bfloat16), {"tp": 2, "dp": 2, "zero": 1, "microbatches": 2}
    planner = sp.Planner(llama(2), BATCH, mp_policy=policy)
    plans = force(planner, 4, **pins), planner.search(fast_links(4), sp.Layout(split_weights=True, **pins))

    def error(plan):
        pair = Pair(lambda: llama(2), BATCH, plan=plan)
        pair.parallel.step(BATCH), pair.reference(**BATCH).loss.backward()
        found = whole_gradients(pair.parallel).items()
        return max(float((each - pair.reference.get_parameter(n).grad).norm() / each.norm()) for n, each in found)

    forced, usual = ranks(4).run(lambda: list(map(error, plans)))[0]
    assert forced < 2 * usual < 0.1


@pytest.mark.long
def test_compiled_blocks_gather_again_too(ranks):
    batch, pins = tokens(4, 256), {"tp": 2, "microbatches": 1, "recompute": "none"}
    planner = sp.Planner(llama(2), batch, compile=True)
    plans = (
        forcing.regathering(planner, 2, **pins),
        planner.search(fast_links(2), sp.Layout(split_weights=True, **pins)),
    )

    def saved_bytes(plan):
        pair, saved = Pair(lambda: llama(2), batch, plan=plan), []
        pair.step(batch)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.nbytes) or t.detach(), lambda t: t):
            pair.step(batch)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(-t.nbytes) or t.detach(), lambda t: t):
            pair.reference(**batch)
        return sum(saved)

    again, kept = ranks(2).run(lambda: list(map(saved_bytes, plans)))[0]
    assert kept - again >= 4 * (4 * 256 * 32 * 4 // 2)  # each layer's two gathered inputs, less their shards


@pytest.mark.long
def test_gathering_again_saves_what_is_predicted(ranks):
    batch, pins = tokens(4, 256), {"tp": 2, "microbatches": 1, "recompute": "none"}
    planner = sp.Planner(llama(4), batch)
    plans = (
        forcing.regathering(planner, 2, **pins),
        planner.search(fast_links(2), sp.Layout(split_weights=True, **pins)),
    )

    def peaks(plan):
        """Several: in one step of some thirty, gloo's thread still holds a finished collective's tensor at the peak."""
        parallel = sp.parallelize(llama(4), batch, plan=plan)
        measured, estimates = zip(*(measured_and_estimated(parallel, batch) for _ in range(4)), strict=True)
        return measured, estimates[0]

    for (again, estimate), (kept, _) in ranks(2).run(lambda: list(map(peaks, plans))):
        assert 0.98 * max(again) <= estimate <= 1.1 * min(again)
        assert min(kept) - min(again) >= 7 * (4 * 256 * 32 * 4 // 2)  # one of the eight is whole at the peak


@pytest.mark.long
def test_a_whole_weights_optimizer_state_is_sharded(ranks):
    def build():
        return llama(2, hidden_size=128, intermediate_size=512)

    plan = forcing.whole_for_a_step(sp.Planner(build(), BATCH), 2, tp=2, microbatches=2, recompute="none")

    def case():
        parallel = sp.parallelize(build(), BATCH, plan=plan)
        assert all(2 * local(each).numel() == each.numel() for each in parallel.parameters() if each.ndim > 1)
        return measured_and_estimated(parallel, BATCH)

    for measured, estimate in ranks(2).run(case):
        assert 0.98 * measured <= estimate <= 1.1 * measured


@pytest.mark.long
def test_gradients_that_are_summed_on_the_model_axis_are_not_held_twice(ranks):
    def case():
        layout = sp.Layout(dp=2, tp=2, zero=1, microbatches=1, shard={"*attn*proj*": 0, "*": None})
        pair = Pair(lambda: llama(1), tokens(4, 512), layout, cluster=fast_links(4))
        for _ in range(2):
            pair.step(tokens(4, 512))
        gradients = [local(each.grad) for each in pair.parallel.parameters()]
        storages = {each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in gradients}
        return sum(storages.values()) / sum(each.nbytes for each in gradients)

    assert max(ranks(4).run(case)) < 1.05
