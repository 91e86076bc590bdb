"""Times models with eager regions on two CPU ranks beside their peers, and holds their memory against the plan's.

make bench NAME=eager
"""

import functools
import sys
import warnings

import torch
import torch.distributed as dist
import transformers
from support.measuring import median_ratio, peak_bytes, show, take_turns, trainer
from support.trainers import misses_target
from torch import nn
from torch.distributed.fsdp import fully_shard

import stageplan as sp

PICTURE, START = 4000, 4001
ROWS, UPDATES = 4, 3


def vision_language_model():
    torch.manual_seed(0)
    text = {"vocab_size": 4096, "hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4}
    text |= {
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "use_cache": False,
    }
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}
    tower = {"depth": 4, "hidden_size": 128, "intermediate_size": 384, "num_heads": 4, "out_hidden_size": 256}
    tower |= {"patch_size": 4, "window_size": 32, "fullatt_block_indexes": [3]}
    ids = {"image_token_id": PICTURE, "vision_start_token_id": START}
    config = transformers.Qwen2_5_VLConfig(text_config=text, vision_config=tower, **ids)
    return transformers.Qwen2_5_VLForConditionalGeneration(config)


def collated(seeds):
    """Rows of 128 tokens, each with a picture of 144 patches."""
    generators = [torch.Generator().manual_seed(each["seed"]) for each in seeds]
    ids = torch.stack([torch.randint(PICTURE, (128,), generator=each) for each in generators])
    ids[:, 3], ids[:, 4:40] = START, PICTURE
    text = {"input_ids": ids, "labels": ids.where(ids < PICTURE, -100), "mm_token_type_ids": (ids == PICTURE).long()}
    pixels = torch.cat([torch.randn(144, 96, generator=each) for each in generators])
    return text | {"pixel_values": pixels, "image_grid_thw": torch.tensor([[1, 12, 12]] * len(seeds))}


class Untraceable(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(256, 8, 768, 0.0, batch_first=True) for _ in range(4))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x if x.isfinite().all() else x.nan_to_num())
        return x


def is_over_its_memory(name, parallel, *batch):
    share = max(peak_bytes(parallel, *batch)) / parallel.plan.peak_memory_bytes
    show(f"{name}: the measured peak is {share:.3f} of the predicted one (target 1.05)")
    return share > 1.05


dist.init_process_group("gloo")
warnings.filterwarnings("ignore", "Steps take")  # the other contender's updates lie between its own
cluster, misses = sp.Cluster.calibrate(), 0
show(f"torch {torch.__version__}, transformers {transformers.__version__}")

data = {"train_dataset": [{"seed": seed} for seed in range(2 * ROWS * (UPDATES + 1))], "data_collator": collated}
for plan, layout, target in [("searched", None, 1.1), ("dp 2", sp.Layout(dp=2), 1.1), ("pp 2", sp.Layout(pp=2), 1.4)]:
    name = f"Qwen2.5-VL, {plan}"
    classes = transformers.Trainer, sp.trainer(transformers.Trainer, cluster=cluster, layout=layout)
    builds = (functools.partial(cls, vision_language_model(), **data) for cls in classes)
    misses += misses_target(name, target, *builds, ROWS, 1, UPDATES)
    batch = collated(data["train_dataset"][: 2 * ROWS])
    misses += is_over_its_memory(
        name, sp.parallelize(vision_language_model(), batch, layout=layout, cluster=cluster), batch
    )

x, y = torch.randn(2, 2 * ROWS, 128, 256, generator=torch.Generator().manual_seed(0))
layout = sp.Layout(dp=2, zero=3, microbatches=1, recompute="none")
parallel = sp.parallelize(Untraceable(), x, target=y, loss_fn=nn.functional.mse_loss, layout=layout, cluster=cluster)
by_hand, own = Untraceable(), parallel.rows(len(x))
for module in (*by_hand.layers, by_hand):
    fully_shard(module)
steps = {
    "ours": trainer(parallel, lambda: parallel.step(x, y)),
    "FSDP2": trainer(by_hand, lambda: nn.functional.mse_loss(by_hand(x[own]), y[own]).backward()),
}
ratio = median_ratio(take_turns(steps, 40), "ours", "FSDP2")
show(f"wholly eager: {ratio:.3f} × FSDP2 (target 1.1)")
misses += (ratio > 1.1) + is_over_its_memory("wholly eager", parallel, x, y)
dist.destroy_process_group()
sys.exit(bool(misses))
