"""What earlier releases stored still opens. A folder is named after its plan format, or the commit that wrote it."""

import json
from pathlib import Path

import pytest
import torch

import stageplan as sp
from stageplan.plan.plan import FORMAT_VERSION
from stageplan.weights import manifest
from tests.formats import adapter, resume, sparse
from tests.formats.make import X, loss_fn, model
from tests.support.compare import Pair
from tests.support.marks import few_by_default

FOLDERS = sorted(Path(__file__).parent.glob("format-*"))
QUICK = [Path(__file__).with_name(f"format-{each}") for each in (1, "2-checkpoint-2", 3, 4, 5, 12)]


def test_every_format_has_a_fixture():
    def versions(name):
        return {json.loads(path.read_bytes())["format_version"] for path in Path(__file__).parent.glob(f"*/{name}")}

    assert versions("plan.json") == set(range(1, FORMAT_VERSION + 1))
    assert versions("checkpoint/checkpoint.json") == set(range(1, manifest.FORMAT_VERSION + 1))


@pytest.mark.parametrize("folder", few_by_default(FOLDERS, *QUICK), ids=lambda folder: folder.name)
def test_stored_files_open_whole_and_training_goes_on(ranks, folder):
    plan, cluster = sp.Plan.load(folder / "plan.json"), sp.Cluster.load(folder / "cluster.toml")
    assert plan.cluster == cluster and (cluster.devices, cluster.device.memory_gib) == (4, 80)
    assert (plan.layout.pp, plan.layout.chunks, plan.layout.zero, plan.layout.shard_group) == (2, 1, 3, 2)
    assert plan.layout.offload == ("all" if folder.name == "format-12" else "none")
    assert "pp 2 × dp 2 × tp 1, ZeRO-3" in str(plan) and "Where the time goes" in plan.to_html()

    def go_on():
        pair = Pair(model, X, loss_fn=loss_fn, plan=folder / "plan.json", cluster=cluster)
        ours, theirs = (
            torch.optim.AdamW(pair.parallel.parameters()),
            torch.optim.AdamW(pair.reference.parameters(), 0.1),
        )
        loss_fn(pair.reference(X), None).backward()
        theirs.step()
        theirs.zero_grad()
        assert pair.parallel.load_checkpoint(folder / "checkpoint", ours) == {"step": 1}
        for _ in range(2):
            pair.step(X)
            for optimizer in (ours, theirs):
                optimizer.step()
                optimizer.zero_grad()

    ranks(4).run(go_on)


@pytest.mark.parametrize("path", sorted(Path(__file__).parent.glob("*/plan.json")), ids=lambda path: path.parent.name)
def test_a_stored_plan_keeps_its_recomputation_and_its_times_and_can_be_saved_again(path, tmp_path):
    stored, plan = json.loads(path.read_bytes()), sp.Plan.load(path)
    for before, stage in zip(stored["stages"], plan.stages, strict=True):
        for old, block in zip(before["blocks"], stage.blocks, strict=True):
            by_flags = {(False, False): "none", (True, True): "selective", (True, False): "full"}
            assert block.level == (old.get("level") or by_flags[old["recompute"], old.get("selective", False)])
        passes = plan.microbatches * (before["forward_seconds"] + before["backward_seconds"])
        assert stage.time.total - stage.time.first_pass == pytest.approx(passes + before["update_seconds"])
    plan.save(tmp_path / "plan.json")
    assert sp.Plan.load(tmp_path / "plan.json") == plan


@pytest.mark.parametrize("folder", sorted(Path(__file__).parent.glob("release-*")), ids=lambda folder: folder.name)
def test_a_releases_run_goes_on_with_the_losses_that_it_had(ranks, folder):
    def go_on():
        parallel = sp.parallelize(resume.Model(), resume.batch(0), plan=folder / "plan.json")
        optimizer = torch.optim.AdamW(parallel.parameters())
        first = parallel.load_checkpoint(folder / "checkpoint", optimizer)["step"]
        return resume.train(parallel, optimizer, range(first, 7)), parallel.full_state_dict().get("calls")

    losses, calls = ranks(4).run(go_on)[0]
    assert losses == pytest.approx(json.loads((folder / "losses.json").read_bytes()), rel=1e-5)
    assert calls == (3 * 2 + 4 if "6a7c203" in folder.name else 7)  # that release counted each microbatch


def test_a_checkpoint_without_frozen_parameters_leaves_those_as_they_are(ranks, tmp_path):
    def case():
        pair = Pair(adapter.model, X, sp.Layout(pp=2, microbatches=1), loss_fn=loss_fn)
        loss_fn(pair.reference(X), None).backward()
        torch.optim.AdamW(pair.reference.parameters(), 0.1).step()
        pair.parallel.load_checkpoint(Path(__file__).parent / "checkpoint-3" / "checkpoint")
        pair.assert_same_weights()
        pair.parallel.save_checkpoint(tmp_path, frozen=False)
        with pytest.raises(sp.InputError, match=r"0\.weight is missing"):
            sp.parallelize(model(), X, loss_fn=loss_fn).load_checkpoint(tmp_path)

    ranks(2).run(case)


def test_a_released_plan_goes_with_todays_form_of_its_preset(ranks):
    def case():
        options = {"loss_fn": loss_fn, "plan": Path(__file__).parent / "format-2" / "plan.json"}
        pair = Pair(model, X, cluster=sp.Cluster.preset("h100-sxm", devices_per_node=4), **options)
        assert pair.parallel.plan.mfu is None
        pair.step(X)
        with pytest.raises(sp.PlanMismatch, match="differs from the given one"):
            Pair(model, X, cluster=sp.Cluster.preset("h100-sxm", devices_per_node=4, memory_gib=40), **options)

    ranks(4).run(case)


@pytest.mark.long
def test_a_released_plan_of_a_sparse_model_runs_as_it_did_and_its_checkpoint_loads_under_ep(ranks):
    folder = Path(__file__).parent / "sparse-6a7c203"

    def go_on(**options):
        parallel = sp.parallelize(sparse.model(), sparse.batch(0), **options)
        parallel.load_checkpoint(folder / "checkpoint")
        return sparse.train(parallel)

    def case():
        with pytest.warns(UserWarning, match="rows of a batch interact") as warned:
            as_stored = go_on(plan=folder / "plan.json")
        return len(warned), as_stored, go_on(layout=sp.Layout(pp=1, dp=4, ep=4, microbatches=1), exact_loss=False)

    (warnings, *runs), expected = ranks(4).run(case)[0], json.loads((folder / "losses.json").read_bytes())
    assert warnings == 1 and all(losses == pytest.approx(expected, rel=1e-5) for losses in runs)
