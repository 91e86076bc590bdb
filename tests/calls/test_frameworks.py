"""The manual's lines for Accelerate and Lightning give the weights that the same scripts give under DDP."""

import functools
import math
import re
from unittest import mock

import pytest
import torch
from torch.utils.data import DataLoader

import stageplan as sp
from tests.support.compare import assert_near, whole_parameters
from tests.support.marks import few_by_default
from tests.support.models import llama
from tests.support.trainers import documents, launched, padded
from tests.test_docs import blocks

LAYOUTS = {"pp": sp.Layout(pp=2), "zero-0": sp.Layout(dp=2, zero=0), "tp": sp.Layout(tp=2, split_weights=True)}
DATA = documents(16)
ACCELERATE, LIGHTNING = blocks("calls.md", "py")


def with_layout(name):
    return mock.patch.object(sp, "parallelize", functools.partial(sp.parallelize, layout=LAYOUTS[name]))


def assert_same_weights(parallel, stock):
    for name, found in whole_parameters(parallel).items():
        assert_near(found, stock.get_parameter(name).detach(), name)


@pytest.mark.parametrize("name", few_by_default(LAYOUTS, "pp"))
def test_accelerate(ranks, name):
    def run(code):
        from accelerate import Accelerator

        with launched(), with_layout(name):
            names = {
                "model": llama(2),
                "loader": DataLoader(DATA, 2, collate_fn=padded),
                "largest_batch": padded(DATA[:4]),
            }
            names |= {"Accelerator": functools.partial(Accelerator, cpu=True), "torch": torch, "sp": sp}
            exec(code.replace("AdamW(model.parameters())", "SGD(model.parameters(), 0.5)"), names)
            return names["accelerator"].unwrap_model(names["model"])

    stock = re.sub(r".*# new\n", "", ACCELERATE)
    stock = stock.replace("model.clip_grad_norm_(", "accelerator.clip_grad_norm_(model.parameters(), ")
    ranks(2).run(lambda: assert_same_weights(run(ACCELERATE), run(stock)))


@pytest.mark.parametrize("name", few_by_default(LAYOUTS, "pp"))
def test_lightning(ranks, name, tmp_path):
    def case():
        import lightning
        from lightning.pytorch.plugins.environments import TorchElasticEnvironment
        from lightning.pytorch.strategies import DDPStrategy, Strategy

        class Module(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                torch.manual_seed(0)
                self.model = vars(self)["plain"] = llama(2)
                self.model.model.norm.eval()

            def training_step(self, batch):
                assert self.plain.training and not self.plain.model.norm.training
                return self.model(**batch).loss

            def validation_step(self, batch):
                self.log("loss", self.model(**batch).loss, sync_dist=True, batch_size=2)

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.5)

        def fitted(module, strategy):
            quiet = dict.fromkeys(["enable_checkpointing", "enable_progress_bar", "logger"], False)
            options = {"accumulate_grad_batches": 2, "gradient_clip_val": 1.0, "max_epochs": 2, "devices": 2}
            with launched(), with_layout(name), mock.patch.dict("os.environ", MASTER_PORT="1"):
                strategy = strategy(cluster_environment=TorchElasticEnvironment())
                trainer = lightning.Trainer(
                    accelerator="cpu", strategy=strategy, default_root_dir=tmp_path, **quiet, **options
                )
                trainer.fit(module, *(DataLoader(data, 2, collate_fn=padded) for data in (DATA, DATA[:4])))
                (scores,) = trainer.validate(module, DataLoader(DATA[:4], 2, collate_fn=padded), verbose=False)
                return module.model, scores

        names = {"DDPStrategy": DDPStrategy, "Strategy": Strategy, "YourModule": Module, "sp": sp, "math": math}
        exec(LIGHTNING, names := names | {"largest_batch": padded(DATA[:4])})
        (ours, our_scores), (stock, scores) = (
            fitted(names["PlannedModule"](), names["Planned"]),
            fitted(Module(), DDPStrategy),
        )
        assert_same_weights(ours, stock)
        assert our_scores == pytest.approx(scores, rel=1e-4)
        with pytest.raises(sp.InputError, match="DistributedDataParallel cannot wrap"):
            fitted(names["PlannedModule"](), DDPStrategy)
        (with_a_head := names["PlannedModule"]()).head = torch.nn.Linear(2, 2)
        with pytest.raises(ValueError, match="Only gradients inside"):
            names["Planned"]()._setup_model(with_a_head)

    ranks(2).run(case)
