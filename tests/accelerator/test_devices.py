"""Tensors reach the pretend accelerator from wherever the user has them, and a step does not wait for it."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

import stageplan as sp
from tests.accelerator.device import NAME, host_waits
from tests.accelerator.job import as_rank, run_rank
from tests.support.compare import assert_near, reference_loss
from tests.support.marks import few_by_default, long
from tests.support.models import Calling, Layer, Tagger, llama, randn, token_loss, tokens

ALONE = sp.Layout(microbatches=1, recompute="none")
X, CLASSES = randn(4, 8), torch.tensor([0, 3, 7, 3])


@pytest.mark.long
@pytest.mark.parametrize(("rank", "zero"), [(0, 3), long(7, 0), long(0, 0), long(7, 3)])
def test_a_llama_on_all_three_axes_does_not_wait_in_its_second_step(accelerator, rank, zero):
    layout = sp.Layout(pp=2, dp=2, tp=2, microbatches=2, schedule="1f1b", zero=zero, split_weights=True)
    assert accelerator(run_rank, rank, 8, lambda: llama(1), tokens(), layout=layout).waits == []


def waits_of_a_step_that_matches(model, inputs, target, loss_fn, place="cpu"):
    """A rank that is alone has true values. Returns the second step's waits."""
    reference = copy.deepcopy(model)
    with as_rank():
        given = inputs.to(place), target.to(place)
        parallel = sp.parallelize(model, given[0], target=given[1], loss_fn=loss_fn, layout=ALONE)
        for _ in range(2):
            with host_waits() as waits:
                loss = parallel.step(*given)
            (expected := reference_loss(reference, inputs, target, loss_fn)).backward()
            assert_near(loss, expected.detach(), "the loss")
        for name, parameter in parallel.named_parameters():
            assert_near(parameter.grad.to_local(), reference.get_parameter(name).grad, name, floor=1e-3)
        state = parallel.full_state_dict()
        for name, expected in reference.state_dict().items():
            assert_near(state[name], expected, name)
    return waits


@pytest.mark.parametrize("place", ["cpu", NAME])
def test_a_batch_may_be_on_the_cpu_or_on_the_device(accelerator, place):
    ids, labels = tokens(vocabulary=16).values()
    assert accelerator(waits_of_a_step_that_matches, Tagger(layers=1), ids, labels, token_loss, place) == []


def test_grouped_heads_are_repeated_on_the_device_under_a_plan_that_was_made_without_one(accelerator):
    def attend(model, x):
        heads = model.layer(x)
        return functional.scaled_dot_product_attention(heads, heads[:, :2], heads[:, 2:], enable_gqa=True).mean()

    class Spy(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if "scaled_dot_product_attention" in str(function):
                heads.append([tensor.shape[1] for tensor in args[:3]])
            return function(*args, **kwargs or {})

    def case():
        with as_rank():
            parallel = sp.parallelize(model, x, plan=plan)
            with Spy():
                parallel.step(x)
        return parallel.plan.subject.graph_fingerprint, heads

    model, x, heads = Calling(attend, layer=nn.Linear(8, 8)), randn(2, 4, 3, 8), []
    plan = sp.Planner(model, x).search(sp.Cluster.preset("cpu", 1, 1), ALONE)
    assert accelerator(case) == (plan.subject.graph_fingerprint, [[4, 4, 4]])


def normalised():
    return nn.Sequential(nn.Linear(8, 8, bias=False), nn.BatchNorm1d(8), nn.Linear(8, 8))


def test_buffers_are_written_on_the_device(accelerator):
    assert accelerator(waits_of_a_step_that_matches, normalised(), X, CLASSES, functional.cross_entropy) == []


@pytest.mark.parametrize("local", [False, True])
def test_a_batch_on_the_device_is_compared_with_other_ranks_only_once(accelerator, local):
    def case():
        with as_rank(1, 2), host_waits() as waits:
            x, classes = X.to(NAME, non_blocking=True), CLASSES.to(NAME, non_blocking=True)
            layout = sp.Layout(dp=2, microbatches=1, zero=0)
            parallel = sp.parallelize(
                nn.Linear(8, 8), x, target=classes, loss_fn=functional.cross_entropy, layout=layout
            )
            counts = []
            for _ in range(2):
                waits.clear()
                parallel.step(x, classes, local=local)
                counts.append(len(waits))
        return counts

    first, second = accelerator(case)
    assert first > second == 0


@pytest.mark.parametrize(("rank", "microbatches"), [long(0, 1), (0, 2), long(3, 1), long(3, 2)])
def test_batch_norm_and_its_buffers_need_no_wait(accelerator, rank, microbatches):
    layout = sp.Layout(cuts=["2"], dp=2, microbatches=microbatches, zero=0)
    options = {"loss_fn": functional.cross_entropy, "layout": layout, "exact_loss": microbatches == 1}
    run = accelerator(run_rank, rank, 4, normalised, randn(8, 8), CLASSES.repeat(2), **options)
    assert run.waits == []


def with_a_plain_attribute():
    model = Calling(lambda m, x: m.layer(x) * m.scales, layer=Layer())
    model.scales = randn(8)
    return model


ON_THE_CPU = {
    "class weights": (Layer, CLASSES, nn.CrossEntropyLoss(weight=randn(8).abs())),
    "pos_weight": (Layer, (X > 0).float(), nn.BCEWithLogitsLoss(pos_weight=randn(8).abs())),
    "attribute": (with_a_plain_attribute, CLASSES, functional.cross_entropy),
}


@pytest.mark.parametrize("name", few_by_default(ON_THE_CPU, "class weights"))
def test_plain_tensors_on_the_cpu_follow_the_model(accelerator, name):
    build, target, loss_fn = ON_THE_CPU[name]
    assert accelerator(waits_of_a_step_that_matches, build(), X, target, loss_fn) == []


def scoring(logits, labels):
    """With a selection, a check, scaled noise, and metrics of the head's."""
    assert (labels < 16).all()
    noise = torch.zeros_like(labels, dtype=logits.dtype).uniform_(0, 1 / torch.tensor(labels.shape[1]))
    losses = -logits.log_softmax(-1).gather(2, labels.clamp(min=0)[..., None])[..., 0]
    return losses[labels != -100].mean(), {"hits": (logits.argmax(-1) == labels).sum(), "noise": noise.mean()}


@pytest.mark.long
def test_code_that_reads_values_does_not_wait(accelerator):
    ids, labels = tokens(vocabulary=16).values()
    assert accelerator(waits_of_a_step_that_matches, Tagger(layers=1), ids, labels, scoring) == []


@pytest.mark.long
def test_a_check_on_the_device_does_not_wait(accelerator):
    def checked(logits, labels):
        assert logits.isfinite().all()
        return token_loss(logits, labels)

    def case():
        with mock.patch("stageplan.runtime.distributed.job.Job.has_true_values", True):
            return waits_of_a_step_that_matches(Tagger(layers=1), *tokens(vocabulary=16).values(), checked)

    assert accelerator(case) == []
