"""`generate` gives what the model's own would, for each rank's own prompts and options."""

import peft
import pytest
import torch
import torch.distributed as dist

import stageplan as sp
from tests.support import tiny
from tests.support.calls import CalledPair, own_tokens
from tests.support.compare import counting_captures
from tests.support.marks import long, matrix
from tests.support.models import llama, tokens

LAYOUTS = {
    "pp": sp.Layout(pp=2, microbatches=2),
    "zero-0": sp.Layout(dp=2, zero=0),
    "zero-3": sp.Layout(dp=2, zero=3),
    "tp": sp.Layout(tp=2, split_weights=True),
}


def without_room(model, batch, layout):
    """A plan for devices that are just large enough."""
    planner, cluster = sp.Planner(model, batch, called=True), sp.Cluster.preset("cpu", devices_per_node=2)
    with pytest.raises(sp.NoPlanFits) as raised:
        planner.search(cluster.resized(memory_gib=1e-6), layout)
    plan = planner.search(cluster.resized(memory_gib=1.001 * raised.value.least_memory_bytes / 2**30), layout)
    assert ("a layer at a time" in str(plan)) == (layout.zero != 0)
    return plan


def assert_same_samples(pair, **options):
    samples = []
    for model in (pair.parallel, pair.reference.eval()):
        torch.manual_seed(dist.get_rank())
        samples.append(model.generate(**options, max_new_tokens=2 + 5 * dist.get_rank(), do_sample=True))
    assert torch.equal(*samples)
    pair.reference.train()
    return samples[0]


@pytest.mark.parametrize(("name", "has_room"), matrix(LAYOUTS, [True, False], quick=[("pp", False), ("tp", True)]))
def test_it_samples_with_the_present_weights(ranks, name, has_room):
    def build():
        return llama(2, eos_token_id=None, intermediate_size=512)

    def case():
        layout, batch = LAYOUTS[name], tokens(2, 4)
        plan = None if has_room else without_room(build(), batch, layout)
        pair, prompts = CalledPair(build, batch, layout, plan=plan), own_tokens(dist.get_rank())["input_ids"]
        optimizers = [torch.optim.SGD(model.parameters(), lr=1.0) for model in (pair.parallel, pair.reference)]
        before = assert_same_samples(pair, input_ids=prompts)
        for expected_captures in (None, 0):
            with counting_captures() as captures:
                pair.step(lambda model, rank: model(**tokens(1, 4, seed=rank)).loss)
            assert expected_captures in (None, captures.call_count)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            assert not torch.equal(assert_same_samples(pair, input_ids=prompts), before)
        assert pair.model.training

        with pytest.raises(ValueError if dist.get_rank() else sp.RankFailure, match="no_such_option"):
            pair.parallel.generate(prompts, max_new_tokens=2, **{"no_such_option": 1} if dist.get_rank() else {})
        assert_same_samples(pair, input_ids=prompts)

    ranks(2).run(case)


@pytest.mark.parametrize("name", [long("pp"), long("zero-3")])
def test_adapters_may_be_switched_between_a_call_and_its_backward(ranks, name):
    def build():
        return peft.get_peft_model(llama(2, eos_token_id=None), peft.LoraConfig(r=2, init_lora_weights=False))

    def case():
        pair, batch = CalledPair(build, tokens(), LAYOUTS[name]), own_tokens(dist.get_rank())
        loss = pair.parallel(**batch).loss
        adapted = assert_same_samples(pair, input_ids=batch["input_ids"])
        with pair.model.disable_adapter(), pair.reference.disable_adapter():
            assert not torch.equal(assert_same_samples(pair, input_ids=batch["input_ids"]), adapted)
            assert not pair.parallel(**batch).loss.requires_grad
            pair.assert_same_outputs(batch | {"use_cache": False})
            loss.backward()
        pair.expected(lambda model, rank: model(**own_tokens(rank)).loss)
        pair.step(lambda model, rank: model(**own_tokens(rank)).loss)

    ranks(2).run(case)


@pytest.mark.long
@pytest.mark.parametrize(("kind", "family"), [("sound", "whisper"), ("pictures", "llava"), ("pictures", "qwen2_5_vl")])
@pytest.mark.parametrize("name", ["pp", "zero-3"])
def test_models_with_an_encoder(ranks, kind, family, name):
    def case():
        model, batch = tiny.built(kind, family)
        pair = CalledPair(lambda: model, batch, LAYOUTS[name])
        pair.step(lambda model, rank: model(**batch).loss * (1 + rank))
        assert_same_samples(
            pair, **{key: each for key, each in batch.items() if "labels" not in key and "decoder" not in key}
        )

    ranks(2).run(case)
