"""What the trainer's tests train on, and under which layouts."""

from transformers import TrainerCallback, TrainingArguments

from stageplan import Layout
from tests.support.models import llama
from tests.support.trainers import (
    documents,
    padded,
    settings,
)

DATA = documents()
LAYOUTS = {
    "pp": (2, Layout(pp=2, microbatches=2)),
    "ddp": (2, Layout(pp=1, dp=2, zero=0, microbatches=1)),
    "zero 3": (2, Layout(pp=1, dp=2, zero=3, microbatches=1)),
    "tp": (2, Layout(pp=1, tp=2, split_weights=True, microbatches=1)),
    "dp × tp": (4, Layout(pp=1, dp=2, tp=2, zero=0, split_weights=True, microbatches=1)),
    "pp × dp": (4, Layout(pp=2, dp=2, zero=0, microbatches=2)),
    "hsdp": (4, Layout(pp=1, dp=4, zero=2, shard_group=2, microbatches=1)),
    "cp": (2, Layout(pp=1, cp=2, microbatches=1)),
}


def trained(cls, folder, model=None, arguments=None, **given):
    given = {"train_dataset": DATA, "data_collator": padded, **given}
    trainer = cls(model or llama(2), TrainingArguments(**settings(folder, **arguments or {})), **given)
    trainer.train()
    return trainer


class Stopping(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_training_stop = state.global_step == 3
