"""`make test-all` goes on where it was stopped, unless the code has changed."""

import subprocess

import pytest

from tests.support.processes import python

TESTS = """
from pathlib import Path
import pytest

@pytest.mark.parametrize("name", ["first", "fails", "stops", "last"])
def test(name):
    with Path("build/ran").open("a") as file:
        print(name, file=file)
    if Path("build/is-broken").exists():
        assert name != "fails"
        if name == "stops":
            raise KeyboardInterrupt
"""


@pytest.mark.long
def test_it_continues_and_its_table_counts_all_runs(tmp_path):
    def run(*arguments):
        (tmp_path / "build/ran").write_text("")
        with python("-m", "tests.all", *arguments, cwd=tmp_path) as process:
            counts = process.communicate()[0].splitlines()[-1].split()[1:5]
        return process.returncode, (tmp_path / "build/ran").read_text().split(), " ".join(counts)

    (tmp_path / "test_it.py").write_text(TESTS)
    (tmp_path / ".gitignore").write_text("build\n__pycache__\n")
    for command in ("init", "-c user.name=a -c user.email=a@b commit --allow-empty -m a"):
        subprocess.run(["git", *command.split()], cwd=tmp_path, check=True)
    (tmp_path / "build").mkdir()
    (tmp_path / "build/is-broken").touch()
    assert run() == (1, ["first", "fails", "stops"], "1 1 0 2")
    (tmp_path / "build/is-broken").unlink()
    assert run() == (0, ["stops", "last", "fails"], "4 0 0 0")
    assert run() == (0, [], "4 0 0 0")
    (tmp_path / "test_it.py").write_text(TESTS + "\n")
    status, ran, counts = run("--numprocesses", 2)
    assert (status, sorted(ran), counts) == (0, ["fails", "first", "last", "stops"], "4 0 0 0")
