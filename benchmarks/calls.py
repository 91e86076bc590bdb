"""Times calls, a DPO update and `generate` on two CPU ranks beside their peers, and holds memory against the plan's.

make bench NAME=calls
"""

import functools
import gc
import sys
import warnings

import datasets
import torch
import torch.distributed as dist
import trl
from support.measuring import median_ratio, show, take_turns, trainer
from support.models import llama
from support.trainers import misses_target
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

import stageplan as sp
from stageplan.runtime.peak_memory import PeakMemory
from tests.support.trainers import word_tokenizer

ROUNDS = 16
MEMORY_LAYOUTS = {
    "searched": None,
    "ZeRO-3": sp.Layout(dp=2, zero=3, microbatches=2, schedule="1f1b"),
    "tp": sp.Layout(tp=2, split_weights=True),
    "1F1B": sp.Layout(pp=2, microbatches=4, schedule="1f1b"),
    "GPipe": sp.Layout(pp=2, microbatches=4, schedule="gpipe"),
}


def called_step(model):
    def forward_and_backward():
        functional.cross_entropy(model(input_ids=own).logits.flatten(0, 1), own.roll(-1, 1).flatten()).backward()

    return trainer(model, forward_and_backward)


def planned(layout=None):
    return sp.parallelize(llama()[0], {"input_ids": ids}, called=True, layout=layout, cluster=cluster)


def misses(name, target, ours, theirs, rounds=ROUNDS):
    ratio = median_ratio(take_turns({"ours": ours, "theirs": theirs}, rounds), "ours", "theirs")
    show(f"{name}: {ratio:.3f} (target {target})")
    return ratio > target


def memory():
    for name, layout in MEMORY_LAYOUTS.items():
        step = called_step(parallel := planned(layout))
        step()
        gc.collect()
        with PeakMemory() as counter:
            step()
        dist.all_gather_object(peaks := [0, 0], counter.peak)
        share = max(peaks) / parallel.plan.peak_memory_bytes
        show(f"memory, {name}: {share:.3f} of the prediction (target 1.05)")
        parallel.close()
        yield share > 1.05


def steps():
    parallel, stock = planned(), DistributedDataParallel(llama()[0])
    yield misses(
        f"a called step under {parallel.plan.layout}, over DDP's", 1.1, called_step(parallel), called_step(stock)
    )
    for name in ("1F1B", "GPipe"):
        parallel = planned(MEMORY_LAYOUTS[name])
        step = trainer(parallel, functools.partial(parallel.step, batch))
        yield misses(f"a called step under {name}, over `step`", 1.4, called_step(parallel), step)


def generation():
    options, plain = (
        {"min_new_tokens": 64, "max_new_tokens": 64, "use_cache": True, "pad_token_id": 0},
        llama()[0].eval(),
    )
    for name in ("searched", "ZeRO-3", "1F1B"):
        models = planned(MEMORY_LAYOUTS[name]), plain
        ours, theirs = (functools.partial(model.generate, own[:, :16], **options) for model in models)
        yield misses(f"generate under {name}, over the plain model's", 1.2, ours, theirs, ROUNDS // 2)


def dpo():
    def texts(least, most):
        lengths = torch.randint(least, most, (144,), generator=generator).tolist()
        return [
            "".join(f" w{n}" for n in torch.randint(2, 96, (each,), generator=generator).tolist()) for each in lengths
        ]

    def build(cls, args, callbacks):
        kept = {name: getattr(args, name) for name in ("per_device_train_batch_size", "max_steps", "logging_steps")}
        kept |= {"save_strategy": "no", "disable_tqdm": True, "ddp_find_unused_parameters": False}
        config = trl.DPOConfig(args.output_dir, use_cpu=True, bf16=False, gradient_checkpointing=False, **kept)
        return cls(
            llama()[0], llama()[0], config, train_dataset=data, processing_class=word_tokenizer(), callbacks=callbacks
        )

    generator = torch.Generator().manual_seed(0)
    data = datasets.Dataset.from_dict({"prompt": texts(20, 40), "chosen": texts(60, 90), "rejected": texts(60, 90)})
    builds = (functools.partial(build, cls) for cls in (trl.DPOTrainer, sp.trainer(trl.DPOTrainer, cluster=cluster)))
    yield misses_target("a DPO update on rows of changing lengths", 1.1, *builds, 2, 1, 4)


dist.init_process_group("gloo")
datasets.disable_progress_bars()
warnings.filterwarnings("ignore", "Steps take")  # the other contender's steps lie between its own
cluster, (_, batch) = sp.Cluster.calibrate(), llama()
ids = batch["input_ids"]
own = ids.chunk(2)[dist.get_rank()]
show(f"torch {torch.__version__}, TRL {trl.__version__}")
parts = [part for part in (memory, steps, generation, dpo) if part.__name__ in sys.argv[1:] or not sys.argv[1:]]
missed = sum(each for part in parts for each in part())
dist.destroy_process_group()
sys.exit(bool(missed))
