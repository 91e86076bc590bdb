"""A stock script for a vision-language model logs what it does in one process."""

import pytest
from transformers import Trainer, TrainingArguments

import stageplan as sp
from tests.support import pictures
from tests.support.trainers import logs_match, settings

FAMILY = "qwen2.5-vl"
COUNTS = [2, 0, 1, 0, 0, 0, 0, 0, 1, 3, 0, 1, 0, 1]
"""Of pictures in each example. The second batch has none."""


def script(wrap, folder):
    data = [{"row": pictures.row(FAMILY, count, at)} for at, count in enumerate(COUNTS)]
    chosen = {"train_sampling_strategy": "sequential", "remove_unused_columns": False, "gradient_checkpointing": True}
    arguments = TrainingArguments(**settings(folder, **chosen))
    collate = lambda rows: pictures.collated(FAMILY, [each["row"] for each in rows])  # noqa: E731
    trainer = wrap(Trainer)(pictures.build(FAMILY), arguments, collate, data)
    trainer.train()
    return [*trainer.state.log_history, trainer.evaluate(data[:3])]


@pytest.mark.long
@pytest.mark.parametrize("layout", [sp.Layout(dp=2), sp.Layout(pp=2, microbatches=2)], ids=["dp", "pp"])
def test_logs_match(ranks, tmp_path, layout):
    logs_match(ranks(2), script, tmp_path, layout=layout)
