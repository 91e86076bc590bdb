"""Every family with transformers' experts interface that can be built as a small causal model matches one process."""

import contextlib

import pytest
import torch
from torch.overrides import TorchFunctionMode

import stageplan as sp
from stageplan import Layout
from stageplan.torch_internals import pytree
from tests.support.compare import Pair
from tests.support.families import padded_tokens
from tests.support.sparse import SPARSE_FAMILIES, sparse

LAYOUTS = [
    Layout(pp=2, tp=2, ep=2, microbatches=2, schedule="1f1b"),
    Layout(pp=1, dp=2, cp=2, ep=2, zero=3, microbatches=1),
]
WITHOUT_CP = Layout(pp=1, dp=4, ep=2, zero=3, microbatches=1)


NOISY = ("qwen3_next", "qwen3_5_moe_text")
"""With a balancing loss, one process's own float32 gradients of their decays are off by more than the tolerance."""


class InFloat64(TorchFunctionMode):
    """Also where the model's own code asks for float32."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        args, kwargs = pytree.tree_map(lambda x: torch.float64 if x is torch.float32 else x, (args, kwargs or {}))
        return (torch.Tensor.double if func is torch.Tensor.float else func)(*args, **kwargs)


def compare(family, is_balanced, layouts=LAYOUTS):
    settings = SPARSE_FAMILIES[family] | ({"output_router_logits": True} if is_balanced else {})
    batch, plans, is_wide = padded_tokens(), [], is_balanced and family in NOISY

    def build():
        model = sparse(family, use_cache=False, **settings)
        if is_wide:
            model.double().set_experts_implementation("eager")
        return model

    for layout in layouts:
        try:
            pair = Pair(build, batch, layout)
        except sp.LayoutError as error:
            assert "mixes the positions" in str(error)
            pair = Pair(build, batch, WITHOUT_CP)
        with InFloat64() if is_wide else contextlib.nullcontext():
            pair.step(batch)
        plans.append(pair.parallel.plan)
        pair.parallel.close()
    assert all(plan.divided for plan in plans)
    return plans[-1].layout.cp, bool(plans[0].first_pass_seconds)


@pytest.mark.long
def test_a_family_with_its_balancing_loss_matches_under_cp(ranks):
    assert ranks(4).run(compare, "qwen3_moe", True, LAYOUTS[1:])[0][0] == 2


@pytest.mark.long
@pytest.mark.parametrize("is_balanced", [False, True])
@pytest.mark.parametrize("family", SPARSE_FAMILIES)
def test_matches_one_process(ranks, family, is_balanced):
    cp, has_first_pass = ranks(4).run(compare, family, is_balanced, timeout=900)[0]
    print(f"{family}: cp {cp}, {'a' if has_first_pass else 'no'} first pass")
    assert is_balanced or not has_first_pass
