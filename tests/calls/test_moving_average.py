import pytest
import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import stageplan as sp
from tests.support.compare import Pair, assert_near
from tests.support.eager import mse, rows
from tests.support.models import mlp


def test_it_is_torchs_average_and_resumes_under_another_plan(ranks, tmp_path):
    x, y = rows()

    def build():
        model = mlp()
        model[0].requires_grad_(False)
        return model

    def train(pair, ours, theirs):
        optimizers = [torch.optim.SGD(model.parameters(), lr=0.5) for model in (pair.parallel, pair.reference)]
        for _ in range(2):
            pair.step(x, y)
            for optimizer in (*optimizers, ours):
                optimizer.step()
                optimizer.zero_grad()
            theirs.update_parameters(pair.reference)
        with ours.applied():
            assert_near(pair.parallel.evaluate(x, y), mse(theirs(x), y).detach(), "the average's loss")
            with pytest.raises(sp.InputError, match="while the average is applied"):
                ours.step()
        pair.assert_same_weights()

    def case():
        first = Pair(build, x, sp.Layout(pp=2, microbatches=2), target=y, loss_fn=mse)
        ours = sp.MovingAverage(first.parallel.parameters(), 0.7)
        theirs = AveragedModel(first.reference, multi_avg_fn=get_ema_multi_avg_fn(0.7))
        theirs.update_parameters(first.reference)
        train(first, ours, theirs)
        first.parallel.save_checkpoint(tmp_path, ours)

        second = Pair(build, x, sp.Layout(dp=2, zero=3), target=y, loss_fn=mse)
        second.reference, ours = first.reference, sp.MovingAverage(second.parallel.parameters(), 0.1)
        second.parallel.load_checkpoint(tmp_path, ours)
        train(second, ours, theirs)

    ranks(2).run(case)


@pytest.mark.parametrize("decay", [1.5, -0.1, "0.9", float("nan")])
def test_a_bad_decay_is_refused(decay):
    with pytest.raises(sp.InputError, match="decay must be"):
        sp.MovingAverage(mlp().parameters(), decay)


def test_weights_of_16_bits_are_refused():
    with pytest.raises(sp.InputError, match="round away"):
        sp.MovingAverage(mlp().bfloat16().parameters(), 0.999)
