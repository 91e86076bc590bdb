"""Optimizers that work on stand-ins update as in one process, and resume under any plan."""

import functools

import pytest
import torch
import transformers
from torch.distributed.tensor import DTensor

import stageplan as sp
from stageplan import Layout
from tests.support.apart import torchao
from tests.support.compare import Pair, whole_parameters
from tests.support.marks import few_by_default, long, matrix
from tests.support.models import Tagger, token_loss, tokens

IDS, LABELS = tokens(8, 4, vocabulary=16).values()
build = functools.partial(Tagger, width=64)
"""Its layers' matrices have 8,192 elements, so half of one is still kept in 8 bits."""


def of_bitsandbytes(parameters):
    import bitsandbytes

    return bitsandbytes.optim.AdamW8bit(parameters, 1e-3, eps=1e-4)


def of_torchao(parameters):
    return torchao("optim").AdamW8bit(parameters, 1e-3, eps=1e-4)


OPTIMIZERS = {
    "Adam": functools.partial(torch.optim.Adam, eps=1e-4, amsgrad=True, foreach=True),
    "fused AdamW": functools.partial(torch.optim.AdamW, eps=1e-4, fused=True),
    "torch's Adafactor": torch.optim.Adafactor,
    "transformers' Adafactor": lambda parameters: transformers.Adafactor(parameters, beta1=0.9),
    "bitsandbytes": of_bitsandbytes,
    "torchao": of_torchao,
}
LAYOUTS = {
    "ZeRO-3": Layout(pp=1, dp=2, zero=3, microbatches=1),
    "replicas": Layout(pp=1, dp=2, zero=0, microbatches=1),
    "tp": Layout(pp=1, tp=2, split_weights=True, microbatches=1),
    "pipeline": Layout(pp=2, microbatches=2, offload="state"),
}


def updated(pair, optimizers, steps):
    for seed in steps:
        pair.parallel.step(ids := tokens(8, 4, vocabulary=16, seed=seed)["input_ids"], LABELS)
        token_loss(pair.reference(ids), LABELS).backward()
        for optimizer in optimizers:
            optimizer.step(), optimizer.zero_grad()


def error_of_the_updates(pair):
    """Over their size."""
    torch.manual_seed(0)
    first, expected = build().state_dict(), pair.reference.state_dict()
    found = {name: each.cpu() for name, each in whole_parameters(pair.parallel).items()}
    error, size = (torch.cat([(each[n] - expected[n]).flatten() for n in found]).norm() for each in (found, first))
    return float(error / size)


@pytest.mark.parametrize(
    ("name", "layout"),
    matrix(OPTIMIZERS, LAYOUTS, quick=[("transformers' Adafactor", "tp"), ("bitsandbytes", "ZeRO-3")]),
)
def test_it_matches_one_process_and_resumes_under_any_plan(ranks, tmp_path, name, layout):
    def started(layout):
        pair = Pair(build, IDS, LAYOUTS[layout], target=LABELS, loss_fn=token_loss)
        return pair, [OPTIMIZERS[name](each.parameters()) for each in (pair.parallel, pair.reference)]

    def case():
        pair, optimizers = started(layout)
        updated(pair, optimizers, range(3))
        pair.parallel.save_checkpoint(tmp_path, optimizers[0])
        updated(pair, optimizers, range(3, 6))
        errors = [error_of_the_updates(pair)]
        for other in (layout, "replicas" if layout == "tp" else "tp"):
            resumed, own = started(other)
            resumed.parallel.load_checkpoint(tmp_path, own[0])
            updated(resumed, own[:1], range(3, 6))
            resumed.reference = pair.reference
            errors.append(error_of_the_updates(resumed))
        return errors

    for straight, resumed, moved in ranks(2).run(case):
        # A split of the inputs' features cuts across the blocks that share a scale, so those round in another way.
        in_other_blocks = 0.02 if name in ("bitsandbytes", "torchao") else 1e-4
        assert straight < (in_other_blocks if layout == "tp" else 1e-3) and moved < in_other_blocks
        assert resumed == pytest.approx(straight, abs=1e-4)


@pytest.mark.parametrize("name", ["fused AdamW", long("Adam"), long("bitsandbytes")])
def test_it_takes_other_parameters_and_a_gradient_with_other_placements(ranks, name):
    def case():
        pair = Pair(build, IDS, LAYOUTS["ZeRO-3"], target=LABELS, loss_fn=token_loss)
        extras = [torch.ones(3, requires_grad=True) for _ in range(2)]
        optimizers = [
            OPTIMIZERS[name]([extra, *model.parameters()])
            for extra, model in zip(extras, (pair.parallel, pair.reference))
        ]
        for step in range(3):
            pair.step(IDS, LABELS)
            for extra in extras:
                extra.square().sum().backward()
            if step == 1:
                first = next(pair.parallel.parameters())
                first.grad = DTensor.from_local(first.grad.full_tensor(), first.device_mesh)
            for optimizer in optimizers:
                optimizer.step(), optimizer.zero_grad()
        assert torch.equal(*extras) and optimizers[0].state.keys() == {*optimizers[0].param_groups[0]["params"]}
        return error_of_the_updates(pair)

    assert max(ranks(2).run(case)) < 1e-4


@pytest.mark.parametrize("name", ["fused AdamW", long("bitsandbytes"), long("torch's Adafactor")])
def test_one_optimizer_updates_two_models(ranks, name):
    def case():
        pairs = [Pair(build, IDS, LAYOUTS["ZeRO-3"], target=LABELS, loss_fn=token_loss) for _ in range(2)]
        ours = OPTIMIZERS[name]([each for pair in pairs for each in pair.parallel.parameters()])
        theirs = OPTIMIZERS[name]([each for pair in pairs for each in pair.reference.parameters()])
        for seed in range(3):
            updated(pairs[0], [], [seed]), updated(pairs[1], [ours, theirs], [seed + 3])
        return max(map(error_of_the_updates, pairs))

    assert max(ranks(2).run(case)) < 1e-3


def of_another_kind(name, parameters):
    import bitsandbytes

    kinds = {"AdEMAMix8bit": bitsandbytes.optim.AdEMAMix8bit, "AdamW4bit": torchao("optim").AdamW4bit}
    return kinds[name](parameters, 1e-3, eps=1e-4)


@pytest.mark.long
@pytest.mark.parametrize("name", ["AdEMAMix8bit", "AdamW4bit"])
def test_stacked_moments_moments_of_4_bits_and_the_users_own_state_resume(ranks, tmp_path, name):
    def case():
        pairs = [Pair(build, IDS, LAYOUTS["ZeRO-3"], target=LABELS, loss_fn=token_loss) for _ in range(2)]
        straight, resumed = (of_another_kind(name, pair.parallel.parameters()) for pair in pairs)
        updated(pairs[0], [straight], range(3))
        straight.state[next(pairs[0].parallel.parameters())]["mine"] = torch.arange(3.0)
        pairs[0].parallel.save_checkpoint(tmp_path, straight), pairs[1].parallel.load_checkpoint(tmp_path, resumed)
        assert resumed.state[next(pairs[1].parallel.parameters())]["mine"].tolist() == [0, 1, 2]
        for pair, optimizer in zip(pairs, (straight, resumed)):
            updated(pair, [optimizer], range(3, 6))
        pairs[1].reference.load_state_dict(whole_parameters(pairs[0].parallel))
        return error_of_the_updates(pairs[1])

    assert max(ranks(2).run(case)) < 1e-4


@pytest.mark.long
def test_a_subclass_goes_on_after_its_step_has_raised(ranks):
    class Careful(torch.optim.Adafactor):
        def step(self, closure=None, fails=False):
            if fails:
                raise FloatingPointError
            closure and closure()
            super().step()

    def case():
        pair = Pair(build, IDS, LAYOUTS["ZeRO-3"], target=LABELS, loss_fn=token_loss)
        optimizers = [Careful(each.parameters()) for each in (pair.parallel, pair.reference)]
        with pytest.raises(FloatingPointError):
            optimizers[0].step(fails=True)
        updated(pair, optimizers, range(2))
        return error_of_the_updates(pair)

    assert max(ranks(2).run(case)) < 1e-3


@pytest.mark.parametrize("layout", few_by_default(LAYOUTS, "replicas"))
def test_adams_step_may_be_compiled_and_adafactors_is_refused(ranks, layout):
    def case():
        torch.compiler.reset()
        pair = Pair(build, IDS, LAYOUTS[layout], target=LABELS, loss_fn=token_loss)
        optimizers = [torch.optim.AdamW(each.parameters(), eps=1e-4) for each in (pair.parallel, pair.reference)]
        updated(pair, optimizers, [0])
        optimizers[0].step = torch.compile(optimizers[0].step, backend="aot_eager")
        updated(pair, optimizers, range(1, 4))
        with pytest.raises(sp.InputError, match="Adafactor cannot be compiled"):
            torch.compile(torch.optim.Adafactor(pair.parallel.parameters()).step, backend="aot_eager")()
        return error_of_the_updates(pair)

    assert max(ranks(2).run(case)) < 1e-3


def test_a_plan_counts_the_state_of_the_optimizer_that_it_is_told_of():
    def state_over_weights(optimizer):
        plan = sp.Planner(build(), IDS, LABELS, token_loss, optimizer=optimizer).search(sp.Cluster.preset("l40s", 1, 1))
        return round(plan.stages[0].memory.optimizer / plan.stages[0].memory.parameters, 2)

    told = [torch.optim.AdamW, " AdamW-8bit", transformers.Adafactor, torch.optim.Muon, torch.optim.NAdam]
    assert list(map(state_over_weights, told)) == [2, 0.51, 0, 1, 2]
    with pytest.raises(sp.InputError, match="one of adamw, adamw-8bit"):
        state_over_weights("lion")
