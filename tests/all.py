"""`make test-all`: every test, the long ones too. Stop it at any time, and the same command goes on from there.

Each outcome is appended to a file that is named after the code and the packages, so a change to either starts afresh.
Tests that have passed are not run again. Arguments go to pytest.
"""

import hashlib
import importlib.metadata
import json
import subprocess
import sys
from collections import Counter, defaultdict
from pathlib import Path

import pytest

COLUMNS = ("passed", "failed", "skipped", "not run")


def pytest_addoption(parser):
    parser.addoption("--record", type=Path)


def pytest_configure(config):
    config.pluginmanager.register(Record(config.getoption("record"), is_worker=hasattr(config, "workerinput")))


class Record:
    """A pytest plugin. Each worker chooses the same tests, and the process that hears from them all keeps the file."""

    def __init__(self, path, is_worker=False):
        self._path, self._is_worker, self._phases = path, is_worker, defaultdict(list)
        self._chosen = path.with_suffix(".chosen")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()

    def _outcomes(self):
        """The last of each test, with its seconds."""
        entries = map(json.loads, self._path.read_text().splitlines())
        return defaultdict(lambda: ("not run", 0), {test: (outcome, seconds) for test, outcome, seconds in entries})

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        self._chosen.write_text(json.dumps([item.nodeid for item in items]))
        known = self._outcomes()
        left = (item for item in items if known[item.nodeid][0] != "passed")
        items[:] = sorted(left, key=lambda item: known[item.nodeid][0] != "not run")  # so that short runs make headway

    def pytest_runtest_logreport(self, report):
        phases = self._phases[report.nodeid]
        phases.append(report)
        if report.when not in ("setup", "call") and not self._is_worker:  # its teardown, or its worker's death
            outcome = min((phase.outcome for phase in phases), key=("failed", "skipped", "passed").index)
            with self._path.open("a") as file:
                print(json.dumps([report.nodeid, outcome, sum(phase.duration for phase in phases)]), file=file)

    def show(self):
        """Returns whether there are tests, of which each has passed or been skipped."""
        known, rows = self._outcomes(), defaultdict(Counter)
        for test in json.loads(self._chosen.read_text()):
            outcome, seconds = known[test]
            rows["/".join(test.partition("::")[0].split("/")[:2])].update({outcome: 1, "seconds": seconds})
            if outcome in ("failed", "skipped"):
                print(f"{outcome}: {test}")
        total, columns = sum(rows.values(), Counter()), (*COLUMNS, "seconds")
        print(f"\n{'':32}{''.join(f'{column:>9}' for column in columns)}")
        for name, counts in [*sorted(rows.items()), ("all", total)]:
            print(f"{name:32}{''.join(f'{counts[column]:9.0f}' for column in columns)}")
        return bool(rows) and not (total["failed"] or total["not run"])


def name_of_this_code():
    """The commit, and a digest of the files as they are now and of the installed packages."""

    def git(*arguments):
        return subprocess.check_output(["git", *arguments], text=True)

    packages = sorted({f"{each.name} {each.version}" for each in importlib.metadata.distributions()})
    digest = hashlib.sha256(repr([sys.version, packages]).encode())
    for name in git("ls-files", "-z", "--cached", "--others", "--exclude-standard").split("\0"):
        if Path(name).is_file():
            digest.update(name.encode() + Path(name).read_bytes())
    return f"{git('rev-parse', '--short', 'HEAD').strip()}-{digest.hexdigest()[:8]}"


def main(arguments):
    record = Record(path := Path("build/test-all", f"{name_of_this_code()}.jsonl").resolve())
    print(f"Outcomes are kept in {path}. Delete it to start again.")
    status = pytest.main(["-m", "", "-p", "tests.all", f"--record={path}", *arguments])
    return not (record.show() and status in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
