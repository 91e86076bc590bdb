"""The choice among plans that are about as fast, and the shortlist."""

import pytest

import stageplan as sp
from stageplan import Cluster, Layout
from stageplan.search.outer import search as outer
from tests.search.test_outer import H100, planner_for


def with_links(cluster, factor):
    links = cluster.intra_node
    faster = {
        "gbytes_per_second": links.gbytes_per_second * factor,
        "latency_microseconds": links.latency_microseconds / factor,
    }
    return cluster.model_copy(update={"intra_node": links.model_copy(update=faster | {"measured": {}})})


def test_among_plans_as_fast_the_one_with_less_traffic_and_memory_wins(monkeypatch):
    planner, layout = planner_for(layers=8, length=8192, rows=32), Layout(dp=4)
    cluster = Cluster.preset("h100-sxm", 2, 2, memory_gib=16, inter_node_gbit=200)
    cautious = planner.search(cluster, layout)
    monkeypatch.setattr(outer, "cautious_seconds", lambda estimate, _: estimate.step_seconds)
    fastest = planner.search(cluster, layout)
    assert fastest.step_seconds < cautious.step_seconds < 1.02 * fastest.step_seconds
    assert cautious.peak_memory_bytes < 0.6 * fastest.peak_memory_bytes
    assert any("faster, with more" in each.reason for each in cautious.alternatives)


def test_where_the_network_is_assumed_a_plan_that_survives_a_slower_one_wins_and_both_times_are_given():
    planner, assumed = planner_for(layers=4, width=2048, length=1024, rows=8), Cluster.preset("l40s", 2, 1)
    given, slower = assumed.model_copy(update={"name": "mine"}), assumed.resized(inter_node_gbit=200 / 3)
    robust, fastest = planner.search(assumed), planner.search(given)
    assert fastest.step_seconds < robust.step_seconds < 1.15 * fastest.step_seconds
    on_slower = [planner.search(slower, plan.layout).step_seconds for plan in (robust, fastest)]
    assert robust.slow_network_step_seconds == pytest.approx(on_slower[0]) and on_slower[0] < 0.97 * on_slower[1]
    for shown in (str(robust), robust.to_html()):
        assert "if the network is up to 3 times slower (67 Gbit/s a node)" in shown
    assert fastest.slow_network_step_seconds is None and "times slower" not in str(fastest)


def test_a_plan_says_what_compiling_would_gain():
    layout = Layout(dp=2, tp=2, zero=3, microbatches=1, recompute="none", split_weights=True)
    plain, compiled = (planner_for(layers=2, compile=each).search(H100, layout) for each in (False, True))
    assert plain.compiled_step_seconds == pytest.approx(compiled.step_seconds, rel=0.01)
    assert f"which is {1 - plain.compiled_step_seconds / plain.step_seconds:.0%} less" in str(plain)
    assert compiled.compiled_step_seconds is None and "compile=True" not in str(compiled)


def test_the_shortlist_begins_with_the_searchs_plan_and_holds_what_a_slower_network_would_want():
    planner, cluster = planner_for(layers=4, width=512, rows=8, length=128), Cluster.preset("cpu", devices_per_node=4)
    truth, believed = with_links(cluster, 0.1), with_links(cluster, 10)
    plans = planner.shortlist(believed)
    assert len(plans) == 4 and plans[0] == planner.search(believed)
    assert len({(str(plan.layout.dp), str(plan.layout.tp), plan.microbatches) for plan in plans}) == 4
    first, *others = (planner.search(truth, plan.layout).step_seconds for plan in plans)
    assert min(others) < first and plans[0].layout.pp == 1 < max(plan.layout.pp for plan in plans)


def test_a_shortlist_keeps_to_the_pins_and_the_memory():
    planner = planner_for(layers=2)
    assert len(planner.shortlist(H100, Layout(dp=4, microbatches=1, zero=3), count=3)) == 1
    assert {plan.layout.pp for plan in planner.shortlist(H100, Layout(pp=2), count=3)} == {2}
    with pytest.raises(sp.InputError, match="count must be a whole number, 1 or more"):
        planner.shortlist(H100, count=0)
