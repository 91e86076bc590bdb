"""Loading safetensors into a meta model, and exporting what `from_pretrained` reads."""

import re

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import conversion_mapping
from transformers import core_model_loading as loading

import stageplan as sp
from stageplan import Layout
from stageplan.weights.files import WeightFiles
from tests.support.compare import Pair, assert_near, no_warnings
from tests.support.families import FAMILIES
from tests.support.marks import long
from tests.support.models import gpt2, llama, mlp, randn, roughened, tokens


def one_update(parallel):
    parallel.step(tokens())
    torch.optim.SGD(parallel.parameters(), 0.5).step()


@pytest.mark.long
@pytest.mark.parametrize(("build", "pins"), [long(llama, {"pp": 2}), (gpt2, {"tp": 2, "split_weights": True})])
def test_sharded_files_in_and_out(ranks, tmp_path, build, pins):
    original = build(2)
    original.save_pretrained(tmp_path / "in", max_shard_size="20KB")
    original.save_pretrained(tmp_path / "out")  # an earlier export, in a single file

    def case():
        with torch.device("meta"):
            model = build(2)
        parallel = sp.parallelize(
            model, tokens(), weights=tmp_path / "in", layout=Layout(dp=2, zero=3, microbatches=2, **pins)
        )
        loaded = parallel.full_state_dict()
        one_update(parallel)
        parallel.save_pretrained(tmp_path / "out", shard_bytes=20_000)
        return loaded, parallel.evaluate(tokens())

    loaded, loss = ranks(4).run(case)[0]
    torch.testing.assert_close(loaded, dict(original.state_dict()), rtol=0, atol=0)
    assert len(list((tmp_path / "out").glob("model-*.safetensors"))) > 2
    exported, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values())
    assert_near(loss, exported(**tokens()).loss.detach(), "the loss")
    assert loss < original(**tokens()).loss


@pytest.mark.long
def test_a_peft_model_loads_its_base_and_exports_its_adapter(ranks, tmp_path):
    base = llama(2)
    base.save_pretrained(tmp_path / "base")

    def build():
        with torch.device("meta"):
            return peft.get_peft_model(llama(2), peft.LoraConfig(r=4, target_modules=["q_proj"], task_type="CAUSAL_LM"))

    def init_adapter(module):
        if isinstance(module, peft.tuners.lora.LoraLayer):
            module.reset_lora_parameters("default", True)

    def case():
        with pytest.raises(sp.InputError, match=r"lack .*lora_A.*init_fn"):
            sp.parallelize(build(), tokens(), weights=tmp_path / "base")
        parallel = sp.parallelize(
            build(), tokens(), weights=tmp_path / "base", init_fn=init_adapter, layout=Layout(pp=2, microbatches=2)
        )
        before = parallel.step(tokens())
        one_update(parallel)
        parallel.save_pretrained(tmp_path / "adapter")
        return before, parallel.evaluate(tokens())

    before, after = ranks(2).run(case)[0]
    assert_near(before, base(**tokens()).loss.detach(), "the loss")  # LoRA starts at zero
    assert after < before
    assert all("lora" in key for key in load_file(tmp_path / "adapter" / "adapter_model.safetensors"))
    assert_near(after, peft.PeftModel.from_pretrained(base, tmp_path / "adapter")(**tokens()).loss.detach(), "the loss")


@pytest.mark.parametrize("family", ["Mixtral", "ViT", "GPT-NeoX", "T5", "DINOv2"])
def test_published_names_that_transformers_converts(tmp_path, family):
    model = FAMILIES[family][0]()
    model.save_pretrained(tmp_path)
    files = WeightFiles(tmp_path, model)
    for name, parameter in model.named_parameters():
        key = files.find([name])
        assert files.shape(key) == parameter.shape
        assert torch.equal(files.read(key), parameter)


@pytest.fixture
def keys_read(monkeypatch):
    keys, original = [], WeightFiles._read_stored
    monkeypatch.setattr(
        WeightFiles,
        "_read_stored",
        lambda files, key, *rows, **dtype: keys.append(key) or original(files, key, *rows, **dtype),
    )
    return keys


@pytest.mark.parametrize(("family", "for_each_expert"), [("Mixtral", 3), ("Qwen3-MoE", 3), ("gpt-oss", 0)])
def test_some_rows_are_read_from_their_own_experts_alone(tmp_path, keys_read, family, for_each_expert):
    model = FAMILIES[family][0]()
    model.save_pretrained(tmp_path)
    files = WeightFiles(tmp_path, model)
    for rows in (slice(0, 1), slice(3, 9), slice(2, 2), slice(None, None, 2), slice(1, 3)):
        keys_read.clear()
        for name, parameter in model.named_parameters():
            assert torch.equal(files.read(files.find([name]), rows), parameter[rows])
    assert len(keys_read) == len(set(keys_read))
    experts = [key.split(".")[5] for key in keys_read if re.search(r"experts\.\d", key)]
    assert sorted(experts) == sorted(["1", "2"] * for_each_expert * model.config.num_hidden_layers)


@pytest.mark.parametrize(
    ("operations", "count"),
    [
        ([loading.MergeModulelist(0), loading.Transpose(1, 2)], 2),
        ([loading.MergeModulelist(0), loading.Transpose(0, 1)], 12),
        ([loading.MergeModulelist(1)], 12),
        ([loading.Concatenate(0)], 12),
    ],
    ids=["transposed within", "transposed with the stack", "stacked along another", "concatenated"],
)
def test_all_keys_are_read_unless_dimension_0_is_their_stack(tmp_path, monkeypatch, keys_read, operations, count):
    save_file({f"parts.{at}.weight": randn(12, 12, seed=at) for at in range(12)}, tmp_path / "model.safetensors")
    converter = loading.WeightConverter("parts.*.weight", "joined", operations)
    monkeypatch.setattr(conversion_mapping, "get_model_conversion_mapping", lambda _: [converter])
    files = WeightFiles(tmp_path, llama(1))
    rows = files.read("joined", slice(9, 11))
    assert len(keys_read) == count
    assert torch.equal(rows, files.read("joined")[9:11])


def test_a_plain_module_from_and_to_one_file_and_files_that_cannot_be_used(ranks, tmp_path):
    state = mlp(2).state_dict()
    save_file(state, tmp_path / "good.safetensors")
    save_file(state | {"1.up.bias": torch.zeros(3)}, tmp_path / "other.safetensors")
    (tmp_path / "torn.safetensors").write_bytes((tmp_path / "good.safetensors").read_bytes()[:-9])

    def load(name, device="meta"):
        with torch.device(device):
            model = mlp(2)
        return sp.parallelize(model, randn(4, 8), target=randn(4, 8), loss_fn=nn.MSELoss(), weights=tmp_path / name)

    def case():
        faults = {
            "other.safetensors": r"1\.up\.bias has the shape \(3,\)",
            "torn.safetensors": "Cannot read",
            "gone": "no such file",
            ".": "neither",
        }
        for name, message in faults.items():
            with pytest.raises(sp.InputError, match=message):
                load(name)
        with pytest.raises(sp.InputError, match="is for a model on the meta device"):
            load("good.safetensors", "cpu")
        parallel = load("good.safetensors")
        with pytest.raises(sp.InputError, match="Cannot write the model"):
            parallel.save_pretrained(tmp_path / "good.safetensors")
        parallel.save_pretrained(tmp_path / "out")

    ranks(2).run(case)
    torch.testing.assert_close(load_file(tmp_path / "out" / "model.safetensors"), dict(state), rtol=0, atol=0)
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["model.safetensors"]


def shared_by_hand():
    model = llama(2)
    model.model.layers[1].mlp = model.model.layers[0].mlp
    return model


def base():
    torch.manual_seed(0)
    return llama(2)


def prompted():
    config = peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=2, encoder_hidden_size=8)
    return peft.get_peft_model(base(), config)


@pytest.mark.parametrize(
    ("build", "load"),
    [
        (shared_by_hand, transformers.AutoModelForCausalLM.from_pretrained),
        long(prompted, lambda folder: peft.PeftModel.from_pretrained(base(), folder)),
    ],
    ids=["layers shared by hand", "a prompt encoder"],
)
@pytest.mark.long
def test_exports_that_need_more_than_the_distinct_tensors(ranks, tmp_path, build, load):
    def case():
        parallel = sp.parallelize(build(), tokens(), layout=Layout(dp=2, microbatches=1))
        one_update(parallel)
        parallel.save_pretrained(tmp_path)
        assert_near(load(tmp_path).eval()(**tokens()).loss.detach(), parallel.evaluate(tokens()), "the loss")

    ranks(2).run(case)


@pytest.mark.parametrize("is_wrapped", [True, long(False)])
def test_an_adapters_export_has_the_base_weights_that_were_trained(ranks, tmp_path, is_wrapped):
    def build():
        model, config = base(), peft.LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM")
        if is_wrapped:
            model = peft.get_peft_model(model, config)
        else:
            model.add_adapter(config)
        for name, parameter in model.named_parameters():
            if any(part in name for part in ("embed_tokens", "model.norm", "0.self_attn.q_proj")):
                parameter.requires_grad_()
        return model

    def case():
        parallel = sp.parallelize(build(), tokens(), layout=Layout(dp=2, microbatches=1))
        one_update(parallel)
        parallel.save_pretrained(tmp_path)
        return parallel.evaluate(tokens()), dict(parallel.stream_weights())

    loss, streamed = ranks(2).run(case)[0]
    torch.testing.assert_close(streamed, load_file(tmp_path / "adapter_model.safetensors"), rtol=0, atol=0)
    (injected := base()).load_adapter(str(tmp_path))
    for loaded in (peft.PeftModel.from_pretrained(base(), tmp_path), injected):
        assert_near(loss, loaded(**tokens()).loss.detach(), "the loss")


@pytest.mark.parametrize(
    ("family", "ending", "packed", "dtype"),
    [
        ("gpt-oss", "gate_up_proj", "gate_up_proj_blocks", torch.uint8),
        long("Mixtral", "w1.weight", "w1.qweight", torch.int32),
        long("Mixtral", "w1.weight", "w1.weight", torch.float8_e4m3fn),
        long("Llama", "q_proj.weight", "q_proj.weight_packed", torch.int32),
        long("Llama", "q_proj.weight", "q_proj.weight", torch.uint8),
    ],
    ids=["MXFP4", "GPTQ", "float8", "compressed-tensors", "bitsandbytes"],
)
def test_quantised_files_are_refused_whatever_their_keys(ranks, tmp_path, family, ending, packed, dtype):
    FAMILIES[family][0]().save_pretrained(tmp_path)
    stored = load_file(tmp_path / "model.safetensors")
    endings = (ending, "w2.weight", "w3.weight") if family == "Mixtral" else (ending,)
    for key in [key for key in stored if key.endswith(endings)]:
        size, stem = stored.pop(key).numel(), key[: -len(ending)]
        name = packed if key.endswith(ending) else key[-len(ending) :][:2] + packed[2:]
        stored[stem + name] = torch.zeros(size // 2, 1).to(dtype)
    save_file(stored, tmp_path / "model.safetensors")

    def case():
        for init_fn in (None, lambda module: [nn.init.normal_(p) for p in module.parameters(recurse=False)]):
            with torch.device("meta"):
                model = FAMILIES[family][0]()
            with pytest.raises(sp.InputError, match="are quantised"):
                sp.parallelize(model, tokens(), weights=tmp_path, init_fn=init_fn)

    ranks(2).run(case)


@pytest.mark.parametrize(("as_published", "tied"), [(True, True), long(False, False), long(True, False)])
def test_a_language_model_loads_from_the_files_of_one_that_also_takes_pictures(ranks, tmp_path, as_published, tied):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = {"vocab_size": 99, "num_key_value_heads": 2, "head_dim": 8, "tie_word_embeddings": tied, **sizes}
    vision = {"image_size": 8, "patch_size": 4, **sizes}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4, tie_word_embeddings=tied
    )
    whole = roughened(transformers.Gemma3ForConditionalGeneration(config))
    whole.save_pretrained(tmp_path, save_original_format=as_published)

    def case():
        with torch.device("meta"):
            model = transformers.Gemma3ForCausalLM(config.text_config)
        return sp.parallelize(model, tokens(), weights=tmp_path, layout=Layout(dp=2, microbatches=1)).step(tokens())

    assert_near(ranks(2).run(case)[0], whole(**tokens()).loss.detach(), "the loss")
    files = WeightFiles(tmp_path, whole)
    assert all(torch.equal(files.read(files.find([name])), each) for name, each in whole.named_parameters())


@pytest.mark.long
def test_a_model_from_from_pretrained_changes_its_mode_after_parallelize(ranks, tmp_path):
    llama(2).save_pretrained(tmp_path)

    def case():
        pair = Pair(lambda: transformers.AutoModelForCausalLM.from_pretrained(tmp_path), tokens(), Layout(pp=2))
        with no_warnings():
            pair.evaluate(tokens())
            pair.change(nn.Module.eval)
            pair.change(lambda model: model.train())
            pair.step(tokens())

    ranks(2).run(case)


@pytest.mark.parametrize(
    ("tied", "words", "pins"),
    [
        long(True, 101, {"tp": 2, "split_weights": True}),
        long(False, 101, {"pp": 2}),
        long(False, 90, {"dp": 2, "zero": 3}),
    ],
)
def test_resized_embeddings_load_the_stored_rows(ranks, tmp_path, tied, words, pins):
    (original := llama(2, tie_word_embeddings=tied)).save_pretrained(tmp_path)

    def from_the_old_rows(module):
        if isinstance(module, nn.Embedding):
            module.weight[96:] = module.weight[:96].mean(0)
        elif isinstance(module, nn.Linear) and not tied:
            module.weight.fill_(3)

    def case():
        with torch.device("meta"):
            model = llama(2, tie_word_embeddings=tied)
        model.resize_token_embeddings(words, mean_resizing=False)
        options = {"weights": tmp_path, "layout": Layout(**pins)}
        with pytest.raises(sp.InputError, match="resized the embeddings, pass an init_fn"):
            sp.parallelize(model, tokens(vocabulary=90), **options)
        return sp.parallelize(model, tokens(vocabulary=90), init_fn=from_the_old_rows, **options).full_state_dict()

    expected = dict(original.state_dict())
    mean = expected["model.embed_tokens.weight"].mean(0)
    for name, new in (("model.embed_tokens.weight", mean), ("lm_head.weight", mean if tied else mean * 0 + 3)):
        expected[name] = torch.cat([expected[name], new.expand(5, -1)])[:words]
    torch.testing.assert_close(ranks(2).run(case)[0], expected, rtol=0, atol=0)
