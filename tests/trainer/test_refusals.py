"""What `sp.trainer` cannot honour is refused by name, on every rank."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from transformers import Trainer

import stageplan as sp
from tests.support.trainers import (
    on_ranks,
    padded,
)
from tests.trainer.runs import DATA, trained

pytestmark = pytest.mark.own_captures


class Delegating(Trainer):
    def training_step(self, *arguments):
        return self.as_usual(*arguments)

    def as_usual(self, *arguments):
        return super().training_step(*arguments)


def failing_on_one_rank(rows):
    assert rows[0] != DATA[4], "a damaged example"
    return padded(rows)


@pytest.mark.long
def test_what_cannot_be_honoured_is_refused_by_name(ranks, tmp_path):
    def script(wrap, folder):
        for name, value in [
            ("fsdp", True),
            ("optim", "lomo"),
            ("use_liger_kernel", True),
            ("debug", "underflow_overflow"),
        ]:
            with pytest.raises(sp.InputError, match=f"cannot honour {name}"):
                trained(wrap(Trainer), folder, arguments={name: value})
        with pytest.raises(sp.InputError, match="not the model's"):
            trained(wrap(Trainer), folder, optimizers=(torch.optim.SGD([nn.Parameter(torch.ones(1))]), None))
        with pytest.raises((AssertionError, sp.RankFailure), match="a damaged example"):
            trained(
                wrap(Trainer),
                folder,
                None,
                {"train_sampling_strategy": "sequential"},
                data_collator=failing_on_one_rank,
            )
        trained(wrap(Trainer), folder)
        trained(wrap(Delegating), folder)

    on_ranks(ranks(2), script, tmp_path)


def test_only_a_trainers_class_and_known_options_are_taken():
    with pytest.raises(sp.InputError, match=r"takes transformers\.Trainer"):
        sp.trainer(nn.Linear)
    with pytest.raises(sp.InputError, match="no option loss_fn"):
        sp.trainer(Trainer, loss_fn=F.mse_loss)
