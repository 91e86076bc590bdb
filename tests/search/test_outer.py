"""The outer search: pruning, pins, memory, time limits and awkward counts."""

import dataclasses
import functools
import itertools
import math
import os
import random
import sys
import time
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import stageplan as sp
from stageplan import Cluster, Layout
from stageplan.plan.schedule import SCHEDULES
from stageplan.search.inner import ilp
from stageplan.search.outer import best_first, communicators
from stageplan.search.outer import search as outer
from tests.support.compare import matches
from tests.support.marks import long
from tests.support.models import Tagger, token_loss, tokens

H100 = Cluster.preset("h100-sxm", devices_per_node=4)


def planner_for(layers=4, width=1024, vocabulary=4096, rows=8, length=512, tied=False, **options):
    with torch.device("meta"):
        model, ids = Tagger(vocabulary, layers, width, tied), torch.zeros(rows, length, dtype=torch.long)
    return sp.Planner(model, ids, ids, token_loss, **options)


@pytest.fixture(scope="module")
def planner():
    return planner_for()


@pytest.fixture
def small_communicators(monkeypatch):
    """For GPUs that are scaled down to these models, which one true communicator would fill."""
    for name in ("COMMUNICATOR_BYTES", "ALL_TO_ALL_BYTES"):
        monkeypatch.setattr(communicators, name, getattr(communicators, name) // 1000)


@pytest.mark.parametrize(
    ("cluster", "tied"),
    [
        (Cluster.preset("h100-sxm", 2, 2, inter_node_gbit=10), False),
        (Cluster.preset("h100-sxm", 1, 4, memory_gib=0.19), True),
        (Cluster.preset("cpu", 1, 2), False),
    ],
    ids=["slow network", "little memory", "cpu"],
)
@pytest.mark.usefixtures("small_communicators")
def test_the_pruned_search_equals_the_unpruned_one(cluster, tied, monkeypatch):
    example = planner_for(layers=3, rows=4, tied=tied)._example
    estimated, estimate = [], best_first.BestFirst._estimate

    def recording(search, entry):
        estimate(search, entry)
        estimated.append((entry.seconds, search._bounds.rough_seconds(entry.candidate), search.losers[-1]))

    monkeypatch.setattr(best_first.BestFirst, "_estimate", recording)
    pruned = outer.search(example.context(cluster, Layout()), example.subject)
    estimated_when_pruning = len(estimated)
    full = outer.search(example.context(cluster, Layout()), example.subject, prune=False)

    assert (pruned.layout, pruned.stages, pruned.step_seconds) == (full.layout, full.stages, full.step_seconds)
    assert estimated_when_pruning < len(estimated) - estimated_when_pruning
    fitting = [each for each in estimated if each[2].memory_bytes <= cluster.usable_memory_bytes]
    for bound_seconds, rough_seconds, found in fitting:
        assert max(rough_seconds, bound_seconds) <= found.seconds * (1 + 1e-9), found.candidate


@pytest.mark.usefixtures("small_communicators")
@pytest.mark.long
def test_trusting_how_loose_the_bounds_are_saves_estimates_and_keeps_the_plan(monkeypatch):
    planner, found = planner_for(layers=8, rows=16, length=2048), {}
    cluster = Cluster.preset("h100-sxm", 2, 2, memory_gib=0.8, inter_node_gbit=10)
    for exact in (2, math.inf):
        monkeypatch.setattr(best_first, "_EXACT_ESTIMATES", exact)
        estimate = best_first.BestFirst._estimate
        with mock.patch.object(best_first.BestFirst, "_estimate", autospec=True, side_effect=estimate) as calls:
            found[exact] = planner.search(cluster).step_seconds, calls.call_count
    assert found[2][0] == found[math.inf][0] and found[2][1] < found[math.inf][1]


def test_the_result_does_not_depend_on_threads(planner, monkeypatch):
    expected, solve = planner.search(H100, Layout(pp=2, tp=2)), ilp._Model.solve
    monkeypatch.setattr(ilp._Model, "solve", lambda *args: time.sleep(random.random() / 20) or solve(*args))
    for threads in (1, 8):
        monkeypatch.setattr(os, "cpu_count", lambda threads=threads: threads)
        assert planner.search(H100, Layout(pp=2, tp=2)) == expected


def test_alternatives_say_why_each_other_schedule_lost():
    plan = planner_for(layers=8, length=4096).search(H100, Layout(pp=2))
    assert {plan.layout.schedule, *(other.layout.schedule for other in plan.alternatives)} == set(SCHEDULES)
    faster = {
        other.layout.schedule: other.step_seconds
        for other in plan.alternatives
        if other.step_seconds < plan.step_seconds
    }
    assert set(faster) <= {"custom"} and all(1.01 * each > plan.step_seconds for each in faster.values())
    assert any(other.reason.endswith(" idle time") for other in plan.alternatives)


def test_a_long_search_shows_progress_on_a_terminal_only(planner, monkeypatch, capsys):
    monkeypatch.setattr(outer, "status", functools.partial(outer.status, quiet_seconds=0))
    for is_terminal in (False, True):
        monkeypatch.setattr(sys.stderr, "isatty", lambda is_terminal=is_terminal: is_terminal)
        monkeypatch.setenv("TERM", "xterm")
        planner.search(H100, Layout(pp=2, tp=1))
        out, err = capsys.readouterr()
        assert ("Searching" in err, out) == (is_terminal, "")


def test_a_plans_layout_gives_the_plan_again(planner):
    plan = planner.search(Cluster.preset("h100-sxm", 2, 2, inter_node_gbit=1))
    assert plan.layout.pp == 2  # only activations cross the slow network
    assert planner.search(plan.cluster, plan.layout).stages == plan.stages


@pytest.mark.usefixtures("small_communicators")
def test_less_memory_costs_time_and_recomputes_only_what_it_must():
    planner, layout = planner_for(layers=8, length=8192, vocabulary=64), Layout(dp=4, microbatches=1, zero=3)
    roomy = planner.search(H100, layout)
    tight = planner.search(
        Cluster.preset("h100-sxm", 1, 4, memory_gib=0.8 * roomy.peak_memory_bytes / 2**30 / 0.9), layout
    )
    assert tight.peak_memory_bytes <= tight.cluster.usable_memory_bytes < roomy.peak_memory_bytes
    assert tight.step_seconds > roomy.step_seconds
    assert (roomy.layout.recompute, tight.layout.recompute) == ("none", None)


@pytest.mark.long
def test_a_budget_below_one_layer_gives_the_least_that_would_do():
    planner = planner_for(layers=2, rows=2)
    with pytest.raises(
        sp.NoPlanFits, match=r"least that would do is \d.* GiB.*offload='state'.*holds: .*NCCL"
    ) as caught:
        planner.search(Cluster.preset("h100-sxm", 1, 2, memory_gib=0.001))
    least_gib = caught.value.least_memory_bytes / 2**30
    assert planner.search(Cluster.preset("h100-sxm", 1, 2, memory_gib=least_gib))
    with pytest.raises(sp.NoPlanFits):
        planner.search(Cluster.preset("h100-sxm", 1, 2, memory_gib=0.99 * least_gib))


@pytest.mark.parametrize(
    ("pins", "message"),
    [
        ({"pp": 3}, "4 devices"),
        ({"pp": 2, "dp": 2, "tp": 2}, "4 devices"),
        ({"tp": 8}, "4 devices"),
        ({"pp": 4, "tp": [1, 2]}, "pp means 4, but tp means 2"),
        ({"pp": 4, "cuts": ["head"]}, "cuts means 2"),
        ({"pp": 4, "microbatches": 2, "schedule": "1f1b"}, "1f1b needs a microbatch for each"),
        ({"microbatches": 16}, "more than the batch's 8 rows"),
        ({"cuts": ["layers.9"]}, "'layers.9', which is not a module"),
        ({"cuts": ["layers.2", "layers.1", "head"]}, "in the order in which they run"),
        ({"cuts": ["embedding"]}, "each with work before it"),
        ({"shard": {"*.wieght": 0}}, "matches no parameter"),
        ({"shard": {"*.bias": 1}}, "dimension 1 of layers.0.norm.bias"),
        ({"schedule": "1F2B"}, "one of '1f1b', 'gpipe'"),
        ({"schedule": "zbv", "chunks": 3}, "zbv needs chunks=2"),
        ({"schedule": "gpipe", "chunks": 2}, "gpipe needs chunks=1"),
        ({"pp": 2, "schedule": "dualpipe-v", "microbatches": 2}, "a microbatch for each of the 4 stages"),
        ({"pp": 2, "schedule": "interleaved-1f1b", "chunks": 2, "microbatches": 5}, "use a multiple of pp"),
        ({"pp": 2, "chunks": 2, "cuts": ["head"]}, "cuts means 2 stages"),
        ({"dp": 4, "shard_group": 3}, "shard_group must divide dp"),
        ({"zero": 0, "shard_group": 2}, "zero=0 replicates"),
        ({"zero": 4}, "Layout.zero"),
        ({"pp": 0}, "positive whole number"),
        ({"cuts": "head"}, "list of module names"),
    ],
    ids=str,
)
def test_contradictory_pins(planner, pins, message):
    with pytest.raises(sp.LayoutError, match=message):
        planner.search(H100, Layout(**pins))


def test_pins_that_contradict_the_model():
    with pytest.raises(sp.LayoutError, match="tied weight"):
        planner_for(tied=True).search(H100, Layout(tp=[1, 2]))
    with pytest.raises(sp.LayoutError, match="at most 4 stages"):
        planner_for(layers=1).search(Cluster.preset("cpu"), Layout(pp=8))
    with pytest.raises(sp.LayoutError, match="3 does not go round 4 ranks"):
        planner_for(vocabulary=3).search(H100, Layout(tp=4, shard={"head.weight": 0}))


def test_pinned_cuts_may_fall_inside_a_block_and_pinned_shards_may_differ_between_equal_ones(planner):
    plan = planner.search(H100, Layout(cuts=["layers.1.down"], tp=2, shard={"layers.2.up.weight": 1, "*.up.weight": 0}))
    assert plan.layout.cuts == ["layers.1.down"]
    assert "layers.1.up.weight" in plan.stages[0].parameters
    assert [plan.stages[1].parameters[f"layers.{n}.up.weight"] for n in (2, 3)] == [1, 0]


def test_cuts_count_the_head():
    plan = planner_for(layers=8, vocabulary=16384).search(
        Cluster.preset("h100-sxm", 1, 2), Layout(pp=2, chunks=1, microbatches=8)
    )
    first, second = (sum(block.name.startswith("layers") for block in stage.blocks) for stage in plan.stages)
    assert first > second


@pytest.mark.parametrize(("time_limit", "is_enough"), [(0, False), (1, False), (10**4, True)])
def test_a_plan_is_proven_best_and_cached_only_if_the_time_limit_is_enough(
    tmp_path, monkeypatch, time_limit, is_enough
):
    planner, cluster = planner_for(layers=2), H100
    clock = itertools.count(step=1 / 3)
    for module in (best_first, outer):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    plan = planner.search(cluster, time_limit=time_limit, cache=tmp_path)
    assert plan.proven_best == is_enough
    assert ("not proven best" not in str(plan)) == is_enough
    assert len(list(tmp_path.iterdir())) == is_enough
    assert plan.peak_memory_bytes <= cluster.usable_memory_bytes
    assert plan == planner.search(cluster) if is_enough else plan.step_seconds >= planner.search(cluster).step_seconds


@pytest.mark.parametrize(
    ("devices", "layout"),
    [
        long(4, Layout(pp=4)),
        (3, None),
        long(6, None),
        long(6, Layout(pp=2, tp=3, split_weights=True)),
        long(4, Layout(pp=4, microbatches=2)),
    ],
    ids=str,
)
def test_awkward_counts_use_every_device_and_hold_each_parameter_once(ranks, devices, layout):
    ids, labels = tokens(vocabulary=16).values()
    plan = ranks(devices).run(matches, lambda: Tagger(layers=7), ids, layout, target=labels, loss_fn=token_loss)[0]
    assert [rank for stage in plan.stages[: plan.layout.pp] for rank in stage.ranks] == list(range(devices))
    held = Counter(name for stage in plan.stages for name in stage.parameters)
    assert held == Counter(name for name, _ in Tagger(layers=7).named_parameters())
    assert all(stage.parameters for stage in plan.stages)


@pytest.mark.usefixtures("small_communicators")
def test_cuts_count_a_tied_weight_in_both_of_its_stages():
    planner = planner_for(layers=12, vocabulary=16_384, length=128, tied=True)
    layout = Layout(pp=4, schedule="1f1b", microbatches=8, recompute="full")
    by_hand = planner.search(H100, dataclasses.replace(layout, cuts=["layers.2", "layers.6", "layers.10"]))
    needed_gib = by_hand.peak_memory_bytes / H100.device.usable_share / 2**30
    plan = planner.search(Cluster.preset("h100-sxm", devices_per_node=4, memory_gib=needed_gib), layout)
    assert plan.peak_memory_bytes <= by_hand.peak_memory_bytes


@pytest.mark.usefixtures("small_communicators")
def test_cuts_move_again_to_leave_room_for_the_logits():
    planner = planner_for(layers=12, vocabulary=8192, length=4096)
    layout = Layout(pp=4, schedule="1f1b", microbatches=8)
    by_hand = dataclasses.replace(layout, cuts=["layers.3", "layers.7", "layers.10"])
    cluster = Cluster.preset("h100-sxm", devices_per_node=4, memory_gib=1)
    assert planner.search(cluster, layout).step_seconds <= planner.search(cluster, by_hand).step_seconds


def least_gib(planner, cluster, layout):
    with pytest.raises(sp.NoPlanFits) as raised:
        planner.search(cluster.resized(memory_gib=1e-4), layout)
    return raised.value.least_memory_bytes / 2**30


@pytest.mark.usefixtures("small_communicators")
def test_megatrons_split_competes_on_memory():
    """The free drafts gather weights, and that workspace makes them need a ninth more."""
    planner, cluster = planner_for(layers=1, width=512, rows=2, length=4096), Cluster.preset("h100-sxm")
    cluster = cluster.resized(memory_gib=least_gib(planner, cluster, Layout(tp=8, split_weights=True)))
    plan = planner.search(cluster, Layout(tp=8))
    assert not plan.layout.split_weights
    assert planner.search(cluster, plan.layout).stages == plan.stages


def test_a_weight_is_gathered_where_its_pinned_bias_cannot_join_partial_sums():
    shard = {"layers.0.up.weight": 1, "layers.0.up.bias": 0}
    planner = sp.Planner(Tagger(layers=1), torch.ones(4, 4).long(), loss_fn=lambda logits, _: logits.square().mean())
    (stage,) = planner.search(H100, Layout(tp=4, split_weights=True, shard=shard)).stages
    assert shard.items() <= stage.parameters.items()


@pytest.mark.long
@pytest.mark.usefixtures("small_communicators")
def test_megatrons_split_competes_on_speed():
    """The free drafts fit here too, but take half as long again."""
    planner, cluster = planner_for(layers=2, vocabulary=256, rows=4, length=256), Cluster.preset("l40s", 1, 4)
    pinned = Layout(tp=4, split_weights=True)
    cluster = cluster.resized(memory_gib=1.3 * least_gib(planner, cluster, pinned))
    assert planner.search(cluster, Layout(tp=4)).step_seconds <= planner.search(cluster, pinned).step_seconds


def test_arguments_of_a_near_kind(planner, tmp_path):
    planner.search(H100, Layout(tp=1, split_weights=None)).save(tmp_path / "plan.json")
    plan = sp.Plan.load(tmp_path / "plan.json")
    for path in (tmp_path, tmp_path / "plan.json" / "plan.json"):
        with pytest.raises(sp.InputError, match="Cannot write the plan file"):
            plan.save(path)
    with pytest.raises(sp.InputError, match="cache must be"):
        planner.search(H100, cache=True)
    with pytest.raises(sp.LayoutError, match=r"Layout\.zero"):
        Layout(zero=3.0)
    with pytest.raises(sp.LayoutError, match="which would be 1 or 2 or 4"):
        planner.search(H100, Layout(shard_group=3))
