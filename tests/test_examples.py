"""The examples, run as a user runs them. Those that download a model are in `make test-examples`."""

import socket
from pydoc_data.topics import topics

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.processes import EXAMPLES, TORCHRUN, numbers, output_of, python, run


def test_two_torchrun_agents_train_as_one_job():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    agent = [*TORCHRUN, "--nnodes", 2, "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", port]
    script = [EXAMPLES / "train_llama.py", "--steps", 11]
    with python(*agent, "--node-rank", 0, *script) as first, python(*agent, "--node-rank", 1, *script) as second:
        text, _ = output_of(first), output_of(second)
    assert "on 4 × cpu" in text
    assert "pp 2 × dp 1 × tp 2" in text
    before, after = numbers("loss", text)
    assert after < before - 1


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
