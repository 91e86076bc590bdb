"""The examples, run as a user runs them. Those that download a model are in `make test-examples`."""

import math
import re
import socket
from pydoc_data.topics import topics

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.models import llama
from tests.support.processes import (
    EXAMPLES,
    TORCHRUN,
    numbers,
    output_of,
    python,
    run,
    run_with_own_hash_seeds,
    script_in,
)
from tests.support.trainers import documents, word_tokenizer
from tests.test_docs import blocks

SCRIPT = """
import torch
import stageplan as sp

torch.manual_seed(0)
model, x = torch.nn.Linear(4, 4), torch.arange(16.0).view(4, 4)
print("expected", model(x).square().mean().item())
parallel = sp.parallelize(model, x, loss_fn=lambda output, _: output.square().mean(), layout=sp.Layout(dp=2))
print("nodes", parallel.plan.cluster.nodes, "loss", parallel.step(x).item())
"""


@pytest.mark.long
def test_two_torchrun_agents_train_as_one_job(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    (script := tmp_path / "train.py").write_text(SCRIPT)
    agent = [*TORCHRUN, "--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", port]
    with python(*agent, "--node-rank", 0, script) as first, python(*agent, "--node-rank", 1, script) as second:
        for text in output_of(first), output_of(second):
            assert numbers("nodes", text) == [2]
            assert numbers("loss", text) == pytest.approx(numbers("expected", text))


@pytest.mark.long
def test_training_a_small_llama():
    text = run(*TORCHRUN, "--standalone", "--nproc-per-node", 4, EXAMPLES / "train_llama.py", "--steps", 11)
    assert "on 4 × cpu" in text
    assert "pp 2 × dp 1 × tp 2" in text
    before, after = numbers("loss", text)
    assert after < before - 1


@pytest.mark.long
def test_the_printed_script_fine_tunes_distilgpt2_on_text(tmp_path):
    (tmp_path / "text.txt").write_text(topics["types"], "utf-8")
    flags = "--cluster cpu --devices-per-node 2 --memory-gib 8 --batch 4 --seq-len 64 -o plan.json"
    printed = run("-m", "stageplan", "plan", "distilbert/distilgpt2", *flags.split(), cwd=tmp_path)
    (tmp_path / "train.py").write_text(script_in(printed).replace("TEXT = None", "TEXT = 'text.txt'"))
    print(run(*TORCHRUN, "--standalone", "--nproc-per-node", 2, "train.py", cwd=tmp_path))

    ids = torch.tensor(AutoTokenizer.from_pretrained(tmp_path / "trained")(topics["types"]).input_ids[: 16 * 64])
    before, after = (
        AutoModelForCausalLM.from_pretrained(name)(ids.view(16, 64), labels=ids.view(16, 64)).loss.item()
        for name in ("distilbert/distilgpt2", tmp_path / "trained")
    )
    print(f"Plain transformers: {before:.3f} before, {after:.3f} after")
    assert after < before - 0.3


@pytest.mark.long
@pytest.mark.parametrize("mesh", ["8", "2,4"])
def test_auto_parallel_on_a_fake_process_group(mesh):
    assert run(EXAMPLES / "example_hf.py", "--model", "gpt2", "--mesh", mesh).endswith("Forward + backward OK\n")


@pytest.mark.long
def test_planning_llama_3():
    with python(EXAMPLES / "plan_llama3.py") as process:
        assert "(8.03B parameters, batch 128 × 8192, bfloat16) on 64 × h100-sxm" in output_of(process)


@pytest.mark.long
def test_distilgpt2_has_the_losses_of_one_process():
    with python(
        *TORCHRUN, "--standalone", "--nproc-per-node", 2, EXAMPLES / "finetune_distilgpt2.py", "--compare"
    ) as process:
        text = output_of(process)
    print(text)
    assert len(numbers("loss", text)) == 10
    assert numbers("one process:", text)[0] < 1e-4


@pytest.mark.long
def test_packed_documents_train_alike_with_and_without_a_context_axis():
    script = [*TORCHRUN, "--standalone", "--nproc-per-node", 2, EXAMPLES / "finetune_packed.py", "--steps", 4]
    apart, shared = run(*script, "--documents", 2), run(*script, "--documents", 4, "--cp", 2)  # the same documents
    assert "cp 2" in shared and numbers("  loss", apart) == pytest.approx(numbers("  loss", shared), abs=2e-3)
    assert numbers("after:", apart) < numbers("before:", apart)


@pytest.mark.long
def test_a_killed_run_resumes_under_another_plan_and_exports(tmp_path):
    text = topics["types"]
    (tmp_path / "text.txt").write_text(text, "utf-8-sig", newline="\r\n")
    script = [EXAMPLES / "finetune_text.py", tmp_path / "text.txt", "--output", tmp_path / "run"]
    command = [
        *TORCHRUN,
        "--standalone",
        "--nproc-per-node",
        4,
        *script,
        "--steps",
        5,
        "--save-every",
        2,
        "--batch",
        4,
        "--length",
        32,
    ]
    first = ""
    with python(*command, "--pp", 4) as process:
        while "step   2" not in first:
            first += (line := process.stdout.readline())
            assert line, first
    with python(*command, "--pp", 1, "--tp", 2) as process:
        second = output_of(process)
    print(first, second)
    assert "Resuming after 2 steps" in second
    assert numbers("step   2  loss", second) == pytest.approx(numbers("step   2  loss", first), rel=1e-4)

    exported = tmp_path / "run" / "model"
    ids = torch.tensor(AutoTokenizer.from_pretrained(exported)(text).input_ids[: 4 * 32]).view(4, 32)
    loss = AutoModelForCausalLM.from_pretrained(exported)(input_ids=ids, labels=ids).loss.item()
    print(f"Plain transformers: {loss:.6f}")
    assert numbers("after:", second) == pytest.approx([loss], rel=1e-4)
    assert loss < numbers("before:", first)[0]


@pytest.mark.long
def test_planning_deepseek_v3():
    with python(EXAMPLES / "plan_deepseek_v3.py") as process:
        text = output_of(process)
    assert "(671B parameters" in text and "by expert" in text


@pytest.mark.long
def test_a_mixture_of_experts_learns_alike_with_and_without_ep():
    script = [*TORCHRUN, "--standalone", "--nproc-per-node", 2, EXAMPLES / "train_experts.py", "--steps", 10]
    whole, divided = run(*script, "--ep", 1), run(*script, "--ep", 2)
    assert "ep 2" in divided and numbers("  loss", whole) == pytest.approx(numbers("  loss", divided), abs=2e-3)
    assert numbers("after:", divided)[0] < numbers("before:", divided)[0] - 1


def sft_learns(text):
    before, after = (float(loss.strip("',")) for loss in re.findall(r"'eval_loss': (\S+)", text))
    assert after < before - 0.1 and "tokens_per_second" in text


def logged(name, text):
    return [float(each) for each in re.findall(rf"'{name}': '?([-\d.e]+)", text)]


def dpo_learns(text):
    assert logged("loss", text)[0] == pytest.approx(math.log(2), abs=1e-4) and logged("rewards/margins", text)[-1] > 0.5


def grpo_learns(text):
    rewards = logged("reward", text)
    assert len(rewards) == 12 and sum(rewards[-4:]) > 2 * sum(rewards[:4])


def distill_learns(text):
    assert numbers("after:", text)[0] < numbers("before:", text)[0] - 0.05


def diffusion_learns(text):
    assert numbers("after:", text)[0] < numbers("before:", text)[0] / 2


FINE_TUNING = {"sft": sft_learns, "dpo": dpo_learns, "grpo": grpo_learns, "distill": distill_learns}
FINE_TUNING |= {"sft_pictures": sft_learns, "train_diffusion": diffusion_learns}


@pytest.mark.long
@pytest.mark.parametrize("name", FINE_TUNING)
def test_a_fine_tuning_example_learns(tmp_path, name):
    FINE_TUNING[name](run(*TORCHRUN, "--standalone", "--nproc-per-node", 2, EXAMPLES / f"{name}.py", cwd=tmp_path))


SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def assert_the_readme_fine_tunes(folder, text, base, **options):
    (folder / "my-text.txt").write_text(text, "utf-8")
    (folder / "train.py").write_text(
        blocks("README.md", "py")[0].replace("packing=True", "packing=True, use_cpu=True, bf16=False")
    )
    assert "train_loss" in run_with_own_hash_seeds(2, "train.py", cwd=folder, **options)
    before, after = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32) for name in (base, folder / "output")
    )
    ids = AutoTokenizer.from_pretrained(folder / "output")(text[:400], return_tensors="pt").input_ids
    assert after(ids, labels=ids).loss < before(ids, labels=ids).loss


@pytest.mark.long
def test_the_readmes_first_example_fine_tunes_on_a_text_file(tmp_path):
    assert_the_readme_fine_tunes(tmp_path, topics["assert"], SMOL)


def test_the_readmes_first_example_fine_tunes_a_tiny_model(tmp_path):
    """A folder with the model's name stands in for the hub."""
    for part in (llama(1), word_tokenizer()):
        part.save_pretrained(tmp_path / SMOL)
    lines = (" ".join(f"w{number}" for number in each["input_ids"]) for each in documents(120))
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "cache")}
    assert_the_readme_fine_tunes(tmp_path, "\n".join(lines), tmp_path / SMOL, environment=offline)
