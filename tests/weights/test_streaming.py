"""Weights one at a time on every rank, and exports in another dtype."""

import copy
import json

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file
from torch import nn

import stageplan as sp
from stageplan import Layout
from stageplan.integrations.conversions import as_published
from stageplan.weights.export.stream import of_model, one_by_one
from tests.support.compare import Pair, assert_near
from tests.support.families import FAMILIES
from tests.support.marks import long
from tests.support.models import Calling, fast_links, gpt2, llama, mlp, randn, roughened, tokens
from tests.support.sparse import SPARSE_FAMILIES, lora_on_experts, sparse

DATA = {"dp": 2, "zero": 3, "microbatches": 1}
SPLIT = {"tp": 2, "microbatches": 1, "split_weights": True}
STAGES = {"pp": 2, "microbatches": 2}
EXPERTS = {"dp": 2, "ep": 2, "microbatches": 1}


def files_in(folder):
    return {key: tensor for path in folder.glob("*.safetensors") for key, tensor in load_file(path).items()}


def streamed(parallel, **options):
    pairs = list(parallel.stream_weights(**options))
    assert len(pairs) == len(dict(pairs))
    assert all(each.is_contiguous() and each.untyped_storage().nbytes() == each.nbytes for _, each in pairs)
    assert not any(each.requires_grad for _, each in pairs)
    return {key: tensor.cpu() for key, tensor in pairs}


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def paired(build, pins):
    return Pair(build, tokens(), Layout(**pins), cluster=fast_links(dist.get_world_size()))


def adapted(base=lambda: llama(2), **settings):
    return lambda: roughened(peft.get_peft_model(base(), peft.LoraConfig(r=2, task_type="CAUSAL_LM", **settings)))


def injected():
    model = llama(2)
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["q_proj"]))
    return roughened(model)


def prompted():
    config = peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=2, encoder_hidden_size=8)
    return peft.get_peft_model(llama(2), config)


def tied():
    return llama(2, tie_word_embeddings=True)


MODELS = {
    "tied and fused, split": (lambda: gpt2(1), 2, SPLIT),
    "tied, in stages": (lambda: gpt2(2), 2, STAGES),
    "tied and fused, on two axes": (lambda: gpt2(1, vocab_size=97), 4, SPLIT | DATA),
    "replicas of shards": (lambda: llama(1), 4, DATA | {"dp": 4, "shard_group": 2}),
    "Mixtral": (lambda: sparse("mixtral"), 2, EXPERTS),
    "Qwen3-MoE": (lambda: sparse("qwen3_moe", num_experts=6, num_local_experts=6), 4, EXPERTS | {"dp": 4, "zero": 3}),
    "gpt-oss": (lambda: sparse("gpt_oss"), 2, EXPERTS),
    "renamed": (FAMILIES["GPT-NeoX"][0], 2, DATA),
    "an adapter": (adapted(target_modules=["q_proj"], modules_to_save=["lm_head"]), 2, STAGES),
    "an adapter on experts": (lora_on_experts, 2, EXPERTS),
    "an adapter that transformers added": (injected, 2, DATA),
    "a prompt encoder": (prompted, 2, DATA),
}


@pytest.mark.parametrize("name", [name if name == "tied and fused, split" else long(name) for name in MODELS])
def test_the_stream_and_the_files_are_what_one_process_saves(ranks, tmp_path, name):
    build, count, pins = MODELS[name]

    def case():
        pair, own = paired(build, pins), tmp_path / str(dist.get_rank())
        with pytest.MonkeyPatch.context() as patch:  # or transformers would write on rank 0 alone
            patch.setattr(dist, "is_initialized", lambda: False)
            pair.reference.save_pretrained(own)
        expected = files_in(own)
        for _, tensor in pair.parallel.stream_weights():
            tensor.zero_()  # it is a copy
        assert_equal(streamed(pair.parallel), expected)
        expected = {key: each.bfloat16() if each.is_floating_point() else each for key, each in expected.items()}
        assert_equal(streamed(pair.parallel, dtype=torch.bfloat16), expected)
        pair.parallel.save_pretrained(tmp_path / "ours", shard_bytes=20_000, dtype=torch.bfloat16)
        assert_equal(files_in(tmp_path / "ours"), expected)

    ranks(count).run(case)
    if (tmp_path / "ours" / "config.json").exists():
        assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "ours").dtype == torch.bfloat16


@pytest.mark.long
@pytest.mark.parametrize("family", [*FAMILIES, *(name for name in SPARSE_FAMILIES if name != "qwen4_exp_text")])
def test_converting_a_few_tensors_at_a_time_equals_converting_all(family):
    padded = {"unpadded_vocab_size": 90} if family.startswith("inkling2") else {}
    model = FAMILIES[family][0]() if family in FAMILIES else sparse(family, **SPARSE_FAMILIES[family] | padded)
    tensors = dict(model.state_dict())
    empty = {key: tensor.to("meta") for key, tensor in tensors.items()}
    bundles = of_model(model, empty, lambda key, rows: tensors[key][rows] if tensors[key].ndim else tensors[key])
    assert_equal(dict(one_by_one(make() for _, make in bundles)), as_published(model, tensors))


@pytest.mark.long
@pytest.mark.parametrize(
    ("build", "dtype"),
    [(lambda: sparse("deepseek_v3"), torch.bfloat16), long(lambda: sparse("gpt_oss"), torch.float16)],
    ids=["a router's bias", "norms in float16"],
)
def test_what_transformers_keeps_in_float32_stays_so(ranks, tmp_path, build, dtype):
    torch.manual_seed(0)
    model = build()
    for name, buffer in model.named_buffers():
        if name.endswith("bias"):
            buffer.normal_()
    model.save_pretrained(tmp_path / "wide")
    transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "wide", dtype=dtype).save_pretrained(tmp_path / "cast")

    def case():
        parallel = sp.parallelize(model, tokens(), layout=Layout(**DATA))
        parallel.save_pretrained(tmp_path / "ours", dtype=dtype)
        return streamed(parallel, dtype=dtype)

    expected = files_in(tmp_path / "cast")
    assert {tensor.dtype for tensor in expected.values()} == {dtype, torch.float32}
    assert_equal(ranks(2).run(case)[0], expected)
    assert_equal(files_in(tmp_path / "ours"), expected)


@pytest.mark.long
def test_an_adapter_is_streamed_with_its_resized_embeddings(ranks, tmp_path):
    def resized():
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
        model.resize_token_embeddings(100, mean_resizing=False)
        return model

    def case():
        pair = paired(adapted(resized, target_modules=["q_proj"]), DATA)
        if dist.get_rank() == 0:
            pair.reference.save_pretrained(tmp_path / "theirs")
        return streamed(pair.parallel)

    llama(2).save_pretrained(tmp_path / "base")
    found = ranks(2).run(case)[0]
    assert found["base_model.model.lm_head.weight"].shape == (100, 32)
    assert_equal(found, files_in(tmp_path / "theirs"))


ADAPTERS = {
    "linear": (adapted(target_modules="all-linear", use_rslora=True, modules_to_save=["lm_head", "norm"]), SPLIT),
    "transposed and fused": (adapted(lambda: gpt2(2), target_modules=["c_attn"], fan_in_fan_out=True), STAGES),
    "an embedding": (adapted(target_modules=["embed_tokens"]), DATA),
    "experts": (lora_on_experts, EXPERTS),
    "experts that are published whole": (
        adapted(lambda: sparse("gpt_oss"), target_modules=[], target_parameters=["experts.gate_up_proj"]),
        EXPERTS,
    ),
    "a head that is tied no more": (adapted(tied, target_modules=["q_proj"], modules_to_save=["lm_head"]), DATA),
    "DoRA": (adapted(target_modules=["q_proj"], use_dora=True), DATA),
    "biases": (adapted(lambda: llama(2, attention_bias=True), target_modules=["q_proj"], lora_bias=True), DATA),
    "tokens": (adapted(target_modules=["q_proj"], trainable_token_indices=[1, 5]), DATA),
}


@pytest.mark.long
@pytest.mark.parametrize("name", ADAPTERS)
def test_merged_weights_are_those_of_pefts_merge(ranks, tmp_path, name):
    def case():
        pair = paired(*ADAPTERS[name])
        pair.step(tokens())
        for model in (pair.parallel, pair.reference):
            torch.optim.SGD(model.parameters(), 0.1).step()
            model.zero_grad()
        found = streamed(pair.parallel, merged=True)
        kept = pair.reference._keep_in_fp32_modules
        halved = {key: each if any(name in key for name in kept) else each.half() for key, each in found.items()}
        assert_equal(streamed(pair.parallel, dtype=torch.float16, merged=True), halved)
        pair.step(tokens())  # nothing has changed
        if dist.get_rank() == 0:
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(dist, "is_initialized", lambda: False)
                copy.deepcopy(pair.reference).merge_and_unload().save_pretrained(tmp_path)
        return found

    first, second = ranks(2).run(case)
    assert_equal(first, second)
    expected = files_in(tmp_path)
    assert first.keys() == expected.keys()
    for key, tensor in expected.items():
        assert_near(first[key], tensor, key)


@pytest.mark.long
def test_an_adapter_on_one_of_two_tied_weights_changes_only_that_one(ranks):
    def case():
        pair = paired(adapted(tied, target_modules=["lm_head"]), DATA)
        (plain := llama(2)).load_state_dict(streamed(pair.parallel, merged=True))
        assert_near(plain(**tokens()).loss.detach(), pair.evaluate(tokens()), "the loss")

    ranks(2).run(case)


def test_a_consumer_may_stop_or_raise_and_bad_arguments_are_refused(ranks, tmp_path):
    def case():
        x, is_second = randn(4, 8), dist.get_rank() == 1
        pair = Pair(lambda: mlp(2), x, Layout(**DATA), loss_fn=lambda output, _: output.mean())
        parallel = pair.parallel
        next(unfinished := parallel.stream_weights())
        pair.step(x)
        with pytest.raises(ZeroDivisionError):
            [1 / 0 for _ in parallel.stream_weights()]
        faults = {
            "rank 1 called stream_weights": lambda: next(unfinished) if is_second else parallel.step(x),
            "dtype must be .*'bfloat16'": lambda: parallel.stream_weights("bfloat16"),
            "dtype must be .*int8": lambda: parallel.save_pretrained(tmp_path, dtype=torch.int8),
            "merged must be bool": lambda: parallel.stream_weights(merged="yes"),
            "rank 1 called .*float16": lambda: parallel.stream_weights(torch.float16 if is_second else None),
        }
        for message, call in faults.items():
            with pytest.raises(sp.InputError, match=message):
                call()
        pair.step(x)
        assert_equal(streamed(parallel, merged=True), dict(pair.reference.state_dict()))

    ranks(2).run(case)


@pytest.mark.long
def test_only_lora_is_merged(ranks):
    def case():
        with pytest.raises(sp.InputError, match="is for LoRA, and the adapter 'default' is P_TUNING"):
            paired(prompted, DATA).parallel.stream_weights(merged=True)

    ranks(2).run(case)


@pytest.mark.long
def test_scalars_odd_sizes_and_buffers_that_are_no_floats(ranks, tmp_path):
    def build():
        members = {"layer": nn.Linear(8, 1), "gain": nn.Parameter(torch.tensor(2.0)), "empty": torch.zeros(0, 2)}
        members |= {"count": torch.tensor(2**40 + 1), "mask": torch.tensor([True, False, True])}
        return Calling(lambda m, x: (m.gain * m.layer(x)).mean(), **members)

    def case():
        pair = Pair(build, randn(4, 8), Layout(**DATA))
        expected = dict(pair.reference.half().state_dict())
        assert_equal(streamed(pair.parallel, dtype=torch.float16), expected)
        pair.parallel.save_pretrained(tmp_path, dtype=torch.float16)
        assert_equal(files_in(tmp_path), expected)

    ranks(2).run(case)


@pytest.mark.long
def test_the_configs_of_a_models_parts_say_the_dtype_too(ranks, tmp_path):
    def case():
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        vision = transformers.CLIPVisionConfig(image_size=8, patch_size=4, dtype="float32", **sizes)
        text = transformers.LlamaConfig(vocab_size=96, dtype="float32", **sizes)
        config = transformers.LlavaConfig(vision_config=vision, text_config=text, image_token_index=95)
        model = transformers.LlavaForConditionalGeneration(config)
        parallel = sp.parallelize(model, tokens(vocabulary=16), layout=Layout(dp=1, microbatches=1))
        parallel.save_pretrained(tmp_path, dtype=torch.bfloat16)
        assert_equal(streamed(parallel, dtype=torch.bfloat16), files_in(tmp_path))
        assert model.config.text_config.dtype == torch.float32

    ranks(1).run(case)
    config = json.loads((tmp_path / "config.json").read_text())
    assert {each["dtype"] for each in (config, config["text_config"], config["vision_config"])} == {"bfloat16"}
