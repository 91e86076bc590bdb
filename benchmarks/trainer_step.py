"""Times a Trainer's update on two CPU ranks, beside the stock class under DDP.

    make bench NAME=trainer-step

Each contender runs its own `train()` a few updates at a time, and they take turns. An update lasts from one
`on_step_end` to the next, so it includes loading, clipping, the optimizer and logging.
"""

import itertools
import random
import statistics
import sys
import tempfile
import time
import warnings

import torch
import torch.distributed as dist
import transformers
from support.measuring import show
from support.models import llama

import stageplan as sp

ROUNDS = 10
CASES = {  # rows for each rank, their length, that of a document, batches and updates in a turn, and the target
    "plain rows": (4, 128, None, 1, 8, 1.05),
    "plain rows, accumulated": (4, 128, None, 4, 3, 1.05),
    "packed rows": (1, 4096, 256, 1, 3, 0.7),
}


class Clock(transformers.TrainerCallback):
    def on_train_begin(self, *args, **kwargs):
        self.ends = []

    def on_step_end(self, *args, **kwargs):
        self.ends.append(time.perf_counter())


def examples(count, length, document):
    for ids in torch.randint(4096, (count, length), generator=torch.Generator().manual_seed(0)):
        positions = torch.arange(length) % (document or length)
        packing = {"position_ids": positions, "labels": ids.masked_fill(positions == 0, -100)}
        yield {"input_ids": ids, "labels": ids} | (packing if document else {})


def turns(cls, folder, rows, length, document, accumulated, updates):
    """Yields the median time of an update in each turn, and its last loss."""
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=rows,
        gradient_accumulation_steps=accumulated,
        max_steps=updates + 1,
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
        ddp_find_unused_parameters=False,
        disable_tqdm=True,
    )
    data, clock = list(examples(2 * rows * accumulated * (updates + 1), length, document)), Clock()
    trainer = cls(llama()[0], arguments, train_dataset=data, callbacks=[clock])
    trainer.remove_callback(transformers.PrinterCallback)
    while True:
        trainer.train()
        seconds = statistics.median(later - earlier for earlier, later in itertools.pairwise(clock.ends))
        yield seconds, trainer.state.log_history[-2]["loss"]


dist.init_process_group("gloo")
warnings.filterwarnings("ignore", "Steps take")  # the other contender's updates lie between its own
classes = {"stock": transformers.Trainer, "ours": sp.trainer(transformers.Trainer, cluster=sp.Cluster.calibrate())}
show(f"torch {torch.__version__}, transformers {transformers.__version__}")
misses = 0
for name, (*sizes, target) in CASES.items():
    with tempfile.TemporaryDirectory() as folder:
        running, found = {key: turns(cls, folder, *sizes) for key, cls in classes.items()}, {key: [] for key in classes}
        for number in range(1 + ROUNDS):
            for key in random.Random(number).sample(list(classes), 2):
                found[key].append(next(running[key]))
    (stock, stock_losses), (ours, our_losses) = (zip(*found[key][1:]) for key in classes)
    low, ratio, high = statistics.quantiles(own / other for own, other in zip(ours, stock))
    show(
        f"{name}: {1e3 * statistics.median(ours):.0f} ms against {1e3 * statistics.median(stock):.0f}, a ratio of "
        f"{ratio:.3f} (quartiles {low:.2f} to {high:.2f}, target {target}); "
        f"last losses {our_losses[-1]:.4f} and {stock_losses[-1]:.4f}"
    )
    misses += ratio > target
dist.destroy_process_group()
sys.exit(bool(misses))
