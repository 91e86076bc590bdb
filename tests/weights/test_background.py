"""Saving while training goes on, and keeping a loader's place."""

import concurrent.futures
import contextlib
import errno
import os
import signal
import subprocess
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import stageplan as sp
from stageplan import Layout
from stageplan.weights.manifest import Manifest
from tests.support.compare import Pair
from tests.support.marks import long
from tests.support.models import mlp, randn
from tests.support.processes import TORCHRUN, python

X, DATA = randn(4, 8), {"dp": 2, "zero": 3, "microbatches": 1}
FULL = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def small(**pins):
    return Pair(lambda: mlp(2), X, Layout(**pins or DATA), loss_fn=lambda output, _: output.mean())


class Loader:
    def __init__(self, place=None):
        self.place = place

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


@contextlib.contextmanager
def held_back():
    """Until this ends, a save's thread writes nothing."""
    go, mkdir = threading.Event(), Path.mkdir
    with mock.patch.object(Path, "mkdir", lambda *args, **kwargs: go.wait() and mkdir(*args, **kwargs)):
        try:
            yield
        finally:
            go.set()


def on_rank_one(failure):
    return mock.patch.object(os, "fsync", mock.Mock(side_effect=failure) if dist.get_rank() == 1 else os.fsync)


@pytest.mark.parametrize(
    "pins",
    [DATA, long(DATA | {"zero": 0}), long({"pp": 2}), long({"tp": 2, "microbatches": 1, "split_weights": True})],
    ids=str,
)
def test_a_save_holds_the_state_at_its_call_while_training_goes_on(ranks, tmp_path, pins):
    def case():
        pair = small(**pins)
        parallel = pair.parallel
        ours, theirs = (torch.optim.AdamW(each.parameters(), 0.02, eps=1e-3) for each in (parallel, pair.reference))
        loader, extra = Loader([parallel.data_rank]), {"seen": torch.zeros(2)}

        def advance_both():
            pair.step(X)
            for optimizer in (ours, theirs):
                optimizer.step()
                optimizer.zero_grad()

        advance_both()
        with held_back():
            saving = parallel.save_checkpoint(tmp_path, ours, extra, loader, wait=False)
            for _ in range(2):
                parallel.step(X)
                ours.step()
                ours.zero_grad()
            extra["seen"] += 1
            loader.place.append("later")
            assert isinstance(saving, concurrent.futures.Future) and not saving.done() and not saving.cancel()
        assert parallel.load_checkpoint(tmp_path, ours, loader)["seen"].tolist() == [0, 0]  # it waits
        assert saving.result(0) is None and loader.place == [parallel.data_rank]
        advance_both()
        pair.assert_same_weights()

        futures = [parallel.save_checkpoint(tmp_path, extra=number, wait=False) for number in range(2)]
        assert futures[0].done()
        parallel.close()
        assert futures[1].result(0) is None

    ranks(2).run(case)
    assert len(list(tmp_path.glob("save-*"))) == 1


def test_a_failure_is_raised_from_the_future_or_else_from_the_next_call(ranks, tmp_path):
    def case():
        parallel = (pair := small()).parallel

        def failed():
            with on_rank_one(FULL):
                concurrent.futures.wait([saving := parallel.save_checkpoint(tmp_path, extra="lost", wait=False)])
            return saving

        parallel.save_checkpoint(tmp_path, extra="kept")
        saving = failed()
        if dist.get_rank() == 0:
            with pytest.raises(sp.InputError, match="the disk is full"):
                saving.result()
        assert parallel.load_checkpoint(tmp_path) == "kept"
        for call in (parallel.save_checkpoint, parallel.load_checkpoint):
            failed()
            with pytest.raises(sp.InputError, match=f"earlier save failed, so this {call.__name__}.*disk is full"):
                call(tmp_path)
            assert parallel.load_checkpoint(tmp_path) == "kept"
        with pytest.raises(sp.InputError, match=r"wait=True.*wait=False"):
            parallel.save_checkpoint(tmp_path, wait=dist.get_rank() == 0)
        pair.step(X)
        failed()
        with pytest.raises(sp.InputError, match="earlier save failed"):
            parallel.close()
        parallel.close()

    ranks(2).run(case)
    assert len(list(tmp_path.glob("save-*"))) == 1


@pytest.mark.long
@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_killed_during_a_save_leaves_the_previous_checkpoint(ranks, tmp_path, victim):
    def save_and_die():
        parallel = small().parallel
        parallel.save_checkpoint(tmp_path, extra=1)
        parallel.step(X)
        torch.optim.SGD(parallel.parameters(), 0.5).step()
        fsync = (lambda _: os.kill(os.getpid(), signal.SIGKILL)) if dist.get_rank() == victim else os.fsync
        with mock.patch.object(os, "fsync", fsync), pytest.raises(sp.RankFailure, match="cut short"):
            parallel.save_checkpoint(tmp_path, extra=2, wait=False).result()

    def load():
        pair = small()
        assert pair.parallel.load_checkpoint(tmp_path) == 1
        pair.assert_same_weights()
        pair.parallel.save_checkpoint(tmp_path, wait=False).result()

    assert ranks(2).outcomes(save_and_die) == {victim: ("died", None), 1 - victim: ("returned", None)}
    assert len(list(tmp_path.glob("save-*"))) == 2
    ranks(2).run(load)
    assert len(list(tmp_path.glob("save-*"))) == 1


SCRIPT = """
import atexit, os, pathlib, sys, threading
import torch, stageplan as sp

folder, ending = sys.argv[1:]
atexit.register(print, "the other handlers ran")
model, layout = torch.nn.Linear(4, 4), sp.Layout(dp=2, zero=3, microbatches=1)
parallel = sp.parallelize(model, torch.ones(4, 4), loss_fn=lambda output, _: output.mean(), layout=layout)
parallel.save_checkpoint(folder, extra="earlier")

def after_the_script(_):
    threading.main_thread().join()
    if ending == "a full disk":
        raise OSError(28, os.strerror(28))

os.fsync = after_the_script
parallel.save_checkpoint(folder, extra="later", wait=False)
if ending == "a destroyed group":
    torch.distributed.destroy_process_group()
"""


@pytest.mark.long
@pytest.mark.parametrize(
    ("ending", "said"), [("plain", None), ("a full disk", "the disk is full"), ("a destroyed group", "was destroyed")]
)
def test_a_script_that_ends_during_a_save(tmp_path, ending, said):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    arguments = *TORCHRUN, "--standalone", "--nproc-per-node", 2, script, tmp_path, ending
    with python(*arguments, stderr=subprocess.STDOUT) as process:
        output = process.communicate()[0]
    assert (process.returncode != 0) == bool(said) and "the other handlers ran" in output, output
    assert not said or ("A save with wait=False failed" in output and said in output), output
    save = Manifest.load(tmp_path).save
    assert torch.load(tmp_path / save / "extra.pt")["extra"] == ("earlier" if said else "later")


@pytest.mark.long
def test_loaders_that_cannot_be_kept_or_restored_change_nothing(ranks, tmp_path):
    class Refusing(Loader):
        def load_state_dict(self, state):
            if dist.get_rank() == 1:
                raise ValueError("another number of workers")

    def case():
        first, second, is_second = small(), small(pp=2), dist.get_rank() == 1
        first.parallel.save_checkpoint(tmp_path / "with", loader=Loader(1))
        first.parallel.save_checkpoint(tmp_path / "without")
        for pair in (first, second):
            pair.step(X)
            for model in (pair.parallel, pair.reference):
                torch.optim.SGD(model.parameters(), 0.5).step()
        loader, save, load = Loader("mine"), first.parallel.save_checkpoint, first.parallel.load_checkpoint
        faults = {
            "data_size of 2, and this plan's is 1": (second.parallel.load_checkpoint, "with", loader),
            "saved without a loader": (load, "without", loader),
            "another number of workers": (load, "with", Refusing()),
            "list has no state_dict": (save, "with", []),
            r"loader.state_dict\(\) must hold only .*Path": (save, "with", Loader(Path() if is_second else 0)),
            "rank 1 called .* and a loader": (save, "with", loader if is_second else None),
        }
        for message, (call, name, given) in faults.items():
            with pytest.raises(sp.InputError, match=message):
                call(tmp_path / name, loader=given)
        first.assert_same_weights()
        second.assert_same_weights()
        assert loader.place == "mine"
        second.parallel.load_checkpoint(tmp_path / "with")

    ranks(2).run(case)


@pytest.mark.long
def test_a_loaders_state_follows_its_data_rank_to_another_plan(ranks, tmp_path):
    def case():
        first, second = small(dp=2, tp=2, microbatches=1).parallel, small(pp=2, dp=2, microbatches=2).parallel
        first.save_checkpoint(tmp_path, loader=Loader(first.data_rank))
        second.load_checkpoint(tmp_path, loader=(loader := Loader()))
        return first.data_rank, second.data_rank, loader.place

    assert ranks(4).run(case) == [(0, 0, 0), (0, 1, 1), (1, 0, 0), (1, 1, 1)]
