"""Times the check, at each call, that the model is still as it was captured.

make bench NAME=reads
"""

import statistics
import sys
import time

import torch
from support.large_models import on_meta
from support.models import llama

from stageplan.capture.task import Task
from stageplan.runtime.read_tracker import ReadTracker
from stageplan.runtime.state.released import release_parameters

ROUNDS, MOST_SHARE, MOST_SECONDS = 30, 0.01, 5e-3


def seconds_of(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def check_for(model):
    release_parameters(model)
    tracker = ReadTracker(Task(model))
    return lambda: (tracker.has_changed(), tracker.state, tracker.checksums())


model, batch = llama()
own_rows, optimizer = (
    {name: tensor.chunk(2)[0] for name, tensor in batch.items()},
    torch.optim.AdamW(model.parameters()),
)


def step():
    """One rank's half of step.py's, with no communication. It also empties the processor's caches."""
    model(**own_rows).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


checks = check_for(llama()[0]), check_for(on_meta("405B"))
times = [[seconds_of(work) for work in (step, *checks)] for _ in range(ROUNDS)]
whole, small, large = map(statistics.median, zip(*times))
print(f"The small Llama: {1e3 * small:.2f} ms, {small / whole:.2%} of {1e3 * whole:.0f} ms (target {MOST_SHARE:.0%})")
print(f"Llama 3 with 126 layers: {1e3 * large:.2f} ms (target {1e3 * MOST_SECONDS:g})")
sys.exit(small / whole > MOST_SHARE or large > MOST_SECONDS)
