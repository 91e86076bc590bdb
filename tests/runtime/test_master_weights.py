"""Trainable weights of 16 bits rest and are updated in float32, and compute and are exported in their own dtype."""

import copy

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy

import stageplan as sp
from stageplan import Layout
from tests.support.compare import no_warnings, whole_gradients, whole_parameters
from tests.support.marks import long
from tests.support.models import Calling, gpt2, randn, tokens

# The gradients are sums of a few small whole numbers, so they are exact in 16 bits however the batch is divided.
X = randn(4, 8).mul(2).round()
DATA = Layout(dp=2, zero=3, microbatches=2)


def build(dtype=torch.bfloat16):
    """The second block has a frozen weight, and one of 32 bits, beside its own."""

    def first(block, x):
        return (x * block.weight).float().sum(), x

    def second(block, total, x):
        assert block.weight.dtype == block.frozen.dtype == dtype and block.wide.dtype == torch.float32
        return total + (x * block.weight + block.frozen).float().sum() + (x * block.wide).sum()

    torch.manual_seed(0)
    weights = [nn.Parameter(torch.rand(8).add(1).to(dtype), is_trained) for is_trained in (True, True, False)]
    blocks = {
        "first": Calling(first, weight=weights[0]),
        "second": Calling(second, weight=weights[1], frozen=weights[2], wide=nn.Parameter(torch.rand(8))),
    }
    return Calling(lambda model, x: model.second(*model.first(x)), **blocks)


def adam(parameters):
    return torch.optim.AdamW(parameters, 1e-5)


def train(parallel, optimizer, dtype=torch.bfloat16):
    for _ in range(3):
        optimizer.zero_grad()
        parallel.step(X.to(dtype))
        optimizer.step()


def trained_in_one_process(model, dtype, steps):
    """Returns the float32 weights. The model gets them, rounded."""
    masters = {name: p.detach().to(torch.float32, copy=True) for name, p in model.named_parameters() if p.requires_grad}
    optimizer = adam(masters.values())
    for _ in range(steps):
        model.zero_grad()
        model(X.to(dtype)).backward()
        for name, master in masters.items():
            master.grad = model.get_parameter(name).grad.float()
        optimizer.step()
        model.load_state_dict(masters, strict=False)
    return masters


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("dtype", "layout"),
    [
        (torch.bfloat16, DATA),
        *(long(torch.bfloat16, Layout(dp=2, zero=zero, microbatches=2)) for zero in (0, 1, 2)),
        long(torch.bfloat16, Layout(tp=2, microbatches=1)),
        long(torch.float16, Layout(cuts=["second"], microbatches=2)),
    ],
)
def test_small_updates_add_up_and_checkpoints_keep_them(ranks, tmp_path, dtype, layout):
    def case():
        with no_warnings():
            parallel = sp.parallelize(build(dtype), X.to(dtype), layout=layout)
        train(parallel, optimizer := adam(parallel.parameters()), dtype)
        parallel.save_checkpoint(tmp_path / "checkpoint", optimizer)
        for steps in (3, 6):
            masters = trained_in_one_process(reference := build(dtype), dtype, steps)
            assert all((masters[name] != build(dtype).get_parameter(name)).any() for name in masters)
            for name, found in whole_parameters(parallel).items():
                torch.testing.assert_close(found, masters.get(name, reference.second.frozen), rtol=0, atol=1e-6)
            expected = {name: whole for name, whole in reference.state_dict().items() if name != "second.wide"}
            parallel.save_pretrained(tmp_path / "export")
            exports = [dict(parallel.stream_weights()), load_file(tmp_path / "export" / "model.safetensors")]
            for export in (*exports, parallel.full_state_dict() or exports[0]):
                assert_equal({name: export[name] for name in expected}, expected)

            parallel = sp.parallelize(build(dtype), X.to(dtype), layout=DATA)
            parallel.load_checkpoint(tmp_path / "checkpoint", optimizer := adam(parallel.parameters()))
            train(parallel, optimizer, dtype)

    ranks(2).run(case)


@pytest.mark.long
@pytest.mark.parametrize("pins", [{"pp": 2}, {"tp": 2, "split_weights": True}], ids=str)
def test_a_transformer_trains_as_in_float32_under_mixed_precision(ranks, pins):
    def trained(dtype, **options):
        torch.manual_seed(0)
        layout = Layout(dp=2, zero=3, microbatches=2, **pins)
        parallel = sp.parallelize(gpt2(2).bfloat16().to(dtype), tokens(), layout=layout, **options)
        optimizer = adam(parallel.parameters())
        for _ in range(2):
            parallel.step(tokens())
            optimizer.step()
        return whole_parameters(parallel), whole_gradients(parallel)

    def case():
        assert_equal(trained(torch.bfloat16), trained(torch.float32, mp_policy=MixedPrecisionPolicy(torch.bfloat16)))

    ranks(4).run(case)


def test_without_them_weights_stay_in_16_bits_and_their_checkpoint_loads_with_them(ranks, tmp_path):
    def case():
        reference = copy.deepcopy(model := build())
        narrow = sp.parallelize(model, X.bfloat16(), layout=DATA, master_weights=False)
        train(narrow, optimizer := adam(narrow.parameters()))
        assert_equal(whole_parameters(narrow)["first.weight"], reference.first.weight.detach())
        narrow.save_checkpoint(tmp_path / "checkpoint", optimizer)
        if dist.get_rank() == 0:
            narrow.plan.save(tmp_path / "plan.json")
        from_file = sp.parallelize(build(), X.bfloat16(), plan=tmp_path / "plan.json")
        from_file.step(X.bfloat16())
        assert_equal(whole_gradients(from_file)["first.weight"], X.sum(0).bfloat16())

        wide = sp.parallelize(build(), X.bfloat16(), layout=DATA)
        wide.load_checkpoint(tmp_path / "checkpoint", optimizer := adam(wide.parameters()))
        train(wide, optimizer)
        moved = whole_parameters(wide)["first.weight"] - reference.first.weight
        torch.testing.assert_close(moved, -3e-5 * X.sum(0).sign(), rtol=0, atol=2e-6)

    ranks(2).run(case)
