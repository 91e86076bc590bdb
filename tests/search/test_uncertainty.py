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


def test_among_plans_as_fast_the_one_with_less_traffic_wins(monkeypatch):
    planner, layout = planner_for(layers=8, length=8192, rows=32), Layout(dp=4, microbatches=8)
    device = H100.device.model_copy(update={"overlap": 1.0, "tflops_32_bit": 700})
    cluster = H100.model_copy(update={"device": device})
    cautious = planner.search(cluster, layout)
    monkeypatch.setattr(outer, "cautious_seconds", lambda estimate, _: estimate.step_seconds)
    fastest = planner.search(cluster, layout)
    assert (fastest.layout.zero, cautious.layout.zero) == (2, 1)
    assert fastest.step_seconds < cautious.step_seconds < 1.02 * fastest.step_seconds
    assert any(each.reason.endswith("faster, with more traffic") for each in cautious.alternatives)


def test_the_shortlist_begins_with_the_searchs_plan_and_holds_what_a_slower_network_would_want():
    planner, cluster = planner_for(layers=4, width=256, rows=16, length=64), Cluster.preset("cpu", devices_per_node=4)
    truth, believed = with_links(cluster, 0.1), with_links(cluster, 10)
    plans = planner.shortlist(believed)
    assert len(plans) == 4 and plans[0] == planner.search(believed)
    assert len({(str(plan.layout.dp), str(plan.layout.tp), plan.microbatches) for plan in plans}) == 4
    first, *others = (planner.search(truth, plan.layout).step_seconds for plan in plans)
    assert min(others) < 0.8 * first


def test_a_shortlist_keeps_to_the_pins_and_the_memory():
    planner = planner_for(layers=2)
    assert len(planner.shortlist(H100, Layout(dp=4, microbatches=1, zero=3), count=3)) == 1
    assert {plan.layout.pp for plan in planner.shortlist(H100, Layout(pp=2), count=3)} == {2}
    with pytest.raises(sp.InputError, match="count must be a whole number, 1 or more"):
        planner.shortlist(H100, count=0)
