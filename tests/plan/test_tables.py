"""Tables of passes: the named ones, what is refused, the buffers that they need, and those that the search makes."""

import dataclasses
import itertools
import random
from types import SimpleNamespace

import pytest
import torch
from torch.distributed import pipelining

import stageplan as sp
from stageplan.plan.named_orders import passes_of
from stageplan.plan.schedule import NAMED, Schedule
from stageplan.plan.table import Table, gradients_taken, most_buffers
from stageplan.plan.timeline import Timeline
from tests.support import forcing
from tests.support.models import Tagger, token_loss

TORCHS = {
    "interleaved-1f1b": pipelining.ScheduleInterleaved1F1B,
    "looped-bfs": pipelining.ScheduleLoopedBFS,
    "interleaved-zero-bubble": pipelining.ScheduleInterleavedZeroBubble,
    "zbv": pipelining.ScheduleZBVZeroBubble,
    "dualpipe-v": pipelining.ScheduleDualPipeV,
}


def with_any_counts(name):
    every = itertools.product(range(1, 12), range(1, 5), range(1, 4))
    return [schedule for counts in every if not (schedule := Schedule(name, *counts)).objection()]


@pytest.mark.parametrize("name", TORCHS)
def test_a_named_order_is_torchs(name):
    """But for which of its two chunks' weights ZB-V takes first at the end."""
    for schedule in with_any_counts(name):
        counts = SimpleNamespace(
            pp_group_size=schedule.submeshes,
            n_local_stages=schedule.chunks,
            num_stages=schedule.stages,
            microbatches_per_round=schedule.microbatches // max(1, schedule.microbatches // schedule.submeshes),
            _n_microbatches=schedule.microbatches,
            _stages=range(schedule.chunks),
        )
        for submesh in range(schedule.submeshes):
            actions = filter(None, TORCHS[name]._calculate_single_rank_operations(counts, submesh))
            theirs = [(a.stage_index, a.computation_type.value) for each in actions for a in each.sub_actions or [each]]
            both = theirs, [action[:2] for action in passes_of(schedule, submesh)]
            theirs, ours = ([each for each in own if (name, each[1]) != ("zbv", "W")] for own in both)
            assert ours == theirs


@pytest.mark.parametrize("name", NAMED)
def test_a_named_order_is_a_table_for_any_count_of_microbatches(name):
    for named in with_any_counts(name):
        custom = dataclasses.replace(named, name="custom", table=Table.of(Timeline(named).order, named.is_v_shaped))
        assert custom.holds_all >= named.holds_all
        assert [custom.with_microbatches(count).objection() for count in (1, named.microbatches, 13)] == [None] * 3


@pytest.mark.parametrize("name", NAMED)
def test_the_fullest_moments_are_found_from_fewer_microbatches(name):
    for counts in itertools.product([24, 30], [1, 2, 3, 5], [1, 2, 3]):
        if not (schedule := Schedule(name, *counts)).objection():
            timeline = Timeline(schedule)
            for short, actions in zip(timeline._shortened.actions, timeline.actions):
                assert timeline._states(short) == timeline._states(actions)


@pytest.mark.parametrize(
    ("passes", "cause"),
    [
        ("0F0 1F0 0B0 1B0", "0B0 out of turn"),
        ("1F0 0F0 1B0 0B0", "1F0 out of turn"),
        ("0F0 1F0 1B0 1W0 0B0", "1W0 out of turn"),
        ("0F0 0F1 1F0 1B0 0B0", "0F1 out of turn"),
        ("0F0 1F0 1I0 0B0", "does not finish"),
        ("0F0 2F0", "a stage 2"),
        ("", "does not finish"),
    ],
)
def test_a_table_that_cannot_run_is_refused(passes, cause):
    assert cause in Table(passes).objection(2, 1)


def test_buffers_follow_what_is_in_flight_and_not_the_microbatches():
    few, many = (Timeline(Schedule("zbv", count, 4, 2)).buffers for count in (16, 256))
    assert few.tolist() == many.tolist() and many.max() == 2 * 4 + 1
    assert most_buffers(Table("0F0 0F1 1F0 1B0 0B0 0F2 1F1 1B1 1F2 1B2 0B1 0B2").order, 2) == ([0, 3], [2, 0])


def test_a_gradient_is_freed_only_after_its_receiver_has_used_it():
    for seed in range(20):
        order = forcing.random_order(random.Random(seed), 3, 6, splits=True)
        places = {(stage, kind == "F", number): at for at, (stage, kind, number) in enumerate(order) if kind != "W"}
        taken = list(gradients_taken(order, 1))
        assert all(places[1, False, each] < places[1, True, at] for at, own in enumerate(taken) for each in own)
        assert sum(map(len, taken)) == sum(places[1, False, each] < places[1, True, 5] for each in range(6))


@pytest.fixture(scope="module")
def planner():
    with torch.device("meta"):
        model, ids = Tagger(24_000, 9, 2048, tied=False), torch.zeros(8, 4096, dtype=torch.long)
    return sp.Planner(model, ids, ids, token_loss)


def test_a_custom_schedule_beats_the_named_ones_and_is_stored(planner, tmp_path):
    cluster, pins = sp.Cluster.preset("h100-sxm", 1, 4), {"pp": 4, "microbatches": 8, "chunks": 1}
    custom, *named = (planner.search(cluster, sp.Layout(schedule=name, **pins)) for name in ("custom", "1f1b", "gpipe"))
    assert custom.step_seconds < 0.95 * min(each.step_seconds for each in named)
    assert planner.search(cluster, sp.Layout(**pins)).layout.schedule == "custom"
    assert "under custom" in str(custom) and "microbatch 7" in custom.to_html()

    custom.save(path := tmp_path / "plan.json")
    assert sp.Plan.load(path) == custom
    path.write_text(path.read_text().replace("0F0 ", "", 1))
    with pytest.raises(sp.InputError, match="out of turn"):
        sp.Plan.load(path)


def test_a_custom_schedule_keeps_to_the_memory_of_a_named_one(planner):
    cluster, pins = sp.Cluster.preset("h100-sxm", 1, 4), {"pp": 4, "microbatches": 8, "recompute": "none"}
    needed = planner.search(cluster, sp.Layout(schedule="1f1b", **pins)).peak_memory_bytes
    tight = cluster.resized(memory_gib=(needed + 3e9) / cluster.device.usable_share / 2**30)
    custom, named = (planner.search(tight, sp.Layout(schedule=name, **pins)) for name in ("custom", "1f1b"))
    assert custom.step_seconds < named.step_seconds and custom.peak_memory_bytes <= tight.usable_memory_bytes
