"""First values: from rank 0's model, or from the initialisers of a meta model."""

import copy
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn

import stageplan as sp
from stageplan import Layout
from stageplan.weights.initialise import initial_values, own_initialiser
from tests.support.compare import assert_near, whole_parameters
from tests.support.families import FAMILIES
from tests.support.marks import long
from tests.support.models import Calling, Layer, gpt2, llama, mlp, randn, tokens

X = randn(8, 8)


def on_meta(build):
    with torch.device("meta"):
        return build()


def values(model, initialise=None, seed=0):
    names = [name for name, _ in (*model.named_parameters(), *model.named_buffers())]
    return dict(initial_values(model, initialise or own_initialiser(model), names, seed))


@pytest.mark.long
def test_initial_weights_depend_on_the_seed_and_not_on_the_plan(ranks):
    def case(layout, seed):
        model = on_meta(lambda: Calling(lambda m, x: m.body(x).mean(), body=mlp(4)))
        return sp.parallelize(model, X, layout=layout, seed=seed).full_state_dict()

    layouts = [Layout(pp=4, microbatches=4), Layout(dp=4, zero=3), Layout(dp=2, tp=2, zero=1, split_weights=True)]
    first, *others = (ranks(4).run(case, layout, 7)[0] for layout in layouts)
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)
    rows = torch.cat([first[f"body.{layer}.up.weight"] for layer in range(4)])
    assert len(rows.unique(dim=0)) == len(rows)
    assert not torch.equal(ranks(4).run(case, layouts[0], 8)[0]["body.0.up.weight"], first["body.0.up.weight"])


def test_rank_zeros_weights_buffers_and_constants_are_used_everywhere(ranks):
    def build(seed):
        torch.manual_seed(seed)
        model = Calling(lambda m, x: (m.body(x) * m.scale + m.shift).square().mean(), body=mlp(2), scale=torch.randn(8))
        model.shift = torch.randn(8)
        return model

    def case():
        parallel = sp.parallelize(build(dist.get_rank()), X, layout=Layout(pp=2, dp=2, zero=0))
        for name, whole in whole_parameters(parallel).items():
            assert torch.equal(whole, build(0).get_parameter(name))
        assert_near(parallel.step(X), build(0)(X).detach(), "the loss")

    ranks(4).run(case)


@pytest.mark.parametrize(
    "build", [lambda: llama(2, tie_word_embeddings=True), long(lambda: gpt2(2))], ids=["llama", "gpt2"]
)
def test_a_meta_model_gets_its_computed_buffers_and_one_tied_weight(ranks, build):
    def case():
        parallel = sp.parallelize(on_meta(build), tokens(), layout=Layout(pp=2, microbatches=2))
        tied = next(iter(whole_parameters(parallel).values()))
        return parallel.step(tokens()), tied, parallel.full_state_dict()

    (loss, first_copy, state), (_, second_copy, _) = ranks(2).run(case)
    assert torch.equal(first_copy, second_copy)
    reference = build()  # with the true rotary table
    reference.load_state_dict(state)
    assert_near(loss, reference(**tokens()).loss.detach(), "the loss")


def test_a_buffer_that_no_initialiser_sets_is_named(ranks):
    def build(dtype):
        return Calling(lambda m, x: (m.layer(x) * m.ramp).mean(), layer=Layer(), ramp=torch.arange(8, dtype=dtype))

    def set_ramp(module):
        own_initialiser(module)(module)
        if hasattr(module, "ramp"):
            module.ramp = torch.arange(8)

    def case():
        for dtype in (torch.float32, torch.int64):
            with pytest.raises(sp.InputError, match="ramp is on the meta device"):
                sp.parallelize(on_meta(lambda dtype=dtype: build(dtype)), X)
        return sp.parallelize(on_meta(lambda: build(torch.int64)), X, init_fn=set_ramp).full_state_dict()

    assert ranks(2).run(case)[0]["ramp"].tolist() == list(range(8))


@pytest.mark.parametrize("family", ["GPT-2", "T5", "Mamba", "ViT", "Mixtral", "nn.TransformerEncoder"])
def test_the_models_own_initialiser_gives_the_same_distributions(family, monkeypatch):
    monkeypatch.setattr("tests.support.families.roughened", lambda model: model)
    real = FAMILIES[family][0]()
    found = values(on_meta(FAMILIES[family][0]))
    for name, tensor in (*real.named_parameters(), *real.named_buffers()):
        if tensor.numel() >= 500:
            assert found[name].float().std() == pytest.approx(float(tensor.detach().float().std()), rel=0.2), name
        assert found[name].shape == tensor.shape


def test_a_parent_may_write_and_read_its_descendants_and_few_tensors_are_whole_at_once():
    most_whole = 0

    def initialise(module):
        nonlocal most_whole
        most_whole = max(most_whole, sum(not parameter.is_meta for parameter in model.parameters()))
        for parameter in module.parameters(recurse=False):
            parameter.normal_()
        if isinstance(module, Layer):
            module.down.weight.copy_(2 * module.up.weight.T)
        if module is model:
            for layer in module:
                layer.up.bias.zero_()

    model = on_meta(mlp)
    untouched = copy.copy(list(model.parameters()))
    found = values(model, initialise)
    assert torch.equal(found["2.down.weight"], 2 * found["2.up.weight"].T)
    assert not found["3.up.bias"].any()
    assert most_whole == 2
    assert all(before is after for before, after in zip(untouched, model.parameters()))


def test_an_initialiser_that_needs_values_or_assigns_data():
    def initialise(module):
        if isinstance(module, nn.Linear):
            module.weight.data = torch.randn(module.weight.shape)
            module.bias.fill_(module.weight.max().item())

    found = values(on_meta(lambda: nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4))), initialise)
    assert found["0.bias"].tolist() == [found["0.weight"].max()] * 4
    assert found["1.weight"] is None


@pytest.mark.parametrize(
    "draw",
    [
        lambda p, _: p.copy_(torch.from_numpy(np.random.randn(*p.shape))),
        lambda p, _: p.fill_(random.random()),
        lambda p, generator: nn.init.normal_(p, generator=generator),
        lambda p, generator: p.copy_(torch.randn(p.shape, generator=generator)),
    ],
    ids=["NumPy", "Python", "generator", "generator and copy"],
)
def test_other_streams_follow_the_seed_too(draw):
    generator = torch.Generator()

    def initialise(module):
        for parameter in module.parameters(recurse=False):
            draw(parameter, generator)

    model, before = on_meta(lambda: mlp(2)), (random.getstate(), np.random.get_state()[1].tolist())
    every, (_, alone) = values(model, initialise), *initial_values(model, initialise, ["1.up.weight"], 0)
    assert torch.equal(every["1.up.weight"], alone)
    assert not torch.equal(every["0.up.weight"], alone)
    assert before == (random.getstate(), np.random.get_state()[1].tolist())


def test_values_that_cannot_be_repeated_count_as_unset():
    stream = np.random.default_rng()
    found = values(on_meta(lambda: nn.Linear(8, 8)), lambda m: m.bias.copy_(torch.from_numpy(stream.random(8))))
    assert found["bias"] is None


@pytest.mark.parametrize("is_loaded", [long(False), True])
def test_an_initialiser_reads_the_values_that_tensors_end_up_with(ranks, tmp_path, is_loaded):
    def build():
        members = {"linear": nn.Linear(8, 8), "length": nn.Parameter(torch.empty(8)), "start": torch.empty(8, 8)}
        return Calling(lambda m, x: (m.linear(x) * m.length).sum() + (m.linear.weight - m.start).sum(), **members)

    def init_fn(module):
        if isinstance(module, nn.Linear):
            module.reset_parameters()
        else:
            module.length.copy_(module.linear.weight.norm(dim=1))
            module.start.copy_(module.linear.weight)

    def case():
        weights = tmp_path / "w.safetensors" if is_loaded else None
        return sp.parallelize(on_meta(build), X, init_fn=init_fn, weights=weights).full_state_dict()

    save_file({"linear.weight": X, "linear.bias": X[0].clone()}, tmp_path / "w.safetensors")
    state = ranks(2).run(case)[0]
    assert torch.equal(state["linear.weight"], X) == is_loaded
    assert torch.equal(state["start"], state["linear.weight"])
    assert torch.equal(state["length"], state["linear.weight"].norm(dim=1))


def test_statistics_that_the_files_lack_are_not_made_up(ranks, tmp_path):
    def load(name, **options):
        model = on_meta(lambda: nn.BatchNorm1d(8).requires_grad_(False).eval())
        return sp.parallelize(model, X, weights=tmp_path / name, **options)

    def case():
        for options in ({}, {"init_fn": lambda module: None}):
            with pytest.raises(sp.InputError, match=r"running_var.*init_fn"):
                load("lacking.safetensors", **options)
        assert_near(load("old.safetensors").predict(X), norm(X).detach(), "the output")

    norm = nn.BatchNorm1d(8)
    norm(X)
    state = dict(norm.eval().state_dict())
    for name, key in (("old", "num_batches_tracked"), ("lacking", "running_var")):
        del state[key]
        save_file(state, tmp_path / f"{name}.safetensors")
    ranks(2).run(case)


def test_quantised_weights_are_refused(ranks, tmp_path):
    def case():
        with pytest.raises(sp.InputError, match="quantised: weight is stored as F8_E4M3"):
            model = on_meta(lambda: nn.Linear(8, 8, bias=False))
            sp.parallelize(model, X, loss_fn=lambda output, _: output.sum(), weights=tmp_path / "w.safetensors")

    save_file({"weight": X.to(torch.float8_e4m3fn)}, tmp_path / "w.safetensors")
    ranks(2).run(case)
