"""Times trainers that take turns. An update lasts from one `on_step_end` to the next, with its loading and logging."""

import itertools
import random
import statistics
import tempfile
import time

import transformers
from support.measuring import show

ROUNDS = 10


class Clock(transformers.TrainerCallback):
    def on_train_begin(self, *args, **kwargs):
        self.ends = []

    def on_step_end(self, *args, **kwargs):
        self.ends.append(time.perf_counter())


def _turns(build, folder, rows, accumulated, updates):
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
        remove_unused_columns=False,
    )
    trainer = build(args=arguments, callbacks=[clock := Clock()])
    trainer.remove_callback(transformers.PrinterCallback)
    while True:
        trainer.train()
        seconds = statistics.median(later - earlier for earlier, later in itertools.pairwise(clock.ends))
        yield seconds, trainer.state.log_history[-2]["loss"]


def misses_target(name, target, stock, ours, *sizes):
    """Each builds its trainer. `sizes` are a rank's rows, the batches in an update and the updates in a turn."""
    builds = {"stock": stock, "ours": ours}
    with tempfile.TemporaryDirectory() as folder:
        running, found = (
            {key: _turns(build, folder, *sizes) for key, build in builds.items()},
            {key: [] for key in builds},
        )
        for number in range(1 + ROUNDS):
            for key in random.Random(number).sample(list(builds), 2):
                found[key].append(next(running[key]))
    (stock, stock_losses), (ours, our_losses) = (zip(*found[key][1:]) for key in builds)
    low, ratio, high = statistics.quantiles(own / other for own, other in zip(ours, stock))
    show(
        f"{name}: {1e3 * statistics.median(ours):.0f} ms against {1e3 * statistics.median(stock):.0f}, a ratio of "
        f"{ratio:.3f} (quartiles {low:.2f} to {high:.2f}, target {target}); "
        f"last losses {our_losses[-1]:.4f} and {stock_losses[-1]:.4f}"
    )
    return ratio > target
