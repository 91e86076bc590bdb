"""What one GPU can show besides the tests. Each check returns rows of the final table, and runs small on a CPU.

A job fails if it has other losses in bfloat16 than plain PyTorch. A rank of a large plan, run alone, fails if it takes
more memory than planned, or under half. `calibration` fails only if it raises. Times are only reported.
"""

import contextlib
import gc
import statistics
import tempfile
import time
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM, MixtralConfig

import stageplan as sp
from stageplan.cli import check
from stageplan.cli.dry_run import measure_alone
from stageplan.report.units import format_bytes, format_seconds
from stageplan.runtime.distributed.job import Job
from stageplan.runtime.peak_memory import PeakMemory
from tests.gpu.device import BFLOAT16, DEVICE, IS_GPU, in_a_new_process, to_device, wait_for_device
from tests.support import forcing
from tests.support.models import tokens

LOSS_TOLERANCE = 2e-2  # a few of bfloat16's steps of 2**-8
LEARNING_RATE = 1e-5 if IS_GPU else 1e-4  # so small that training does not magnify rounding errors
_SIZES = ("hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "vocab_size")
WARM_UP, TIMED = 2, 6 if IS_GPU else 2


class Row(NamedTuple):
    check: str
    result: str
    figures: str = ""


def verdict(holds):
    return "ok" if holds else "FAILED"


def config_of(layers, width, heads, vocabulary):
    sizes = {"hidden_size": width, "intermediate_size": width * 7 // 2, "num_attention_heads": heads}
    return LlamaConfig(num_hidden_layers=layers, num_key_value_heads=heads // 4, vocab_size=vocabulary, **sizes)


MAIN_JOB = (config_of(8, 2048, 16, 32_000), (4, 2048)) if IS_GPU else (config_of(2, 64, 4, 256), (4, 64))
"""A model's configuration, and a batch's shape."""


@contextlib.contextmanager
def saved(config):
    """A folder with such a model."""
    with tempfile.TemporaryDirectory() as folder:
        torch.manual_seed(0)
        with DEVICE:
            AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        yield folder


def loaded(folder, **options):
    """On a GPU, transformers would fetch kernels from its hub."""
    return AutoModelForCausalLM.from_pretrained(folder, use_cache=False, use_kernels=False, **options)


def text_batches(rows, length):
    """The bytes of Python's own documentation."""
    text = torch.tensor(list("\n".join(topics.values()).encode()))
    return [{"input_ids": ids, "labels": ids} for ids in text.unfold(0, length, length).split(rows)[: WARM_UP + TIMED]]


class Training(NamedTuple):
    losses: list[float]
    seconds: float
    peak_bytes: int

    def __str__(self):
        return f"{format_seconds(self.seconds)}, {format_bytes(self.peak_bytes)}"


def train(model, forward_and_backward, batches):
    gc.collect()  # models take turns on the device, so that each peak is its own
    optimizer, losses, seconds = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, fused=True), [], []

    def step(batch):
        losses.append(float(forward_and_backward(batch)))
        optimizer.step()
        optimizer.zero_grad()
        wait_for_device()

    for batch in batches:
        start = time.perf_counter()
        step(batch)
        seconds.append(time.perf_counter() - start)
    with PeakMemory() as meter:
        step(batches[0])
    return Training(losses, statistics.median(seconds[WARM_UP:]), meter.peak)


def in_plain_pytorch(folder, batches, compile=False):
    return train_plain(loaded(folder).to(DEVICE).train(), batches, compile)


def train_plain(model, batches, compile=False):
    torch.compiler.reset()
    for layer in model.model.layers if compile else ():
        layer.compile(dynamic=False)

    def forward_and_backward(batch):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            loss = model(**to_device(batch)).loss
        loss.backward()
        return loss.detach()

    return train(model, forward_and_backward, batches)


def beside_plain_pytorch(name, parallel, batches, plain):
    ours, plan = train(parallel, parallel.step, batches), parallel.plan
    error = max(abs(own / other - 1) for own, other in zip(ours.losses, plain.losses))
    fits = not IS_GPU or ours.peak_bytes <= plan.peak_memory_bytes / plan.cluster.device.usable_share
    predicted = f"{format_seconds(plan.step_seconds)}, {format_bytes(plan.peak_memory_bytes)}"
    losses = f"losses {ours.losses[0]:.2f} to {ours.losses[-1]:.2f}, within {error:.1e}"
    holds = error < LOSS_TOLERANCE and ours.losses[-1] < ours.losses[0] and fits
    return Row(name, verdict(holds), f"{ours}; plain PyTorch {plain}; predicted {predicted}; {losses}")


def _main_job(compile, experts=0):
    config, shape = MAIN_JOB
    batches, name = text_batches(*shape), "main job, compiled" if compile else "main job"
    if experts:
        sizes = {key: getattr(config, key) for key in _SIZES} | {"intermediate_size": config.hidden_size // 2}
        config, name = MixtralConfig(num_local_experts=experts, output_router_logits=True, **sizes), "experts"
    with saved(config) as first, tempfile.TemporaryDirectory() as trained:
        plain = in_plain_pytorch(first, batches, compile)
        torch.compiler.reset()
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config)
        layout = sp.Layout(microbatches=1, recompute="none")
        parallel = sp.parallelize(model, batches[0], weights=first, mp_policy=BFLOAT16, compile=compile, layout=layout)
        rows = [beside_plain_pytorch(name, parallel, batches, plain)]
        if not compile:
            parallel.save_pretrained(trained)
            exported = loaded(trained).to(DEVICE)
            with torch.no_grad():
                own, theirs = float(parallel.evaluate(batches[0])), float(exported(**to_device(batches[0])).loss)
            holds = abs(own / theirs - 1) < LOSS_TOLERANCE
            rows.append(Row(f"{name}: export", verdict(holds), f"loss {own:.3f}; from_pretrained gives {theirs:.3f}"))
    return rows


def main_job(seconds):
    return in_a_new_process(_main_job, False, seconds=seconds)


def main_job_compiled(seconds):
    return in_a_new_process(_main_job, True, seconds=seconds)


def experts(seconds):
    return in_a_new_process(_main_job, False, 16, seconds=seconds)


def beside_the_stock_trainer():
    from transformers import PrinterCallback, Trainer, TrainingArguments

    config = config_of(2, 256, 4, 256)
    data = [{"input_ids": ids, "labels": ids} for batch in text_batches(8, 64) for ids in batch["input_ids"]]
    settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "num_train_epochs": 1}
    settings |= {"bf16": True, "use_cpu": not IS_GPU, "learning_rate": 1e-4, "logging_steps": 1}
    losses = []
    for cls in (Trainer, sp.trainer(Trainer)):
        with tempfile.TemporaryDirectory() as folder:
            torch.manual_seed(0)
            arguments = TrainingArguments(folder, save_strategy="no", disable_tqdm=True, **settings)
            running = cls(LlamaForCausalLM(config), arguments, train_dataset=data)
            running.remove_callback(PrinterCallback)
            running.train()
            losses.append(
                [*(entry["loss"] for entry in running.state.log_history[:-1]), running.evaluate(data[:3])["eval_loss"]]
            )
    error = max(abs(own / other - 1) for other, own in zip(*losses, strict=True))
    return [Row("trainer: losses", verdict(error < LOSS_TOLERANCE), f"within {error:.1e} of the stock class's")]


def trainer(seconds):
    return in_a_new_process(beside_the_stock_trainer, seconds=seconds)


def _long_rows():
    """One row under each kind of mask, and with its loss in chunks. Plain PyTorch is transformers as it comes."""
    config, length = (config_of(4, 2048, 16, 128_256), 16_384) if IS_GPU else (config_of(2, 64, 4, 256), 256)
    config.max_position_embeddings, at, rows = length, torch.arange(length)[None], []
    masks = {
        "a little padding": {"attention_mask": (at < length - length // 100).long()},
        "documents": {"position_ids": at % (length // 32)},
    }
    with saved(config) as folder:
        with torch.device("meta"):
            model = LlamaForCausalLM(config)
        losses = {"loss in chunks": "chunked", "loss in fused chunks": "chunked in wide tiles" if IS_GPU else "chunked"}
        for name, extra in ({name: {} for name in ["no mask", *losses]} | masks).items():
            batches = [batch | extra for batch in text_batches(1, length)]
            if name not in losses:
                plain = in_plain_pytorch(folder, batches)
            planner = sp.Planner(model, batches[0], mp_policy=BFLOAT16, compile="fused" in name)
            plan = forcing.variant(losses.get(name, ""), planner, sp.Cluster.detect(), microbatches=1, recompute="none")
            with contextlib.closing(sp.parallelize(model, batches[0], weights=folder, plan=plan)) as parallel:
                rows.append(beside_plain_pytorch(f"a long row, {name}", parallel, batches, plain))
    return rows


def long_rows(seconds):
    return in_a_new_process(_long_rows, seconds=seconds)


def _calibration():
    preset, measured = sp.Cluster.detect().device, sp.Cluster.calibrate().device
    names = (
        "tflops_16_bit",
        "tflops_32_bit",
        "attention_share",
        "masked_attention_share",
        "memory_gbytes_per_second",
        "dispatch_microseconds" if IS_GPU else "launch_microseconds",
    )
    return [
        Row(f"calibration: {name}", "measured", f"{getattr(measured, name)}; the preset has {getattr(preset, name)}")
        for name in names
    ]


def calibration(seconds):
    return in_a_new_process(_calibration, seconds=seconds)


def built_in_check():
    """It prints its own table."""
    job = Job(timeout_seconds=60)
    holds = check.check(job, cases := check.built_in_cases(job.ranks), may_skip=False, timeout_seconds=60)
    return [Row("stageplan check", verdict(holds), f"{len(cases)} cases")]


def stageplan_check(seconds):
    return in_a_new_process(built_in_check, seconds=seconds)


def _fill(module):
    """Drawing billions of random weights on the host would take a minute, and their values do not matter here."""
    for parameter in module.parameters(recurse=False):
        parameter.fill_(0.01)


def _one_rank(rank):
    """Llama-3-8B's sizes on 16 devices like this one."""
    config, shape = (config_of(32, 4096, 32, 128_256), (32, 4096)) if IS_GPU else (config_of(2, 64, 8, 256), (16, 64))
    with torch.device("meta"):
        model = LlamaForCausalLM(config)
    batch, cluster = tokens(*shape, config.vocab_size), sp.Cluster.detect().resized(nodes=2, devices_per_node=8)
    layout = sp.Layout(pp=2, tp=2, zero=3, schedule="1f1b", microbatches=4, split_weights=True)
    plan = sp.Planner(model, batch, mp_policy=BFLOAT16).search(cluster, layout)
    run = measure_alone(model, batch, {"init_fn": _fill}, plan, rank, 2, lambda _: None)
    needed_bytes = run.predicted_bytes / cluster.device.usable_share
    return Row(
        f"rank {rank} of 16, alone",
        verdict(needed_bytes / 2 < run.peak_bytes <= needed_bytes),
        f"{format_seconds(run.seconds)}, {format_bytes(run.peak_bytes)}; "
        f"predicted {format_seconds(run.predicted_seconds)}, {format_bytes(run.predicted_bytes)}",
    )


def first_rank_of_a_large_plan(seconds):
    return [in_a_new_process(_one_rank, 0, seconds=seconds)]


def last_rank_of_a_large_plan(seconds):
    return [in_a_new_process(_one_rank, 15, seconds=seconds)]
