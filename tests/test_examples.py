"""The examples, run as a user runs them. Those that download a model are in `make test-examples`."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path
from pydoc_data.topics import topics

import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "examples"
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "GLOO_SOCKET_IFNAME": LOOPBACK,
    "PYTHONPATH": str(ROOT),
}
TORCHRUN = ["-m", "torch.distributed.run", "--local-addr", "127.0.0.1"]


def kill(process):
    """The process and the ranks that it started."""
    with contextlib.suppress(psutil.NoSuchProcess):
        for each in [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.send_signal(signal.SIGKILL)


@contextlib.contextmanager
def python(*arguments):
    command, options = [sys.executable, *map(str, arguments)], {"stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | ENVIRONMENT, **options) as process:
        timeout = threading.Timer(900, kill, [process])
        timeout.start()
        try:
            yield process
        finally:
            timeout.cancel()
            if process.poll() is None:
                kill(process)


def output_of(process):
    text = process.communicate()[0]
    assert process.returncode == 0, text
    return text


def numbers(label, text):
    return [float(number) for number in re.findall(rf"{label} (\S+)", text)]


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


def test_the_readmes_training_loop_runs_under_plain_python(tmp_path):
    script = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)[1]
    (tmp_path / "train.py").write_text(script, "utf-8")
    with python(tmp_path / "train.py") as process:
        text = output_of(process)
    assert "on 1 × cpu" in text
    assert numbers("loss", text)[-1] < numbers("loss", text)[0]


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
