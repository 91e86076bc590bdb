"""The command line. Most cases call it in a running process, which has done the imports."""

import contextlib
import io
import json
import math
import os
import re
import sys

import pytest
import torch
import torch.distributed as dist
import transformers
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import Whitespace

import stageplan as sp
from stageplan.cli.configs import read_config
from tests.support import pictures
from tests.support.command import stageplan
from tests.support.families import FAMILIES
from tests.support.marks import long
from tests.support.models import gpt2, llama, roughened
from tests.support.processes import TORCHRUN, numbers, run, script_in
from tests.support.sparse import sparse

SIZE = ["--batch", "8", "--seq-len", "16"]
SMALL = ["--cluster", "CPU", "--devices-per-node", "4", *SIZE]
OWN_MODEL = """
import torch
from tests.support.models import Tagger, token_loss

def build():
    ids = torch.ones(8, 6, dtype=torch.long)
    return Tagger(), ids, {"target": ids, "loss_fn": token_loss}

def with_pictures():
    from tests.support import pictures

    return pictures.build("qwen2.5-vl"), pictures.batch("qwen2.5-vl", (2, 0, 1, 1) * 2)

def broken():
    return 1 / 0

def alone():
    return Tagger()
"""


def train(folder, script):
    """The losses that a script prints."""
    os.chdir(folder)
    sys.path.append(str(folder))
    with contextlib.redirect_stdout(io.StringIO()) as output:
        exec(script, {})
    return numbers("loss", output.getvalue())


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "config.json").write_text(llama(2).config.to_json_string(), "utf-8-sig", newline="\r\n")
    (tmp_path / "own_model.py").write_text(OWN_MODEL)
    return tmp_path


def test_help_and_show_do_not_import_torch(folder):
    assert stageplan("plan", "config.json", *SMALL, "--pp", 1, "--tp", 1, "-o", "plan.json")[0] == 0
    code = "import atexit, sys; atexit.register(lambda: print('torch' in sys.modules)); import stageplan.__main__"
    assert re.search(r"plan .*show .*dry-run .*calibrate .*False\n$", run("-c", code, "--help"), re.DOTALL)
    assert run("-c", code, "show", "plan.json") == f"{sp.Plan.load('plan.json')}\nFalse\n"


@pytest.mark.long
def test_each_layout_field_is_a_flag_and_the_printed_script_trains(folder, ranks):
    flags = "--pp 2 --dp 1,2 --tp 2,1 --microbatches 2 --schedule GPipe --chunks 1 --zero 0 --shard-group 1"
    flags += " --recompute full --cuts model.layers.1 --shard *.q_proj.weight=0 --shard lm_head.*=none --split-weights"
    name = "it's a $plan.json"
    status, text = stageplan("plan", folder, *SMALL, *flags.split(), "-o", name, "--html", "plan.html")
    plan = sp.Plan.load(name)
    assert status == 0 and text.startswith(str(plan)) and (folder / "plan.html").read_text("utf-8") == plan.to_html()
    assert plan.layout.pins().keys() == vars(plan.layout).keys()
    assert (plan.layout.tp, plan.layout.shard) == ([2, 1], {"*.q_proj.weight": 0, "lm_head.*": None})
    assert text.endswith("torchrun --standalone --nproc-per-node 4 train.py\n")
    unsaved = stageplan("plan", "own_model:build", *SMALL[:4], "--pp", 2, "--tp", 1, "--dtype", "bfloat16")[1]
    assert "MixedPrecisionPolicy(param_dtype=torch.bfloat16" in unsaved

    for script in map(script_in, (text, unsaved)):
        first, *_, last = ranks(4).run(train, folder, script)[0]
        assert last < first


@pytest.mark.long
def test_the_printed_script_takes_weights_a_tokenizer_and_text_and_saves(folder, ranks):
    (folder / "it's mine.txt").write_text("to be or not " * 4, "utf-8-sig")  # one row
    words = Tokenizer(WordLevel({word: at for at, word in enumerate(["to", "be", "or", "not"], 3)}))
    words.pre_tokenizer = Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained("base")
    (original := llama(2)).save_pretrained("base")
    script = script_in(stageplan("plan", "base", *SMALL, "--devices-per-node", 2, "--dp", 2, "-o", "plan.json")[1])
    losses = ranks(2).run(train, folder, script.replace("TEXT = None", 'TEXT = "it\'s mine.txt"'))[0]

    ids = transformers.AutoTokenizer.from_pretrained("trained")("to be or not " * 4, return_tensors="pt").input_ids
    assert losses[0] == pytest.approx(original(ids, labels=ids).loss.item(), abs=1e-3)
    assert transformers.AutoModelForCausalLM.from_pretrained("trained")(ids, labels=ids).loss < losses[-1] < losses[0]


SIZES = {"vocab_size": 96, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "dropout": 0.0}
DECODER = SIZES | {"decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 16}


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        ("bart", DECODER),
        long("trocr", DECODER),
        long("llama", SIZES),
        long("bloom", SIZES),
        long("mamba", SIZES),
        long("mixtral", SIZES | {"num_key_value_heads": 2, "intermediate_size": 16}),
    ],
)
def test_the_printed_script_learns_the_next_token_whoever_shifts_the_labels(folder, ranks, kind, sizes):
    model = roughened(transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **sizes)))
    model.save_pretrained("base")
    (folder / "row.txt").write_text(text := "0123456789ABCDEF")
    script = script_in(stageplan("plan", "base", "--cluster", "cpu", "--devices-per-node", 1, *SIZE, "-o", "p.json")[1])
    losses = ranks(1).run(train, folder, script.replace("TEXT = None", "TEXT = 'row.txt'"))[0]
    ids = torch.tensor(list(text.encode()))
    expected = torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:])
    assert losses[0] == pytest.approx(expected.item(), abs=1e-3)


@pytest.mark.long
@pytest.mark.parametrize("family", ["qwen2.5-vl", "llava", "gemma3"])
def test_a_vision_language_config_is_planned_for_text_and_its_script_runs(folder, ranks, capsys, family):
    pictures.build(family).save_pretrained("base")
    status, text = stageplan("plan", "base", "--cluster", "cpu", "--devices-per-node", 1, *SIZE, "-o", "p.json")
    assert status == 0 and "planned for text alone" in capsys.readouterr().err, status
    (folder / "row.txt").write_text("0123456789ABCDEF")
    losses = ranks(1).run(train, folder, script_in(text).replace("TEXT = None", "TEXT = 'row.txt'"))[0]
    assert losses[-1] < losses[0]


@pytest.mark.parametrize("kind", ["llama", long("gemma2")])
def test_a_config_that_names_flash_attention_is_planned_and_its_script_runs(folder, ranks, kind):
    sizes = SIZES | {"num_key_value_heads": 2, "intermediate_size": 16, "head_dim": 8}
    sizes |= {"attn_logit_softcapping": 0.01} if kind == "gemma2" else {}
    config = transformers.AutoConfig.for_model(kind, **sizes)
    model = roughened(transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager"))
    model.save_pretrained("base")
    stored = folder / "base" / "config.json"
    stored.write_text(json.dumps(json.loads(stored.read_text()) | {"attn_implementation": "flash_attention_2"}))
    (folder / "row.txt").write_text(text := "0123456789ABCDEF")
    script = script_in(stageplan("plan", "base", "--cluster", "cpu", "--devices-per-node", 1, *SIZE, "-o", "p.json")[1])
    losses = ranks(1).run(train, folder, script.replace("TEXT = None", "TEXT = 'row.txt'"))[0]
    ids = torch.tensor([list(text.encode())])
    assert losses[0] == pytest.approx(model(ids, labels=ids).loss.item(), abs=1e-3)


@pytest.mark.parametrize(
    "family", ["ViT", *(pytest.param(f, marks=pytest.mark.long) for f in ("RoBERTa", "T5", "BERT"))]
)
def test_the_printed_script_runs_for_other_kinds_of_model(folder, ranks, family):
    (original := FAMILIES[family][0]()).save_pretrained("base")
    flags = ["--cluster", "cpu", "--devices-per-node", 1, *(SIZE[:2] if family == "ViT" else SIZE)]
    script = script_in(stageplan("plan", "base", *flags, "-o", "plan.json")[1])
    losses = ranks(1).run(train, folder, script)[0]
    assert len(losses) == 10 and all(0 < loss < 10 for loss in losses)
    trained = type(original).from_pretrained("trained")
    changes = [(after - before).abs().max() for before, after in zip(original.parameters(), trained.parameters())]
    assert 1e-4 < max(changes) < 2e-3  # Adam moves a weight by about its learning rate in each step


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        long("config.json", [*SIZE, "--tp", 2, "--zero", 3, "--schedule", "zbv", "--microbatches", 2]),
        ("own_model:build", ["--schedule", "1f1b", "--tp", 1]),
        long("own_model:with_pictures", ["--schedule", "1f1b", "--tp", 1]),
        pytest.param("sparse", [*SIZE, "--ep", 4, "--schedule", "1f1b", "--microbatches", 2], marks=pytest.mark.long),
    ],
)
def test_dry_run_runs_any_rank(folder, ranks, model, flags):
    if model == "sparse":
        sparse("mixtral").config.save_pretrained(folder / model)
    assert stageplan("plan", model, "--cluster", "cpu", "--pp", 2, *flags, "-o", "plan.json")[0] == 0

    def alone():
        os.chdir(folder)
        dist.destroy_process_group()
        results = [stageplan("dry-run", model, "--plan", "plan.json", "--rank", rank) for rank in (0, 3, 7)]
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        return results

    for (status, text), stage in zip(ranks(1).run(alone)[0], (0, 0, 1)):
        assert status == 0, status
        assert re.search(rf"ran stages? {stage}\b.*measured on this CPU: .* a step, peak memory", text, re.DOTALL)
    assert "ranks 0 to 7" in stageplan("dry-run", model, "--plan", "plan.json", "--rank", 8)[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.json", *SMALL], "Cannot read the config of missing.json"),
        (["./models/absent", *SMALL], "there is no file or folder models/absent"),
        (["own_model.py", *SMALL], "as in own_model:build"),
        (["config.json", "--cluster", "cpu"], "--batch 512 --seq-len 8192"),
        (["config.json", "--cluster", "h1000", *SIZE], "one of: .*h100-sxm"),
        (["config.json", "--cluster", "lost.toml", *SIZE], "Cannot read the cluster file lost.toml"),
        (["config.json", *SMALL, "--nodes", 0], "nodes"),
        (["config.json", *SMALL, "--tp", "two"], "--tp takes a number"),
        (["config.json", *SMALL, "--shard", "q_proj"], "--shard takes a pattern"),
        (["config.json", *SMALL, "--pp", 3], "cannot be met"),
        (["config.json", *SMALL, "--pp", 1, "--tp", 1, "--memory-gib", 1e-6], "The least that would do"),
        (["config.json", *SMALL, "-o", "nowhere/plan.json"], "Cannot write nowhere/plan.json"),
        (["config.json", *SMALL, "-o", "./config.json"], "would be written over"),
        (["own_model:absent", "--cluster", "cpu"], "Cannot find own_model:absent"),
        (["own_model:alone", "--cluster", "cpu"], r"must return \(model, inputs\)"),
        (["own_model:broken", "--cluster", "cpu"], r"ZeroDivisionError.*own_model.py:\d+"),
        (["own_model:build", *SMALL], "leave out --batch"),
    ],
)
def test_an_error_is_a_few_lines(folder, arguments, message):
    error, text = stageplan("plan", *arguments)
    assert re.match(f"error: .*{message}", error) and len(error.splitlines()) <= 3 and not text


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"hidden_act": "swiglu"}, "transformers knows no hidden_act 'swiglu'"),
        ({"attn_implementation": "flex_attention"}, "asks for flex_attention.*Remove attn_implementation"),
        ({"num_layers": 2}, "has the key num_layers.*Did you mean num_hidden_layers"),
    ],
)
def test_a_mistake_in_a_config_is_named_in_one_line(folder, fields, message):
    config = llama(2).config.to_dict()
    del config["num_hidden_layers"]
    (folder / "config.json").write_text(json.dumps(config | fields))
    assert re.fullmatch(f"error: .*{message}.*", stageplan("plan", ".", *SMALL)[0])


def test_code_that_comes_with_a_model_is_never_run(folder):
    (folder / "remote.py").write_text("open('ran', 'w')")
    own_code = {"auto_map": {"AutoConfig": "remote.Config", "AutoModelForCausalLM": "remote.Model"}}
    (folder / "config.json").write_text(json.dumps({"model_type": "novel", **own_code}))
    assert "is never run" in stageplan("plan", ".", *SMALL)[0]
    (folder / "config.json").write_text(json.dumps(llama(1).config.to_dict() | own_code))
    assert stageplan("plan", ".", *SMALL, "--pp", 1, "--tp", 1)[0] == 0
    assert not (folder / "ran").exists()


def test_a_length_past_the_models_positions_is_refused(folder):
    gpt2(1).config.save_pretrained(folder)
    assert "index 32 to `embedding` in transformer.wpe" in stageplan("plan", ".", *SMALL, "--seq-len", 33)[0]


def test_an_unforeseen_error_is_no_traceback(folder, monkeypatch):
    monkeypatch.setattr(sp.Plan, "load", lambda path: 1 / 0)
    assert stageplan("show", "plan.json")[0].startswith("error: ZeroDivisionError: division by zero\nSet STAGEPLAN")


@pytest.mark.parametrize(
    ("fields", "key"),
    [
        ({"model_type": "llama", "num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"model_type": "qwen3", "num_hidden_layers": 10**9}, "num_hidden_layers"),  # which lists each layer's type
        ({"model_type": "gpt2", "n_layer": 10**9}, "n_layer"),
        ({"model_type": "t5", "num_decoder_layers": 10**9}, "num_decoder_layers"),
        ({"model_type": "gemma3", "text_config": {"num_hidden_layers": 10**9}}, "text_config.num_hidden_layers"),
        ({"model_type": "convnext", "depths": [3, 10**9, 3, 3]}, "depths"),
        ({"model_type": "switch_transformers", "num_experts": 10**9}, "num_experts"),
        ({"model_type": "bert", "num_labels": 10**9}, "num_labels"),
    ],
)
def test_a_huge_config_is_refused_before_it_is_read(folder, fields, key):
    (folder / "config.json").write_text(json.dumps(fields))
    assert f"has {key} = 1,000,000,000, over the limit of" in stageplan("plan", ".", *SMALL)[0]


def test_a_model_with_too_many_modules_is_not_built_to_its_end(folder, monkeypatch):
    monkeypatch.setattr("stageplan.cli.configs.MOST_MODULES", 20)
    assert "Cannot build LlamaForCausalLM from .: it has over 20 modules" in stageplan("plan", ".", *SMALL)[0]


@pytest.mark.parametrize("flag", ["--batch", "--seq-len"])
@pytest.mark.parametrize("command", [["plan", ".", *SMALL], ["tune", "."], ["check", "."]], ids=lambda words: words[0])
def test_a_huge_batch_is_refused_as_its_flag_is_read(folder, capsys, command, flag):
    assert stageplan(*command, flag, 10**12)[0] == 2
    assert re.search(f"Invalid value for '{flag}'.*(16777216|1048576)", capsys.readouterr().err)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_command_and_its_script_read_a_config_as_transformers_does(folder, encoding):
    transformers.NemotronHConfig(time_step_limit=(0.0, math.inf)).save_pretrained(folder)
    expected, text = transformers.AutoConfig.from_pretrained(folder), (folder / "config.json").read_text()
    assert "__float__" in text
    (folder / "config.json").write_text(text, encoding)
    config, code = read_config(".")
    exec("\n".join([*code.imports, code.body]), script := {"transformers": transformers})
    assert config.time_step_limit[1] == math.inf
    assert config.to_diff_dict() == script["config"].to_diff_dict() == expected.to_diff_dict()


@pytest.mark.long
def test_calibrate_under_torchrun(folder):
    text = run(*TORCHRUN, "--standalone", "--nproc-per-node", 2, "-m", "stageplan", "calibrate", "-o", "cluster.toml")
    assert text == "Measured 1 × 2 devices, into cluster.toml.\n"
    assert "on 2 × cpu, calibrated" in stageplan("plan", "config.json", "--cluster", "cluster.toml", *SIZE)[1]
