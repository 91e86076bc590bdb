"""Padded, packed and long rows on CPU ranks. What it measures depends on their number:

1: masks beside no mask, a step in less memory than its logits, and the chunked loss beside torch's own
2: packed rows beside transformers under DDP
2 and 4: the activations under context parallelism

make bench NAME=long-rows
"""

import statistics
import sys

import torch
import torch.distributed as dist
from support.measuring import median_ratio, peak_bytes, show, take_turns, trainer
from support.models import llama, tokens
from torch import nn
from torch.nn import functional
from transformers import MistralConfig, MistralForCausalLM

import stageplan as sp
from stageplan.regions.head.region import CHUNKED, HeadAndLoss

LENGTH, MIB = 8192, 2**20
KEEP_ALL = sp.Layout(microbatches=1, recompute="none")


def mistral(vocabulary=256, window=None):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 224, "num_attention_heads": 4, "num_key_value_heads": 2}
    return MistralForCausalLM(MistralConfig(vocab_size=vocabulary, num_hidden_layers=2, sliding_window=window, **sizes))


def holds(what, figure, target, details=""):
    show(f"{what:44}{figure:6.2f} (target {target:.2f})  {details}")
    return figure <= target


def masks():
    batch, at = tokens(256, 1, LENGTH), torch.arange(LENGTH)[None]
    cases = {
        "no mask": (None, batch, 1),
        "a little padding": (None, batch | {"attention_mask": (at < LENGTH - 64).long()}, 1.2),
        "documents of 500": (None, batch | {"position_ids": at % 500}, 0.5),
        "a window of 512": (512, batch, 0.6),
    }
    steps, peaks = {}, {}
    for name, (window, given, _) in cases.items():
        parallel = sp.parallelize(mistral(window=window), given, layout=KEEP_ALL)
        peaks[name] = peak_bytes(parallel, given)[0]
        steps[name] = trainer(parallel, lambda parallel=parallel, given=given: parallel.step(given))
    seconds = take_turns(steps, 7)
    show(f"no mask: {statistics.median(seconds['no mask']):.2f} s, {peaks['no mask'] / MIB:.0f} MiB")
    for name, (_, _, target) in list(cases.items())[1:]:
        yield holds(f"{name}: time", median_ratio(seconds, name, "no mask"), target)
        yield holds(f"{name}: memory", peaks[name] / peaks["no mask"], 1.3)


def large_vocabulary():
    batch = tokens(32_768, 1, LENGTH)
    parallel = sp.parallelize(mistral(32_768), batch, cluster=sp.Cluster.preset("cpu", 1, 1, memory_gib=0.75))
    predicted = f"predicted {parallel.plan.peak_memory_bytes / 2**30:.2f}"
    yield holds("1 GiB of logits: the step's GiB", peak_bytes(parallel, batch)[0] / 2**30, 0.75, predicted)


def allocated_at_most(work):
    """As torch's allocator reports it, which also sees inside torch's own operators."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        work()
    events = (event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]")
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return int(torch.tensor(changes).cumsum(0).max())


def chunked_loss(count, width, classes):
    data, weight = torch.randn(count, width, requires_grad=True), nn.Linear(width, classes).weight
    labels, options = torch.randint(classes, [count]), nn.LinearCrossEntropyOptions()
    given = {"input": data, "weight": weight, "bias": None, "target": labels, "class_weights": None}
    given |= {"ignore_index": -100, "label_smoothing": 0.0, "variant": CHUNKED}
    losses = {
        "ours": lambda: HeadAndLoss((), torch.float32)(**given).mean(),
        "torch's": lambda: functional.linear_cross_entropy(data, weight, labels, options=options),
    }
    steps = {name: lambda loss=loss: torch.autograd.grad(loss(), (data, weight)) for name, loss in losses.items()}
    torch.testing.assert_close(*(step() for step in steps.values()))
    ours, theirs = map(allocated_at_most, steps.values())
    name = f"loss of {count} × {width} × {classes}"
    yield holds(f"{name}: time", median_ratio(take_turns(steps, 3), *steps), 1.35)
    yield holds(f"{name}: memory", ours / theirs, 1, f"{ours / MIB:.0f} and {theirs / MIB:.0f} MiB")


def packed_beside_ddp():
    batch = tokens(4096, 2, 4096) | {"position_ids": (torch.arange(4096) % 256).expand(2, -1)}
    own, ddp = (
        {name: each[dist.get_rank(), None] for name, each in batch.items()},
        nn.parallel.DistributedDataParallel(llama()[0]),
    )
    parallel = sp.parallelize(llama()[0], batch)
    steps = {
        "ours": trainer(parallel, lambda: parallel.step(batch)),
        "DDP": trainer(ddp, lambda: ddp(**own).loss.backward()),
    }
    seconds = take_turns(steps, 3)
    details = f"DDP takes {statistics.median(seconds['DDP']):.1f} s; {parallel.plan.layout}"
    yield holds("documents of 256 beside DDP: time", median_ratio(seconds, *steps), 0.6, details)


def context_parallel(cp):
    """The activations are what a step adds to the weights, their gradients and Adam's state."""
    model, found = mistral(), {}
    state_bytes = 4 * sum(parameter.nbytes for parameter in model.parameters())
    for rows, pins in ((cp, {"dp": cp}), (1, {"cp": cp})):
        batch, layout = tokens(256, rows, LENGTH), sp.Layout(pp=1, microbatches=1, recompute="none", zero=0, **pins)
        parallel = sp.parallelize(mistral(), batch, layout=layout)
        found[rows] = max(peak_bytes(parallel, batch))
    error = parallel.plan.peak_memory_bytes / found[1] - 1
    share = (found[1] - state_bytes) / (found[cp] - state_bytes)
    yield holds(f"cp {cp}: activations over one rank's", share, 1.2 / cp, f"the prediction is off by {error:+.1%}")
    yield -0.02 <= error <= 0.1


dist.init_process_group("gloo")
if (ranks := dist.get_world_size()) == 1:
    checks = [masks(), large_vocabulary(), chunked_loss(8192, 64, 32_768), chunked_loss(2048, 1024, 16_384)]
else:
    checks = [context_parallel(ranks), packed_beside_ddp() if ranks == 2 else ()]
sys.exit(not all([each for check in checks for each in check]))  # noqa: C419  (all of them run)
