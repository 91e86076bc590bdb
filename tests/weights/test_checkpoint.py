"""Stopping and resuming."""

import errno
import json
import os
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn

import stageplan as sp
from stageplan import Layout
from tests.support.compare import assert_near
from tests.support.marks import long
from tests.support.models import Calling, Tagger, mlp, randn, token_loss, tokens


def build(dropout=0.0):
    """With a tied weight, a fused projection, a buffer and an unused layer."""

    def forward(model, ids):
        gate, up = model.fused(model.tagger.embedding(ids)).chunk(2, -1)
        return model.tagger.head(model.tagger.layers(model.dropout(gate.sigmoid() * up * model.gain)))

    torch.manual_seed(0)
    members = {"tagger": Tagger(layers=3, tied=True), "fused": nn.Linear(8, 16), "spare": nn.Linear(2, 2)}
    return Calling(forward, dropout=nn.Dropout(dropout), gain=torch.rand(8), **members)


def start(layout, dropout=0.0, lr=0.02):
    ids, labels = tokens(vocabulary=16).values()
    parallel = sp.parallelize(build(dropout), ids, target=labels, loss_fn=token_loss, layout=layout)
    named = dict(parallel.named_parameters())
    groups = [
        {"params": [p for name, p in named.items() if "fused" not in name], "weight_decay": 0.1},
        {"params": [p for name, p in named.items() if "fused" in name], "lr": 2 * lr},  # empty on later stages
    ]
    # A large epsilon keeps Adam from magnifying rounding errors in tiny gradients.
    optimizer = torch.optim.AdamW(groups, lr=lr, eps=1e-3)
    return parallel, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def train(parallel, optimizer, scheduler, steps):
    losses = []
    for step in steps:
        optimizer.zero_grad()
        losses.append(parallel.step(*tokens(vocabulary=16, seed=step).values()))
        optimizer.step()
        scheduler.step()
    return torch.stack(losses), parallel.full_state_dict()


def unbroken(folder, layout, dropout=0.0):
    parallel, optimizer, scheduler = run = start(layout, dropout)
    train(*run, range(3))
    extra = {"step": 3, "scheduler": scheduler.state_dict(), "seen": torch.arange(3), "note": ("a", None)}
    parallel.save_checkpoint(folder, optimizer, extra)
    return train(*run, range(3, 6))


def resumed(folder, layout, dropout=0.0):
    parallel, optimizer, scheduler = run = start(layout, dropout, lr=0.5)
    train(*run, [9])  # all that this leaves behind must be replaced
    extra = parallel.load_checkpoint(folder, optimizer)
    scheduler.load_state_dict(extra["scheduler"])
    assert (extra["seen"].tolist(), extra["note"]) == ([0, 1, 2], ("a", None))
    return train(*run, range(extra["step"], 6))


@pytest.mark.parametrize("counts", [(2,), long((3, 1, 4))], ids=str)
def test_a_run_resumes_under_other_plans_and_device_counts(ranks, tmp_path, counts):
    losses, state = ranks(4).run(unbroken, tmp_path, Layout(pp=2, dp=2, zero=3, microbatches=2))[0]
    others = {
        2: Layout(tp=2, microbatches=1, split_weights=True),
        3: Layout(pp=3, microbatches=4),
        1: None,
        4: Layout(dp=2, tp=2, zero=1, microbatches=1, split_weights=True),
    }
    for count in counts:
        later_losses, later_state = ranks(count).run(resumed, tmp_path, others[count])[0]
        assert_near(later_losses, losses, "the losses")
        for name, tensor in state.items():
            assert_near(later_state[name], tensor, name)

    (save,) = tmp_path.glob("save-*")
    stored = dcp.FileSystemReader(save).read_metadata().state_dict_metadata
    assert "model/tagger.embedding.weight" in stored
    assert not any("head" in key for key in stored)


def test_resuming_on_the_same_plan_with_dropout_is_bit_identical(ranks, tmp_path):
    layout = Layout(dp=2, tp=2, zero=3, microbatches=2, split_weights=True)
    expected = ranks(4).run(unbroken, tmp_path, layout, 0.3)[0]
    torch.testing.assert_close(ranks(4).run(resumed, tmp_path, layout, 0.3)[0], expected, rtol=0, atol=0)


def small():
    torch.manual_seed(0)
    return sp.parallelize(
        mlp(2), randn(4, 8), loss_fn=lambda output, _: output.mean(), layout=Layout(dp=dist.get_world_size(), zero=3)
    )


def failing_on_rank_one(failure):
    return mock.patch.object(os, "fsync", failure if dist.get_rank() == 1 else os.fsync)


def test_a_full_disk_leaves_the_previous_checkpoint(ranks, tmp_path):
    def case():
        parallel = small()
        parallel.save_checkpoint(tmp_path, extra={"step": 1})
        full = mock.Mock(side_effect=OSError(errno.ENOSPC, "No space left on device"))
        with failing_on_rank_one(full), pytest.raises(sp.InputError, match="No space left"):
            parallel.save_checkpoint(tmp_path, extra={"step": 2})
        assert parallel.load_checkpoint(tmp_path) == {"step": 1}
        parallel.save_checkpoint(tmp_path, extra={"step": 3})
        assert parallel.load_checkpoint(tmp_path) == {"step": 3}

    (tmp_path / "notes.txt").write_text("mine")
    ranks(2).run(case)
    assert len(list(tmp_path.glob("save-*"))) == 1
    assert (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.long
def test_a_rank_killed_during_a_save_leaves_the_previous_checkpoint(ranks, tmp_path):
    def save_and_die(folder, saves_first):
        parallel = small()
        if saves_first:
            parallel.save_checkpoint(folder, extra={"step": 1})
        with failing_on_rank_one(lambda _: os._exit(1)), pytest.raises(sp.StageplanError):
            parallel.save_checkpoint(folder, extra={"step": 2})

    def load():
        assert small().load_checkpoint(tmp_path / "old") == {"step": 1}
        with pytest.raises(sp.InputError, match="no complete checkpoint"):
            small().load_checkpoint(tmp_path / "new")

    for name in ("old", "new"):
        outcomes = ranks(2).outcomes(save_and_die, tmp_path / name, name == "old")
        assert outcomes == {0: ("returned", None), 1: ("died", None)}
    ranks(2).run(load)


def test_the_remains_of_a_save_are_cleared_before_the_next_one_writes(ranks, tmp_path):
    def case():
        def with_room_for_two(descriptor, sync=os.fsync):
            if len(list(tmp_path.glob("save-*"))) > 2:
                raise OSError(errno.ENOSPC, "No space left on device")
            sync(descriptor)

        parallel = small()
        for step in range(2):
            for name in (f"save-{'a' * 32}", f"save-{'b' * 32}", ".export-c"):
                (tmp_path / name).mkdir(exist_ok=True)
            dist.barrier()
            with mock.patch.object(os, "fsync", with_room_for_two):
                parallel.save_checkpoint(tmp_path, extra=step)
            assert parallel.load_checkpoint(tmp_path) == step
        parallel.save_pretrained(tmp_path)

    ranks(2).run(case)
    assert len([path for path in tmp_path.iterdir() if path.is_dir()]) == 1


def test_checkpoints_that_cannot_be_used_change_nothing(ranks, tmp_path):
    def damaged(name, damage):
        parallel, folder = small(), tmp_path / name
        parallel.save_checkpoint(folder, torch.optim.SGD(parallel.parameters(), 0.1))
        if dist.get_rank() == 0:
            damage(folder)
        dist.barrier()
        return folder

    def edit(**fields):
        def damage(folder):
            path = folder / "checkpoint.json"
            path.write_text(json.dumps(json.loads(path.read_text()) | fields))

        return damage

    def case():
        parallel = small()
        optimizer = torch.optim.AdamW(parallel.parameters())
        parallel.step(randn(4, 8))
        optimizer.step()
        before, good = parallel.full_state_dict(), damaged("good", lambda _: None)
        faults = {
            "newer than this release": (damaged("newer", edit(format_version=99)),),
            "checkpoint.json is damaged: save": (damaged("elsewhere", edit(save="../good")),),
            "Cannot read": (damaged("torn", lambda folder: os.truncate(max(folder.glob("*/*.distcp")), 100)),),
            "no complete checkpoint": (tmp_path / "missing",),
            "is SGD, not AdamW": (good, optimizer),
            "has 1 optimizers, not 2": (good, [optimizer, optimizer]),
        }
        for message, arguments in faults.items():
            with pytest.raises(sp.InputError, match=message):
                parallel.load_checkpoint(*arguments)
        torch.testing.assert_close(parallel.full_state_dict(), before, rtol=0, atol=0)
        with pytest.raises(sp.InputError, match=r"2\.norm\.weight is missing there"):
            sp.parallelize(
                mlp(3), randn(4, 8), loss_fn=lambda output, _: output.mean(), layout=Layout(dp=2)
            ).load_checkpoint(good)
        with pytest.raises(sp.InputError, match=r"plain values.*Path"):
            parallel.save_checkpoint(good, extra={"where": Path()})

    ranks(2).run(case)


def test_a_list_of_optimizers(ranks, tmp_path):
    def case():
        def optimizers(parallel):
            matrices, others = (
                [p for p in parallel.parameters() if (p.ndim == 2) == wanted] for wanted in (True, False)
            )
            return [torch.optim.SGD(matrices, 0.1, momentum=0.9), torch.optim.RMSprop(others)]

        def advance(parallel, both):
            parallel.step(randn(4, 8))
            for optimizer in both:
                optimizer.step()
                optimizer.zero_grad()
            return parallel.full_state_dict()

        first, second = small(), small()
        ours, theirs = optimizers(first), optimizers(second)
        advance(first, ours)
        first.save_checkpoint(tmp_path, ours)
        assert second.load_checkpoint(tmp_path, theirs) is None
        torch.testing.assert_close(advance(second, theirs), advance(first, ours), rtol=0, atol=0)

    ranks(2).run(case)


def laid_out(model=None, **pins):
    torch.manual_seed(0)
    return sp.parallelize(model or mlp(2), randn(4, 8), target=randn(4, 8), loss_fn=nn.MSELoss(), layout=Layout(**pins))


def test_stages_with_groups_of_their_own_get_their_schedulers_state_back(ranks, tmp_path):
    def decaying(parallel):
        groups = [{"params": [p], "lr": 0.1 / (1 + int(name[0]))} for name, p in parallel.named_parameters()]
        optimizer = torch.optim.SGD(groups)
        return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (step + 1))

    def case():
        parallel = laid_out(cuts=["1"])
        optimizer, scheduler = decaying(parallel)
        parallel.save_checkpoint(tmp_path / "own", optimizer, {"scheduler": scheduler.state_dict(), "step": 3})
        parallel.save_checkpoint(tmp_path / "same", optimizer, {"seen": torch.ones(2)})
        assert parallel.load_checkpoint(tmp_path / "own", optimizer)["scheduler"] == scheduler.state_dict()

        other = laid_out(dp=2)
        optimizer, scheduler = decaying(other)
        extra = other.load_checkpoint(tmp_path / "own", optimizer)
        with pytest.raises(sp.InputError, match=r"extra\['scheduler'\] .* does not fit the groups here"):
            scheduler.load_state_dict(extra["scheduler"])
        assert extra["step"] == 3
        assert other.load_checkpoint(tmp_path / "same", optimizer)["seen"].tolist() == [1, 1]

    ranks(2).run(case)


def test_a_state_dict_hook_loses_no_weight(ranks, tmp_path):
    def hooked():
        def hook(module, state, prefix, _):
            state["0.up.weight"] = state["0.up.weight"].half()
            del state["1.up.weight"]

        model = mlp(2)
        model.register_state_dict_post_hook(hook)
        return model

    def case():
        first, second = laid_out(hooked(), dp=2), laid_out(hooked(), pp=2)
        first.step(randn(4, 8), randn(4, 8, seed=2))
        torch.optim.SGD(first.parameters(), 0.5).step()
        first.save_checkpoint(tmp_path)
        second.load_checkpoint(tmp_path)
        assert_near(*(each.evaluate(randn(4, 8), randn(4, 8, seed=2)) for each in (first, second)), "the loss")
        for export in (first.full_state_dict, lambda: first.save_pretrained(tmp_path)):
            with pytest.raises(sp.InputError, match=r"computes 0\.up\.weight"):
                export()

    ranks(2).run(case)
