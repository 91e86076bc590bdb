"""`stageplan check` passes where gradients are right, and fails where they are wrong or a rank hangs."""

import contextlib
import os
import re
import sys
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import stageplan as sp
from stageplan.cli import check, check_models
from stageplan.plan.schedule import SCHEDULES
from stageplan.regions.attention import fused
from stageplan.regions.attention.bands import OPEN
from stageplan.regions.experts import products
from stageplan.regions.head import kernel as head_kernel
from stageplan.runtime.state.gradients import GradientSums
from stageplan.torch_internals import local
from tests.support.command import stageplan
from tests.support.marks import long
from tests.support.models import llama
from tests.support.processes import TORCHRUN, run

KINDS = "layouts", "expert_layouts", "flash_layouts", "grouped_layouts"


def checking(endings, *arguments, kinds=KINDS[:2]):
    """With only the layouts of those kinds whose names end so."""

    def chosen(kind):
        layouts = getattr(check, kind)(dist.get_world_size()) if kind in kinds else {}
        return lambda _: {name: layout for name, layout in layouts.items() if name.endswith(endings)}

    with mock.patch.multiple(check, **{kind: chosen(kind) for kind in KINDS}):
        return stageplan("check", *arguments)


@pytest.mark.parametrize("count", [1, 2, 3, 4, 5, 6, 8, 16])
def test_the_layouts_cover_all_that_the_ranks_allow(count):
    layouts = check.layouts(count).values()
    assert all(count % (layout.pp * layout.cp * layout.tp) == 0 for layout in layouts)
    assert {layout.zero for layout in layouts} == ({0, 1, 2, 3} if count > 1 else {0})
    if count not in (1, 5):
        assert {layout.schedule for layout in layouts if layout.pp > 1} == set(SCHEDULES)
        assert any(layout.tp > 1 for layout in layouts) and any(layout.cp > 1 for layout in layouts)


def test_its_own_untraceable_model_has_an_eager_region():
    subject = check_models.with_eager_region(3)
    plan = sp.Planner(subject.model, subject.inputs).search(sp.Cluster.preset("cpu", devices_per_node=1))
    assert [region.name for region in plan.eager] == ["chosen"]


def test_it_fails_where_one_ranks_gradient_is_slightly_wrong(ranks):
    finish = GradientSums.finish

    def spoil(sums):
        finish(sums)
        held = sums._parameters.held.get("layers.3.down.weight")
        if dist.get_rank() == 1 and held and held.unit:
            local(held.parameter.grad).mul_(1.001)

    def case():
        with mock.patch.object(GradientSums, "finish", spoil):
            return checking(("ZeRO-0", "ZeRO-2"))

    (status, text), other = ranks(2).run(case)
    assert (status, other) == (1, (1, ""))
    assert f"torch {torch.__version__}, gloo" in text and "ranks: 2; hosts: 1; devices: CPU" in text
    assert re.search(r"ZeRO-0 .* ok\n.*ZeRO-2 .* DIFFERS in the gradient of layers.3.down.weight .* on rank 1\n", text)
    assert re.search(r"experts .*tp 2, ep 2, ZeRO-0 .* ok", text)
    assert text.endswith("2 of 3 match one process, to 1e-04 in float32.\n")


@pytest.mark.long
def test_the_other_kernels_are_checked_too(ranks):
    def case():
        with mock.patch.object(
            head_kernel, "_add_product", lambda total, left, right: total.addmm_(left, right, alpha=1.01)
        ):
            return checking(("dp 2 × tp 1, ZeRO-3", "ZeRO-1, keep-attention, other kernels"))

    assert re.search(r"ZeRO-3 .* ok\n.*other kernels .* DIFFERS", ranks(2).run(case)[0][1])


def as_on_a_gpu(fault):
    """Notes whether an H100 would take its kernels for the tensors that come. Returns that, and what is printed."""
    taken, forward, times = {"flash": [], "grouped": []}, fused.forward, products.Groups.times

    def flash(bands, scale, inputs, *results):
        taken["flash"].append(fused.has_kernel(False, inputs[0].itemsize, inputs[0].shape[-1]))
        forward(bands, scale, inputs, *results)

    def grouped(groups, rows, stack, out=None):
        with mock.patch.object(products, "has_grouped_kernel", lambda _: True):
            taken["grouped"].append(products.has_one_kernel(stack))
        return times(groups, rows, stack, out)

    with mock.patch.object(fused, "forward", flash), mock.patch.object(products.Groups, "times", grouped), fault():
        return taken, *checking(("ZeRO-0", "ZeRO-3"), kinds=KINDS[2:])


def a_key_too_few():
    calls = fused._cpu_calls

    def narrowed(queries, keys, left, right, dtype):
        for call in calls(queries, keys, left, right, dtype):
            if left != OPEN:
                call.mask.diagonal().fill_(-torch.inf)
            yield call

    return mock.patch.object(fused, "_cpu_calls", narrowed)


def a_token_at_the_next_expert():
    init = products.Groups.__init__

    def shifted(groups, counts, device):
        init(groups, torch.cat([counts[:1] - 1, counts[1:2] + 1, counts[2:]]) if counts[0] else counts, device)

    return mock.patch.object(products.Groups, "__init__", shifted)


@pytest.mark.long
@pytest.mark.parametrize(
    ("fault", "verdicts"),
    [
        (contextlib.nullcontext, ["ok", "ok"]),
        long(a_key_too_few, ["DIFFERS", "ok"]),
        long(a_token_at_the_next_expert, ["ok", "DIFFERS"]),
    ],
)
def test_bfloat16_reaches_a_gpus_kernels_and_shows_a_small_fault_in_them(ranks, fault, verdicts):
    taken, status, text = ranks(1).run(as_on_a_gpu, fault)[0]
    assert status == ("DIFFERS" in verdicts), text
    assert {name: set(answers) for name, answers in taken.items()} == {"flash": {True}, "grouped": {True}}
    assert re.findall(r"bfloat16 .* allowed  (\w+)", text) == verdicts


@pytest.mark.long
def test_it_checks_a_model_from_its_config(ranks, tmp_path):
    llama(1, attention_dropout=0.5).config.save_pretrained(tmp_path)
    status, text = ranks(2).run(checking, ("selective recomputation",), tmp_path, "--seq-len", 8)[0]
    assert status == 0 and re.search(r"LlamaForCausalLM +pp 1 × dp 1 × tp 2.* ok\n\n1 of 1 match", text)


def test_a_hang_ends_at_the_timeout_and_names_the_layout(ranks, tmp_path):
    def case():
        sys.stderr = (tmp_path / str(os.getpid())).open("w")
        with mock.patch.object(check, "Comparison", lambda *_, **__: time.sleep(600)):
            checking(("ZeRO-1",), "--timeout", 1)

    assert ranks(2).outcomes(case) == dict.fromkeys(range(2), ("died", None))
    for path in tmp_path.iterdir():
        assert re.match(r"error: Rank \d hangs in decoder, under pp 1 × dp 2 × tp 1, ZeRO-1\.", path.read_text())


@pytest.mark.long
@pytest.mark.parametrize("count", [1, 2, 3, 4])
def test_every_layout_passes_under_torchrun(count):
    text = run(*TORCHRUN, "--standalone", "--nproc-per-node", count, "-m", "stageplan", "check")
    assert re.search(r"\n(\d+) of \1 match one process", text) and text.count(" ok\n") >= len(check.layouts(count))
