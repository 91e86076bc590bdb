"""One device: a GPU over NCCL, or else the CPU. Each case runs in a new process, since a fork cannot use CUDA."""

import copy
import itertools
from unittest import mock

import pytest
import torch
from torch import nn

import stageplan as sp
from stageplan.regions.attention import fused
from tests.gpu.device import BFLOAT16, DEVICE, IS_GPU, in_a_new_process, to_device
from tests.models import test_scans
from tests.regions import test_attention as masks
from tests.regions import test_flex
from tests.support import eager, pictures
from tests.support.calls import CalledPair, of_logits
from tests.support.compare import Pair, assert_near, whole_gradients
from tests.support.models import gpt2, llama, tokens
from tests.support.sparse import Mixtures

pytestmark = pytest.mark.long


def distances_from_float32(compile):
    """Of our gradients and of plain PyTorch's in bfloat16, and the operators that our step ran."""
    torch.manual_seed(0)
    model, batch = llama(2, hidden_size=512, intermediate_size=1024, vocab_size=4096), tokens(4, 256, 4096)
    exact, plain = copy.deepcopy(model).to(DEVICE), copy.deepcopy(model).to(DEVICE)
    for parameter in plain.parameters():
        parameter.data = parameter.data.bfloat16()
    for each in (exact, plain):
        each(**to_device(batch)).loss.backward()
    parallel = sp.parallelize(model, batch, mp_policy=BFLOAT16, compile=compile)
    parallel.step(batch)
    parallel.zero_grad()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        parallel.step(batch)

    def distance(gradients):
        return float(sum((gradients[name] - p.grad).square().sum() for name, p in exact.named_parameters()).sqrt())

    theirs = {name: parameter.grad for name, parameter in plain.named_parameters()}
    return distance(whole_gradients(parallel)), distance(theirs), {event.name for event in profile.events()}


@pytest.mark.parametrize("compile", [False, True])
def test_bfloat16_is_as_near_as_plain_pytorch_and_attention_is_fused(compile):
    ours, theirs, names = in_a_new_process(distances_from_float32, compile)
    assert ours <= 2 * theirs
    assert any("flash_attention" in name or "cudnn_attention" in name for name in names)


def steps_that_may_not_wait(recompute):
    padded = tokens(4, 64) | {"attention_mask": (torch.arange(64) < torch.tensor([[64], [9]] * 2)).long()}
    for batch in (tokens(4, 64), padded):
        model = llama(2, hidden_size=128)
        layout = sp.Layout(microbatches=2, recompute=recompute)
        parallel = sp.parallelize(model, batch, mp_policy=BFLOAT16, layout=layout)
        optimizer, losses = torch.optim.AdamW(parallel.parameters()), []
        for mode in ("default", "default", "error", "error"):
            if IS_GPU:
                torch.cuda.set_sync_debug_mode(mode)
            losses.append(parallel.step(batch))
            parallel.clip_grad_norm_(1.0)
            optimizer.step()
            optimizer.zero_grad()
        if IS_GPU:
            torch.cuda.set_sync_debug_mode("default")
        assert losses[-1] < losses[0]


@pytest.mark.parametrize("recompute", ["none", "keep-attention"])
def test_a_step_of_a_known_shape_does_not_wait_for_the_device(recompute):
    in_a_new_process(steps_that_may_not_wait, recompute)


def operators_with_grouped_heads_in_float32():
    batch = tokens(4, 64) | {"attention_mask": (torch.arange(64) < torch.tensor([[64], [60], [33], [9]])).long()}
    pair = Pair(lambda: llama(1, hidden_size=256), batch, sp.Layout(microbatches=1, recompute="selective"))
    pair.step(batch)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        pair.parallel.step(batch)
    return {event.name for event in profile.events()}


def test_grouped_heads_that_flash_attention_cannot_take_are_still_fused():
    names = in_a_new_process(operators_with_grouped_heads_in_float32)
    assert f"aten::_scaled_dot_product_{'efficient_attention' if IS_GPU else 'flash_attention_for_cpu'}" in names
    assert "aten::_scaled_dot_product_attention_math" not in names


def steps_with_queries_that_see_no_key():
    """A GPU's kernels disagree on those, so the one process runs on the same device."""
    lowest = torch.finfo(torch.float32).min
    forms = {
        "causal": lambda _, s: torch.where(s.causal & s.real, 0, lowest),
        "with a bias": lambda m, s: masks.relative(m, s).masked_fill(~(s.causal & s.real), -1e9),
        "of keys alone": lambda _, s: torch.where(s.real, 0, lowest),
        "held whole": lambda _, s: torch.where(s.causal & s.real, 0, lowest).cumsum(1),
    }
    for mask, is_grouped in itertools.product(forms.values(), (True, False)):

        def attend(model, q, k, v, seen, mask=mask, is_grouped=is_grouped):
            k, v = (each if is_grouped else each[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for each in (k, v))
            added = mask(model, seen).contiguous()
            return nn.functional.scaled_dot_product_attention(q, k, v, added, enable_gqa=is_grouped)

        pair = Pair(lambda attend=attend: masks.model_of(attend), masks.batch(48), masks.ALONE)
        pair.reference.to(DEVICE)
        pair.step(to_device(masks.batch(48)))


def test_a_query_that_sees_no_key_gets_what_torchs_own_call_gives():
    in_a_new_process(steps_with_queries_that_see_no_key)


def a_whole_loop(folder):
    pair = Pair(lambda: gpt2(2), tokens(), sp.Layout(microbatches=2, recompute="selective"))
    parallel, reference = pair.parallel, pair.reference
    pair.step(tokens())
    loss = parallel.step(to_device(tokens(5, 7)))  # a batch may be on the device already, and of another shape
    (expected := reference(**tokens(5, 7)).loss).backward()
    assert_near(loss, expected.detach(), "the loss")
    assert_near(parallel.clip_grad_norm_(0.5), nn.utils.clip_grad_norm_(reference.parameters(), 0.5), "the norm")
    optimizers = [torch.optim.SGD(model.parameters(), 0.1, momentum=0.9) for model in (parallel, reference)]
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
    parallel.save_checkpoint(folder, optimizers[0])
    parallel.step(tokens())
    optimizers[0].step()
    parallel.load_checkpoint(folder, optimizers[0])
    ids = {"input_ids": tokens()["input_ids"]}
    assert_near(parallel.evaluate(tokens()), reference(**tokens()).loss.detach(), "the loss")
    assert_near(parallel.predict(ids).logits, reference(**ids).logits.detach(), "the logits")
    return {parameter.device.type for parameter in parallel.parameters()}


def test_float32_steps_clipping_a_checkpoint_and_predictions_match_the_cpu(tmp_path):
    assert in_a_new_process(a_whole_loop, tmp_path) == {DEVICE.type}


def steps_with_eager_regions():
    layout, (x, y) = sp.Layout(microbatches=2, recompute="full"), eager.rows()
    parts = eager.Experts(), eager.Part(eager.counting, calls=0)
    pair = Pair(lambda: eager.between_layers(*parts), x, layout, target=y, loss_fn=eager.mse)
    for seed in range(2):
        pair.step(*eager.rows(seed=seed))
    torch.backends.cudnn.allow_tf32 = False
    pair = Pair(lambda: pictures.build("qwen2.5-vl"), pictures.batch("qwen2.5-vl"), layout)
    pair.step(pictures.batch("qwen2.5-vl", (0, 0, 3, 1), seed=7))


def test_eager_regions_and_pictures_match_the_cpu():
    in_a_new_process(steps_with_eager_regions)


def steps_with_scans_and_flex_attention():
    torch.backends.cudnn.allow_tf32, layout = False, sp.Layout(microbatches=2, recompute="full")
    for family in ("qwen3_5_text", "mamba2", "jamba"):
        test_scans.on_packed_rows(family, layout, ranks=1)
    pair = Pair(
        lambda: test_flex.Model(test_flex.OPTIONS["slopes, a cap and blind queries"]), test_flex.batch(), layout
    )
    for layer in pair.reference.layers:
        layer.attend = test_flex.score_by_score
    pair.step(test_flex.batch())


def test_scans_and_flex_attention_match_the_cpu():
    in_a_new_process(steps_with_scans_and_flex_attention)


def gradients_with_dropout(recompute, probability):
    layout = sp.Layout(microbatches=2, recompute=recompute)
    pair = Pair(lambda: gpt2(1, resid_pdrop=probability, attn_pdrop=probability), tokens(), layout)
    pair.parallel.step(tokens())
    return whole_gradients(pair.parallel)["transformer.h.0.attn.c_attn.weight"]


def dropout_under_recomputation():
    kept = gradients_with_dropout("none", 0.5)
    assert_near(gradients_with_dropout("full", 0.5), kept, "the gradient")
    assert (gradients_with_dropout("none", 0.0) - kept).norm() > 0.1 * kept.norm()


def test_recomputation_repeats_the_devices_random_numbers():
    in_a_new_process(dropout_under_recomputation)


def distances_under_masks(size):
    """For each form that runs in bands: of our gradients from float32's, and of plain PyTorch's in bfloat16."""
    found, batch = {}, {name: each[:3] for name, each in masks.batch(300).items()}
    for form in sorted(masks.IN_BANDS - {"added", "finite fill"}):
        torch.manual_seed(0)
        model = masks.model_of(masks.FORMS[form], size)
        exact, plain = copy.deepcopy(model), copy.deepcopy(model).bfloat16()
        exact(**batch).backward()
        plain(**batch | {"x": batch["x"].bfloat16()}).backward()
        parallel = sp.parallelize(model, batch, mp_policy=BFLOAT16, layout=masks.ALONE)
        with mock.patch.object(fused, "backward", wraps=fused.backward) as in_bands:
            parallel.step(batch)
        assert in_bands.called, form
        ours, theirs = whole_gradients(parallel), {name: each.grad for name, each in plain.named_parameters()}
        for name, expected in ((name, each.grad) for name, each in exact.named_parameters() if each.grad is not None):
            if name != "k.bias":  # which is zero in theory
                found[form, name] = [
                    float((each[name].cpu() - expected).norm() / expected.norm()) for each in (ours, theirs)
                ]
        parallel.close()
    return found


@pytest.mark.parametrize("size", [64, 20])
def test_bands_in_bfloat16_are_as_near_as_plain_pytorch(size):
    far = {
        key: pair
        for key, pair in in_a_new_process(distances_under_masks, size).items()
        if not pair[0] <= 2 * max(pair[1], 2**-8)
    }
    assert not far


def distances_of_experts(compile):
    """All tokens go to the same experts, so that rounding changes no choice, and some experts get none."""
    torch.manual_seed(0)
    model, x = Mixtures(2, 256, hidden=512, experts=8).to(DEVICE), torch.randn(4, 257, 256, device=DEVICE)
    model.favour(1, 6)
    gradients = []
    for dtype in (torch.float32, torch.bfloat16):
        plain = copy.deepcopy(model).to(dtype)
        gradients.append(
            torch.cat([g.flatten() for g in torch.autograd.grad(plain(x.to(dtype)), [*plain.parameters()])])
        )
    parallel = sp.parallelize(model, x, mp_policy=BFLOAT16, compile=compile, layout=sp.Layout(recompute="full"))
    parallel.step(x)
    ours = torch.cat([each.flatten() for each in whole_gradients(parallel).values()])
    return float((ours - gradients[0]).norm()), float((gradients[1] - gradients[0]).norm())


@pytest.mark.parametrize("compile", [False, True])
def test_experts_in_bfloat16_are_as_near_as_plain_pytorch(compile):
    ours, theirs = in_a_new_process(distances_of_experts, compile)
    assert ours <= 2 * theirs


def calls_and_samples(schedule):
    pair = CalledPair(lambda: llama(2), tokens(), sp.Layout(microbatches=2, schedule=schedule))
    pair.reference.to(DEVICE)
    pair.step(lambda model, _: of_logits(model(**to_device(tokens()))) + model(**to_device(tokens(3, 7))).loss)
    prompts = tokens(2, 4)["input_ids"].to(DEVICE)
    ours, theirs = (model.generate(prompts, max_new_tokens=8) for model in (pair.parallel, pair.reference))
    return torch.equal(ours, theirs)


@pytest.mark.parametrize("schedule", ["1f1b", "gpipe"])
def test_calls_and_generate_match_plain_pytorch(schedule):
    assert in_a_new_process(calls_and_samples, schedule)
