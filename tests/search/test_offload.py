"""When the search offloads, and what it says where the host is too small."""

import pytest
import torch
import transformers
from torch.distributed.fsdp import MixedPrecisionPolicy

import stageplan as sp
from tests.support.models import Tagger, token_loss, tokens

GIB = 2**30


@pytest.fixture(scope="module")
def planner():
    """Its state takes 4 GiB."""
    with torch.device("meta"):
        model = Tagger(layers=16, width=2048)
    return sp.Planner(model, *tokens(8, 256, vocabulary=16).values(), token_loss)


def one_gpu(memory_gib, host_gib=64):
    return sp.Cluster.preset("rtx-4090", 1, 1, memory_gib).with_host_memory(host_gib)


def test_it_offloads_only_what_does_not_fit(planner, tmp_path):
    roomy, tight = planner.search(one_gpu(24)), planner.search(one_gpu(3))
    assert (roomy.layout.offload, roomy.host_bytes, tight.layout.offload) == ("none", 0, "state")
    assert 4 * GIB < tight.host_bytes < 5 * GIB and tight.step_seconds > roomy.step_seconds
    assert "offload state" in str(tight) and "of each host's memory" in tight.to_html().replace("&#39;", "'")
    tight.save(tmp_path / "plan.json")
    assert sp.Plan.load(tmp_path / "plan.json") == tight


def test_it_never_takes_more_than_the_host_has(planner):
    with pytest.raises(sp.NoPlanFits, match="hosts with room for over 4") as raised:
        planner.search(one_gpu(3, host_gib=4), time_limit=60)
    assert planner.search(one_gpu(raised.value.least_memory_bytes / GIB, host_gib=4)).host_bytes < 4 * GIB
    with pytest.raises(
        sp.NoPlanFits, match=r"offload='state' fits in the 3\.6.* that a host has to spare.* 2 nodes, the"
    ):
        planner.search(one_gpu(24, host_gib=4), sp.Layout(offload="state"))


def test_a_pin_needs_a_host_unless_the_ranks_are_cpus(planner):
    with pytest.raises(sp.LayoutError, match=r"Add a table \[host\]"):
        planner.search(one_gpu(24).model_copy(update={"host": None}), sp.Layout(offload="all"))
    plan = planner.search(sp.Cluster.preset("cpu", 1, 1), sp.Layout(offload="all"))
    assert (plan.layout.offload, plan.layout.recompute, plan.host_bytes) == ("all", "none", 0)
    assert plan.peak_memory_bytes > 4 * GIB


@pytest.mark.long
def test_undivided_experts_keep_their_sharding_when_offloading_is_tried():
    with torch.device("meta"):
        model = transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(num_hidden_layers=1, vocab_size=1024))
    planner = sp.Planner(model, tokens(8, 4096), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    plan = planner.search(sp.Cluster.preset("h100-sxm", 1, 2, memory_gib=7), sp.Layout(pp=1, ep=1))
    assert plan.layout.offload != "none"
