"""Another commit's stageplan, for a benchmark to run beside this one."""

import contextlib
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
COMMIT = os.environ.get("BASELINE") or "HEAD"
NO_WORSE = 1.05
"""As a share of the other commit's time."""
CORES: list[int | None] = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else [None]
"""Those that a process can be pinned to, or None where the system has no such call."""


@contextlib.contextmanager
def checked_out() -> Iterator[Path]:
    """A folder with that commit's package. Both it and ours are byte-compiled, so that their imports cost the same."""
    archive = subprocess.run(["git", "archive", COMMIT, "stageplan"], cwd=ROOT, stdout=subprocess.PIPE)
    if archive.returncode:
        sys.exit(f"BASELINE={COMMIT} is not a commit of this repository that has stageplan.")
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        subprocess.run([sys.executable, "-m", "compileall", "-q", folder, ROOT / "stageplan"], check=True)
        yield Path(folder)


def started_with(folder: Path, *arguments: object, core: int | None = None, **variables: str) -> subprocess.Popen[str]:
    """Python, with the stageplan that is in `folder`. All get one hash seed, so that their sets have one order."""
    command = [sys.executable, *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(folder), "PYTHONHASHSEED": "0"} | variables
    process = subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    if core is not None:
        os.sched_setaffinity(process.pid, {core})
    return process


def check_import() -> None:
    """In a process that `started_with` has started."""
    import stageplan

    assert Path(stageplan.__file__).is_relative_to(os.environ["PYTHONPATH"]), stageplan.__file__


def answer_of(process: subprocess.Popen[str]) -> str:
    return process.stdout.readline() or sys.exit("A process has ended without an answer.")


def median_interval(samples: Sequence[float]) -> tuple[float, float]:
    """It holds the true median with 95% confidence, whatever the distribution. That takes eight samples at least."""
    ordered, count = sorted(samples), len(samples)
    left_out = max(math.floor((count - 1.96 * math.sqrt(count) - 1) / 2), 0)
    return ordered[left_out], ordered[-1 - left_out]
