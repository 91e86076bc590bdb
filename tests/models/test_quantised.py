"""LoRA on a base of 4 bits matches peft and bitsandbytes in one process."""

import copy
from unittest import mock

import peft
import pytest
import safetensors.torch
import torch
import transformers
from torch import nn

import stageplan as sp
from stageplan import Layout
from stageplan.cli import check
from stageplan.cli.models import LoadedModel
from stageplan.runtime.distributed.job import Job
from stageplan.torch_internals import FSDP_TAKES_INTEGERS, local
from tests.support.compare import Pair, assert_near, assert_same_gradients, no_warnings
from tests.support.marks import long, matrix
from tests.support.models import Calling, gpt2, llama, randn, tokens

LAYOUTS = {
    "ZeRO-3": Layout(pp=1, dp=2, zero=3, microbatches=2, recompute="selective"),
    "replicas": Layout(pp=1, dp=2, zero=0, microbatches=1),
    "tp": Layout(pp=1, tp=2, split_weights=True, microbatches=1),
    "pipeline": Layout(pp=2, microbatches=2, schedule="zbv", offload="all"),
    "cp": Layout(pp=1, cp=2, microbatches=1, recompute="full"),
}
SETTINGS = {
    "nf4": {"bnb_4bit_quant_type": "nf4"},
    "quantised scales": {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "fp4": {},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The blocks of `down_proj` run on from one feature to the next."""
    model = llama(2, hidden_size=128, intermediate_size=48, attention_bias=True)
    model.save_pretrained(path := tmp_path_factory.mktemp("llama"))
    return path


def with_lora(model):
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))


def in_4_bits(folder, settings="nf4"):
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, **SETTINGS[settings])
    return with_lora(transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config)).train()


@pytest.mark.parametrize(("layout", "settings"), matrix(LAYOUTS, SETTINGS, quick=[("tp", "quantised scales")]))
def test_it_matches_as_from_pretrained_gives_it(ranks, folder, layout, settings):
    def case():
        with no_warnings():
            pair = Pair(lambda: in_4_bits(folder, settings), tokens(), LAYOUTS[layout])
        pair.step(tokens()), pair.step(tokens(3, 7))
        assert not pair.parallel.plan.eager
        packed = dict(pair.parallel.named_parameters()).get(
            "base_model.model.model.layers.1.self_attn.o_proj.base_layer.weight"
        )
        return None if packed is None else local(packed).nbytes / 128**2

    assert max(filter(None, ranks(2).run(case))) in ([4.5 / 16] if layout in ("ZeRO-3", "tp") else [4.5 / 8, 4.5 / 16])


@pytest.mark.skipif(not FSDP_TAKES_INTEGERS, reason="this release's FSDP cannot hold packed weights")
@pytest.mark.parametrize("layout", ["ZeRO-3", long("tp")])
def test_a_meta_model_is_quantised_as_it_loads_and_exports_and_resumes(ranks, folder, tmp_path, layout):
    def case():
        reference = in_4_bits(folder)
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
        model = with_lora(model)
        adapters = {name: each for name, each in reference.state_dict().items() if "lora_" in name}
        model.load_state_dict(copy.deepcopy(adapters), strict=False, assign=True)
        parallel = sp.parallelize(model, tokens(), layout=LAYOUTS[layout], weights=folder, quantize="nf4")
        parallel.save_checkpoint(tmp_path / "checkpoint"), parallel.load_checkpoint(tmp_path / "checkpoint")
        (expected := reference(**tokens()).loss).backward()
        assert_near(parallel.step(tokens()), expected.detach(), "the loss")
        assert_same_gradients(parallel, reference)

        prompt = {"input_ids": tokens(1)["input_ids"], "max_new_tokens": 3, "do_sample": False}
        merged = llama(2, hidden_size=128, intermediate_size=48, attention_bias=True)
        merged.load_state_dict(dict(parallel.stream_weights(merged=True)))
        assert_near(merged(**tokens()).loss.detach(), expected.detach(), "the merged model's loss")
        assert parallel.generate(**prompt).equal(merged.generate(**prompt))
        parallel.save_pretrained(tmp_path / "adapter")

    ranks(2).run(case)
    assert (tmp_path / "adapter" / "adapter_model.safetensors").is_file()


def t5():
    sizes = {"vocab_size": 128, "d_model": 64, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 4}
    return transformers.T5ForConditionalGeneration(
        transformers.T5Config(**sizes, dropout_rate=0, decoder_start_token_id=0)
    )


def with_conv1d():
    return gpt2(1, n_embd=64)


@pytest.mark.parametrize(("build", "is_meta"), matrix([t5, with_conv1d], [False, True], quick=[(with_conv1d, True)]))
def test_it_quantises_the_layers_that_transformers_does_and_merges_them_as_they_were(ranks, tmp_path, build, is_meta):
    (plain := build()).save_pretrained(tmp_path)

    def quantised():
        config = transformers.BitsAndBytesConfig(load_in_4bit=True, **SETTINGS["nf4"])
        return with_lora(type(plain).from_pretrained(tmp_path, quantization_config=config)).train()

    def case():
        model, reference, options = quantised(), quantised(), {"layout": LAYOUTS["tp"]}
        if is_meta:
            with torch.device("meta"):
                model = with_lora(build())
            adapters = {name: each for name, each in reference.state_dict().items() if "lora_" in name}
            model.load_state_dict(copy.deepcopy(adapters), strict=False, assign=True)
            options |= {"weights": tmp_path, "quantize": "nf4"}
        parallel = sp.parallelize(model, tokens(), **options)
        (expected := reference(**tokens()).loss).backward()
        assert_near(parallel.step(tokens()), expected.detach(), "the loss")
        assert_same_gradients(parallel, reference)
        assert not plain.load_state_dict(dict(parallel.stream_weights(merged=True)), strict=False).unexpected_keys
        assert_near(plain(**tokens()).loss.detach(), expected.detach(), "the merged model's loss")

    ranks(2).run(case)


READS = {
    "a product": lambda x, layer: x @ layer.weight,
    "a norm": lambda x, layer: x / layer.weight.float().norm(),
    "a size": lambda x, layer: x / layer.weight.shape[1],
    "a lookup": lambda x, layer: x + nn.functional.embedding(torch.tensor(0), layer.weight.data).sum(),
    "a list": lambda x, layer: x + torch.cat([layer.weight, layer.weight]).max(),
    "a cast": lambda x, layer: x.to(layer.weight.dtype).float(),
}


def reading(read, is_eager, others=1):
    """It has `others` frozen layers whose weights it leaves alone."""

    def forward(m, x):
        hidden = m.others(m.first(x))
        return read(m.frozen(-hidden if is_eager and hidden.sum() > 1e9 else hidden), m.frozen).square().mean()

    torch.manual_seed(0)
    frozen, *rest = (nn.Linear(64, 64).requires_grad_(False) for _ in range(1 + others))
    return Calling(forward, first=nn.Linear(64, 64), frozen=frozen, others=nn.Sequential(*rest))


def rounded_to_nf4(model, names):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    for weight in map(model.get_parameter, names):
        weight.data = dequantize_4bit(*quantize_4bit(weight.data, quant_type="nf4"))
    return model


@pytest.mark.parametrize(("read", "is_eager"), matrix(READS, [False, True], quick=[("a norm", True)]))
def test_a_layer_whose_weight_the_model_uses_is_not_quantised(ranks, read, is_eager):
    def case():
        model, x = reading(READS[read], is_eager), randn(4, 64)
        reference = rounded_to_nf4(copy.deepcopy(model), ["others.0.weight"])
        parallel = sp.parallelize(model, x, quantize="nf4", layout=sp.Layout(dp=2, zero=0, microbatches=1))
        assert [*parallel.plan.subject.quantised] == ["others.0.weight"]
        (expected := reference(x)).backward()
        assert_near(parallel.step(x), expected.detach(), "the loss")
        assert_same_gradients(parallel, reference)

    ranks(2).run(case)
    with pytest.raises(sp.CaptureError, match=rf'^frozen.weight is packed into 4 bits.*\n.*"{read}": lambda'):
        sp.Planner(reading(READS[read], is_eager, others=0), randn(4, 64), quantize="nf4")


@pytest.mark.long
@pytest.mark.parametrize("is_eager", [False, True])
def test_a_model_may_ask_for_a_packed_weights_device_and_dtype(is_eager):
    def read(x, layer):
        return x if layer.weight.is_cuda or layer.weight.dtype == torch.int8 else x.to(layer.weight.device)

    planner = sp.Planner(reading(read, is_eager), randn(4, 64), quantize="nf4")
    assert len(planner.search(sp.Cluster.preset("cpu", 1, 1)).subject.quantised) == 2


@pytest.mark.long
@pytest.mark.skipif(not FSDP_TAKES_INTEGERS, reason="this release's FSDP cannot hold packed weights")
def test_a_mamba_is_quantised_as_it_loads_but_for_the_weights_that_it_reads(ranks, tmp_path):
    config = transformers.MambaConfig(vocab_size=128, hidden_size=64, num_hidden_layers=2, state_size=4)

    def build():
        model = transformers.MambaForCausalLM(config).requires_grad_(False)
        model.backbone.embeddings.requires_grad_(True)
        return model

    (reference := build()).save_pretrained(tmp_path)

    def case():
        with torch.device("meta"):
            model = build()
        parallel = sp.parallelize(model, tokens(), layout=LAYOUTS["ZeRO-3"], weights=tmp_path, quantize="nf4")
        quantised = parallel.plan.subject.quantised
        assert len(quantised) == 6 and not any("dt_proj" in name for name in quantised)
        (expected := rounded_to_nf4(reference, quantised)(**tokens()).loss).backward()
        assert_near(parallel.step(tokens()), expected.detach(), "the loss")
        assert_same_gradients(parallel, reference)

    ranks(2).run(case)


@pytest.mark.long
def test_a_checkpoint_in_another_code_is_refused(ranks, folder, tmp_path):
    def case():
        saving, loading = (sp.parallelize(in_4_bits(folder, code), tokens()) for code in ("fp4", "nf4"))
        saving.save_checkpoint(tmp_path)
        with pytest.raises(sp.InputError, match="in fp4, and this model in nf4"):
            loading.load_checkpoint(tmp_path)

    ranks(1).run(case)


@pytest.mark.long
@pytest.mark.skipif(not FSDP_TAKES_INTEGERS, reason="this release's FSDP cannot hold packed weights")
def test_a_rank_may_have_no_row_of_a_weight_to_quantise(ranks, tmp_path):
    def build():
        return nn.Sequential(nn.Linear(4, 64), nn.Linear(64, 1).requires_grad_(False))

    safetensors.torch.save_model(reference := build(), file := tmp_path / "model.safetensors")
    rounded_to_nf4(reference, ["1.weight"])

    def case():
        with torch.device("meta"):
            model = build()
        options = {"layout": LAYOUTS["ZeRO-3"], "weights": file, "quantize": "nf4"}
        parallel = sp.parallelize(model, x := randn(4, 4), loss_fn=lambda y, _: y.square().mean(), **options)
        parallel.step(x), reference(x).square().mean().backward()
        assert_same_gradients(parallel, reference)

    ranks(2).run(case)


def test_planning_leaves_the_model_as_it_is_and_names_what_it_cannot_quantise(folder):
    model = in_4_bits(folder)
    before, loss = dict(model.named_parameters()), model(**tokens()).loss
    plan = sp.Planner(model, tokens()).search(sp.Cluster.preset("rtx-4090", 1, 1))
    assert "a base of 4 bits" in str(plan) and len(plan.subject.quantised) == 14
    assert all(each is before[name] for name, each in model.named_parameters()) and model(**tokens()).loss == loss
    with pytest.raises(sp.InputError, match="Add LoRA"):
        sp.Planner(llama(1), tokens(), quantize="nf4")
    with pytest.raises(sp.InputError, match="quantize must be 'nf4'"):
        sp.Planner(llama(1), tokens(), quantize="int8")
    with_dora = peft.get_peft_model(llama(1), peft.LoraConfig(r=2, target_modules="all-linear", use_dora=True))
    with pytest.raises(sp.CaptureError, match=r"base_layer.weight is packed .* if this is DoRA"):
        sp.Planner(with_dora, tokens(), quantize="nf4")


@pytest.mark.long
def test_quantising_is_a_remedy_only_for_a_base_that_is_not_quantised(folder):
    def remedies(model):
        with pytest.raises(sp.NoPlanFits) as raised:
            sp.Planner(model, tokens()).search(sp.Cluster.preset("cpu", 1, 1, memory_gib=1e-5), time_limit=60)
        return str(raised.value)

    assert "quantize='nf4'" in remedies(with_lora(transformers.AutoModelForCausalLM.from_pretrained(folder)))
    assert "quantize" not in remedies(in_4_bits(folder))


@pytest.mark.long
def test_the_search_keeps_from_an_fsdp_that_cannot_hold_4_bits(ranks, folder):
    def case():
        with mock.patch("stageplan.api.parallelize.FSDP_TAKES_INTEGERS", False):
            with pytest.raises(sp.LayoutError, match=r"only from torch 2\.13"):
                Pair(lambda: in_4_bits(folder), tokens(), LAYOUTS["ZeRO-3"])
            pair = Pair(lambda: in_4_bits(folder), tokens(), Layout(pp=1, dp=2))
        pair.step(tokens())
        return pair.parallel.plan.layout.zero, pair.parallel.plan.layout.offload

    assert ranks(2).run(case) == [(0, "none")] * 2


@pytest.mark.long
def test_stageplan_check_takes_a_model_in_4_bits(ranks, folder):
    def case():
        source = LoadedModel(in_4_bits(folder), tokens(), None, None)
        cases = check.own_cases(source, 2)
        return check.check(
            Job(60), [cases[0], cases[3], cases[7]], may_skip=not FSDP_TAKES_INTEGERS, timeout_seconds=60
        )

    assert ranks(2).run(case) == [True, True]
