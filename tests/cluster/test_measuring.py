"""Without a cluster, a job times what is in doubt, and plans for that."""

import os
import time
from unittest import mock

import pytest
import torch
from torch import nn

import stageplan as sp
from stageplan.api import running_cluster
from stageplan.runtime.measuring import calibration
from stageplan.runtime.measuring.stragglers import slow_devices, slow_links
from tests.support.models import randn


def planned(**options):
    return sp.parallelize(nn.Linear(8, 8), randn(4, 8), loss_fn=lambda y, _: y.sum(), **options)


def test_two_hosts_are_measured_once_for_a_week_and_without_a_trace(ranks, tmp_path):
    def case():
        def plan_and_whether_it_measured(**options):
            with mock.patch.object(running_cluster, "measure_briefly", wraps=calibration.measure_briefly) as spy:
                return planned(**options), spy.called

        with (
            mock.patch.dict(os.environ, LOCAL_WORLD_SIZE="1"),
            mock.patch.object(calibration, "_SHORT_SECONDS_EACH", 0),
        ):
            state = torch.get_rng_state()
            with torch.no_grad():
                cluster = running_cluster.running_cluster(job := running_cluster.Job(60), None, None, tmp_path)
            job.close()
            assert torch.equal(state, torch.get_rng_state()) and cluster.measured[0] == "inter_node"
            first, has_measured = plan_and_whether_it_measured(cache=tmp_path)
            assert not has_measured and first.plan.cluster == cluster and "measured: the network" in str(first.plan)
            assert plan_and_whether_it_measured()[0].plan.cluster.inter_node == cluster.inter_node  # the open model's
            entry = running_cluster.MeasuredEntry(tmp_path, sp.Cluster.detect())
            with mock.patch("time.time", return_value=time.time() + 8 * 24 * 3600):
                assert entry.read() is None
        return cluster

    first, second = ranks(2).run(case)
    assert first == second and set(first.inter_node.measured) >= {"all-reduce", "all-gather"}
    assert not first.resized(inter_node_gbit=1e4).inter_node.measured


@pytest.mark.parametrize(
    ("cluster", "parts"),
    [
        (sp.Cluster.preset("cpu", 1, 4), []),
        (sp.Cluster.preset("cpu", 2, 2), ["inter_node", "intra_node", "device"]),
        (sp.Cluster.preset("h100-sxm", 1), []),
        (sp.Cluster.preset("h100-sxm", 4), ["inter_node"]),
        (sp.Cluster.preset("gb200", 32), ["inter_node", "domain"]),
        (sp.Cluster.preset("l40s", 1), ["intra_node"]),
        (sp.Cluster.preset("h100-sxm", 1).model_copy(update={"name": "H100 PCIe"}), ["intra_node", "device"]),
        (sp.Cluster.preset("l40s", 1, 1).model_copy(update={"name": "T4"}), []),
    ],
)
def test_what_is_in_doubt(cluster, parts):
    assert running_cluster._in_doubt(cluster) == parts


@pytest.mark.parametrize(
    ("pins", "is_fixed"),
    [
        ({"dp": 4, "zero": 3, "microbatches": 1}, True),
        ({"pp": 2, "dp": 2, "zero": 0, "microbatches": 2, "schedule": "1f1b", "cuts": ["a"]}, True),
        ({"dp": 4, "microbatches": 1}, False),
        ({"pp": 1, "tp": 4, "zero": 0, "microbatches": 1}, False),
        ({"pp": 2, "dp": 2, "zero": 0, "microbatches": 2, "schedule": "1f1b"}, False),
    ],
)
def test_pins_that_leave_no_choice(pins, is_fixed):
    assert running_cluster._leaves_no_choice(sp.Layout(**pins), 4) == is_fixed


def test_what_is_far_slower_than_the_rest_is_named():
    nodes, ring = list("abcde"), dict.fromkeys([(0, 1), (1, 2), (2, 3), (3, 4), (0, 4)], 50.0)
    assert not [*slow_links(ring | {(1, 2): 30}, nodes), *slow_devices([1, 1.2, 1], nodes)]
    (link,) = slow_links(ring | {(1, 2): 5}, nodes)
    (node,) = slow_links(ring | {(1, 2): 5, (2, 3): 5}, nodes)
    (device,) = slow_devices([1, 2, 1], nodes)
    assert (
        "rank 1 on b and rank 2 on c carries 40 Gbit/s" in link and "network of c" in node and "rank 1 on b" in device
    )


@pytest.mark.long
def test_the_short_form_covers_a_domain_and_an_odd_ring(ranks):
    def case(nodes, domain):
        base = sp.Cluster.preset("cpu", nodes, 1).model_copy(update={"domain": domain})
        return calibration.measure_briefly(running_cluster.Job(60), base, base.parts[:-1])

    domain = sp.Cluster.preset("gb200").domain.model_copy(update={"nodes": 2})
    found = ranks(4).run(case, 4, domain)[0]
    assert found.measured == ("inter_node", "domain") and found.domain.nodes == 2 and found.domain != domain
    assert "send" in ranks(3).run(case, 3, None)[0].inter_node.measured
