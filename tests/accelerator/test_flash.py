"""The GPU's calls of the flash kernel, with a plain one in its place that follows FlashAttention's documentation."""

import itertools
from unittest import mock

import pytest
import torch

import stageplan as sp
from stageplan.regions.attention import fused
from tests.accelerator.device import OnDevice, host_waits
from tests.accelerator.job import as_rank
from tests.regions import test_attention as masks
from tests.support.compare import assert_near
from tests.support.marks import long


def scores_of(query, key, layout, scale, window_size_left, window_size_right):
    """Heads × queries × keys. In each sequence the last query lines up with the last key."""
    (query_starts, key_starts), most = (each.tolist() for each in layout[:2]), layout[2:]
    assert {each.dtype for each in layout[:2]} == {torch.int32} and query.shape[-1] % 8 == 0
    assert (query_starts[-1], key_starts[-1]) == (len(query), len(key))
    visible = torch.zeros(len(query), len(key), dtype=torch.bool)
    for queries, keys in zip(itertools.pairwise(query_starts), itertools.pairwise(key_starts)):
        assert queries[1] - queries[0] <= most[0] and keys[1] - keys[0] <= most[1]
        ahead = (torch.arange(*keys) - keys[1]) - (torch.arange(*queries)[:, None] - queries[1])
        left, right = (size if size >= 0 else torch.inf for size in (window_size_left, window_size_right))
        visible[slice(*queries), slice(*keys)] = (ahead >= -left) & (ahead <= right)
    return (scale * torch.einsum("qhd,khd->hqk", query, repeated(key, query))).masked_fill(~visible, -torch.inf)


def repeated(heads, query):
    return heads.repeat_interleave(query.shape[1] // heads.shape[1], 1)


def on_the_device(kernel):
    def run(*args, **options):
        assert all(each.is_contiguous() for each in args if torch.is_tensor(each))
        return list(
            map(OnDevice, kernel(*(each.contents if torch.is_tensor(each) else each for each in args), **options))
        )

    return run


def flash(query, key, value, *rest, **options):
    scores = scores_of(query, key, rest[:4], **options)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), repeated(value, query)), scores.logsumexp(-1)


def flash_backward(given, query, key, value, out, normalisers, *rest, **options):
    weights = (scores_of(query, key, rest[:4], **options) - normalisers[..., None]).exp()
    along = torch.einsum("qhd,khd->hqk", given, repeated(value, query)) - (given * out).sum(-1).T[..., None]
    of_scores = weights * along * options["scale"]
    by_head = (torch.einsum("hqk,qhd->khd", *pair) for pair in ((of_scores, query), (weights, given)))
    of_keys = [each.unflatten(1, (key.shape[1], -1)).sum(2) for each in by_head]
    return torch.einsum("hqk,khd->qhd", of_scores, repeated(key, query)), *of_keys


# For a query that sees no key under a mask of finite numbers, torch's own kernels disagree on the gradient.
FORMS = sorted(masks.IN_BANDS - {"added"})


@pytest.mark.parametrize("form", [form if form == "window" else long(form) for form in FORMS])
def test_bands_reach_the_kernel_rightly_and_without_a_wait(accelerator, form):
    def case():
        models = [(torch.manual_seed(0), masks.model_of(masks.FORMS[form], size=6))[1] for _ in range(2)]
        batch, backward = (
            {name: each[:3] for name, each in masks.batch().items()},
            mock.Mock(side_effect=on_the_device(flash_backward)),
        )
        kernels = mock.patch.multiple(
            fused, FLASH=on_the_device(flash), FLASH_BACKWARD=backward, runs_on=lambda *_: True
        )
        with as_rank(), kernels, mock.patch.object(torch.Tensor, "pin_memory", lambda tensor: tensor):
            parallel = sp.parallelize(models[0], batch, layout=masks.ALONE)
            for _ in range(2):
                with host_waits() as waits:
                    parallel.step(batch)
                models[1](**batch).backward()
            for name, parameter in parallel.named_parameters():
                if (expected := models[1].get_parameter(name).grad) is not None:
                    assert_near(parameter.grad.to_local(), expected, name, floor=1e-3)
        return waits, backward.called

    assert accelerator(case) == ([], True)
