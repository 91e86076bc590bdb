"""A sharded module follows what the user does to it, as the model would."""

import copy
import threading
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import stageplan as sp
from tests.support.compare import assert_near
from tests.support.models import Calling, randn

pytestmark = pytest.mark.own_captures
X = randn(4, 4)


def own(tensor):
    return tensor.chunk(2)[dist.get_rank()]


def sharded(build):
    """The module, and the model that it was made from."""
    torch.manual_seed(0)
    mesh, model = init_device_mesh("cpu", (2,)), build()
    return sp.auto_parallel(model, mesh, (DTensor.from_local(own(X), mesh, [Shard(0)]),), (Shard(0),)), model


def assert_same_call(module, model):
    found, expected = module(own(X)), model(X)
    assert_near(found, own(expected), "the output")
    found.sum().backward()
    expected.sum().backward()
    for parameter, reference in zip(module.parameters(), model.parameters(), strict=True):
        assert_near(parameter.grad.full_tensor(), reference.grad, "a gradient")


class Tuned(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone, self.act = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5)).eval(), nn.Tanh()
        self.temperature, self.mask, self.finish = 1.0, torch.ones(4), torch.sin
        self.backbone[0].weight.multiplier = 3.0

    def train(self, mode=True):
        super().train(mode)
        self.backbone.eval()
        return self

    def forward(self, x):
        x = self.backbone(x) * getattr(self.backbone[0].weight, "multiplier", 1.0)
        return self.finish(self.act(x) * self.mask / self.temperature)


def test_changes_between_calls_are_followed(ranks):
    changes = [
        lambda m: m.train(),
        lambda m: setattr(m, "temperature", 0.5),
        lambda m: setattr(m, "act", nn.Sigmoid()),
        lambda m: setattr(m, "mask", torch.arange(4.0)),
        lambda m: m.mask.add_(1),
        lambda m: setattr(m, "finish", torch.cos),
        lambda m: m.backbone[0].bias.register_post_accumulate_grad_hook(lambda _: None) and m.eval(),
    ]

    def case():
        module, model = sharded(Tuned)
        for change in changes:
            change(module)
            change(model)
            assert module.training == model.training
            assert_same_call(module, model)
        module.act.register_full_backward_hook(lambda *_: None)
        with pytest.raises(sp.CaptureError, match="backward hook"):
            module(own(X))

    ranks(2).run(case)


def test_a_first_call_in_inference_mode_leaves_later_ones_their_gradients(ranks):
    def case():
        module, model = sharded(Tuned)
        with torch.inference_mode():
            module.eval()(own(X))
        assert_same_call(module, model)
        assert_same_call(torch.compile(module, backend="aot_eager"), model)

    ranks(2).run(case)


def test_shared_buffers_stay_shared_and_weight_norm_is_copied(ranks):
    def build():
        table = torch.arange(4.0)
        layers = [Calling(lambda m, x: m.a(x) * m.table, a=nn.Linear(4, 4)) for _ in range(2)]
        for layer in layers:
            layer.register_buffer("table", table, persistent=False)
        return nn.Sequential(*layers)

    def case():
        module, _ = sharded(build)
        module.to_empty(device="cpu")
        assert module[0].table is module[1].table and module[1].table.tolist() == [0, 1, 2, 3]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch's, that it is deprecated
            assert_same_call(*sharded(lambda: nn.Sequential(nn.utils.weight_norm(nn.Linear(4, 4)))))

    ranks(2).run(case)


def test_a_copy_captures_its_own_later_graphs(ranks):
    def build():
        model = Calling(lambda m, x: m.a(x) * (1 if m.training else m.factors[0]), a=nn.Linear(4, 4))
        model.factors = [2.0]
        return model

    def case():
        module, model = sharded(build)
        twin = copy.deepcopy(module)
        twin.factors[0] = 3.0
        assert_near(twin.eval()(own(X)), 1.5 * own(model.eval()(X)), "the copy's output")
        assert_same_call(module.eval(), model)

    ranks(2).run(case)


def test_what_is_refused(ranks):
    def locked():
        model = Tuned()
        model.lock = threading.Lock()
        return model

    def case():
        module, _ = sharded(Tuned)
        with pytest.raises(sp.InputError, match="must be placed as"):
            module(distribute_tensor(X, next(module.parameters()).device_mesh, [Replicate()]))
        with pytest.raises(sp.InputError, match="deepcopy"):
            sharded(locked)

    ranks(2).run(case)


def test_buffers_are_live_and_counts_are_the_whole_batchs(ranks):
    def forward(model, x):
        hidden = model.a(x) * model.scale
        model.hits += (hidden > 0).sum()
        return hidden

    def case():
        module, model = sharded(lambda: Calling(forward, a=nn.Linear(4, 4), scale=torch.ones(4), hits=torch.tensor(0)))
        for scale in (1, -2):
            for each in (module, model):
                each.scale.fill_(scale)
            assert_same_call(module, model)
            assert module.hits == model.hits > 0

    ranks(2).run(case)


def test_eager_regions_hooks_and_mistakes_are_as_for_any_call(ranks):
    def forward(m, x):
        signs = (x[:, 0] > 9).tolist()
        return torch.stack([(m.rare if is_rare else m.usual)(row) for row, is_rare in zip(x, signs)])

    def case():
        module, model = sharded(lambda: Calling(forward, usual=nn.Linear(4, 4), rare=nn.Linear(4, 4)))
        for each, x in ((module, own(X)), (model, X)):
            each.usual.weight.register_hook(lambda gradient: gradient.clamp(-1, 1))
            loss = each(x).square().sum() + each(2 * x).sum()
            loss.backward(retain_graph=True)
            loss.backward()
        assert_near(module.usual.weight.grad.full_tensor(), model.usual.weight.grad, "the gradient")
        assert module.rare.weight.grad is None

        losses = [module(own(X)).sum() for _ in range(2)]
        with pytest.raises(sp.InputError, match="backward through call 3"):
            losses[dist.get_rank()].backward()
        loss = module(own(X)).sum()
        torch.optim.SGD(module.parameters(), foreach=True).step()
        with pytest.raises(sp.InputError, match="changed in place"):
            loss.backward()

    ranks(2).run(case)
