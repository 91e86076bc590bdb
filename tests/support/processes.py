"""Runs Python as a user does, in a process of its own."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "GLOO_SOCKET_IFNAME": LOOPBACK,
    "HF_HUB_DISABLE_TELEMETRY": "1",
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
def python(*arguments, within=(), environment=None, **options):
    """`within` is a command that starts it."""
    command, options = (
        [*within, sys.executable, *map(str, arguments)],
        {"stdout": subprocess.PIPE, "text": True} | options,
    )
    with subprocess.Popen(command, env=os.environ | ENVIRONMENT | (environment or {}), **options) as process:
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


def run(*arguments, **options):
    with python(*arguments, **options) as process:
        return output_of(process)


def run_with_own_hash_seeds(ranks, *arguments, **options):
    """Under torchrun. A user's ranks each draw a seed; these differ too, but a failure can be repeated."""
    seeded = "sh", "-c", 'PYTHONHASHSEED=$((RANK + 1)) exec "$@"', "sh", sys.executable
    return run(*TORCHRUN, "--standalone", "--nproc-per-node", ranks, "--no-python", *seeded, *arguments, **options)


def script_in(text):
    """Of what `stageplan plan` prints."""
    return re.search(r"Save this as train.py.*?\n\n(.*)\n\nRun it", text, re.DOTALL)[1]
