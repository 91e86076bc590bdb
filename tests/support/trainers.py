"""Runs a trainer's script as it is in one process, and with `sp.trainer` on real ranks."""

import contextlib
import multiprocessing
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import stageplan as sp

_TIMED = ("runtime", "per_second", "preparation_time", "mfu", "step_time")


def documents(count=21, longest=13, seed=0):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(4, longest + 1, (count,), generator=generator).tolist()
    return [{"input_ids": torch.randint(2, 96, (n,), generator=generator).tolist()} for n in lengths]


def padded(rows):
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row["input_ids"]) for row in rows], batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


def word_tokenizer(mask=None):
    import tokenizers
    import transformers

    words = {word: number for number, word in enumerate(["<pad>", "<end>", *(f"w{n}" for n in range(2, 96))])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<pad>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", eos_token="<end>", mask_token=mask
    )


def settings(folder, **changes):
    """Four rows at once, however many ranks there are."""
    rows = 4 // (dist.get_world_size() if dist.is_initialized() else 1)
    sizes = {"per_device_train_batch_size": rows, "per_device_eval_batch_size": rows}
    quiet = {"disable_tqdm": True, "report_to": [], "use_cpu": True, "bf16": False, "dataloader_pin_memory": False}
    run = {"max_steps": 4, "logging_steps": 1, "learning_rate": 3e-3, "weight_decay": 0.1, "save_strategy": "no"}
    return {"output_dir": str(folder), **sizes, **quiet, **run, **changes}


@contextlib.contextmanager
def launched():
    """With what torchrun would set. accelerate keeps its state in its classes, so that is cleared afterwards."""
    from accelerate.state import AcceleratorState

    variables = {"HF_HUB_DISABLE_TELEMETRY": "1", "OMP_NUM_THREADS": "1"}
    if dist.is_initialized():
        variables |= dict.fromkeys(["RANK", "LOCAL_RANK"], str(dist.get_rank()))
        variables |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(dist.get_world_size()))
        variables |= {"MASTER_ADDR": "127.0.0.1"}
    torch.manual_seed(0)
    try:
        # A seeded collator takes a process of another name for a loader's worker.
        with (
            mock.patch.dict(os.environ, variables),
            mock.patch.object(multiprocessing.current_process(), "_name", "MainProcess"),
        ):
            yield
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)


def on_ranks(pool, script, *arguments, **options):
    """`script` takes a function from a trainer's class to the class to use."""

    def case():
        with launched():
            return script(lambda cls: sp.trainer(cls, **options), *arguments)

    return pool.run(case)


def alone(script, *arguments):
    with launched():
        return script(lambda cls: cls, *arguments)


def assert_same_logs(found, expected, tolerance=1e-4, floor=None):
    """A figure that is zero in theory, as GRPO's first loss is, needs a `floor`."""
    assert len(found) == len(expected) and any("loss" in name for entry in expected for name in entry)
    for ours, theirs in zip(found, expected):
        ours, theirs = ({k: v for k, v in each.items() if not k.endswith(_TIMED)} for each in (ours, theirs))
        assert ours == pytest.approx(theirs, rel=tolerance, abs=floor, nan_ok=floor is not None)


def beside_ddp(script, folder, *arguments, **options):
    """On a rank. `script` is as for `on_ranks`, takes a folder first, and returns its trainer. So does this."""
    trainers = []
    for side, wrap in {"stock": lambda cls: cls, "planned": lambda cls: sp.trainer(cls, **options)}.items():
        with launched():
            trainers.append(script(wrap, folder / side, *arguments))
    assert_same_logs(trainers[1].state.log_history, trainers[0].state.log_history, 1e-3, floor=1e-5)
    return trainers[1]


def logs_match(pool, script, folder, tolerance=1e-4, **options):
    """`script` also takes a folder, and returns the trainer's logs."""
    expected, by_rank = alone(script, folder / "alone"), on_ranks(pool, script, folder / "ranks", **options)
    for found in by_rank:
        assert_same_logs(found, expected, tolerance)
    return by_rank[0]
