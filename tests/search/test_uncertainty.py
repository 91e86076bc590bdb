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
