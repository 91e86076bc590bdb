"""Another commit's stageplan, for a benchmark to run beside this one."""

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
NO_WORSE = 1.05
"""As a share of the other commit's time. Equal code measures up to that much apart."""


@contextlib.contextmanager
def checked_out(commit: str) -> Iterator[Path]:
    """A folder with that commit's package. Both it and ours are byte-compiled, so that their imports cost the same."""
    archive = subprocess.run(["git", "archive", commit, "stageplan"], cwd=ROOT, stdout=subprocess.PIPE)
    if archive.returncode:
        sys.exit(f"BASELINE={commit} is not a commit of this repository that has stageplan.")
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        subprocess.run([sys.executable, "-m", "compileall", "-q", folder, ROOT / "stageplan"], check=True)
        yield Path(folder)


def started_with(folder: Path, *arguments: object) -> subprocess.Popen[str]:
    """Python, with the stageplan that is in `folder`."""
    command, environment = [sys.executable, *map(str, arguments)], os.environ | {"PYTHONPATH": str(folder)}
    return subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def check_import() -> None:
    """In a process that `started_with` has started."""
    import stageplan

    assert Path(stageplan.__file__).is_relative_to(os.environ["PYTHONPATH"]), stageplan.__file__
