"""What TRL's trainers that sample from the model need besides: a batch to plan for, and weights for vLLM."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from stageplan.api.trainer.served import Served
from stageplan.integrations.adapters import has_adapter

_TEMPLATE_TOKENS = 64
"""That a chat template may add to a prompt."""


def samples(trainer: Any) -> bool:
    """Whether its batches are prompts, which it completes before it computes a loss."""
    return hasattr(trainer, "_generate_and_score_completions")


def completed(trainer: Any, examples: Sequence[Mapping[str, Any]]) -> dict[str, torch.Tensor]:
    """Rows as long as these prompts may become."""
    args, tokenizer = trainer.args, getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
    prompts = [example["prompt"] for example in examples]
    length = max(map(len, tokenizer(list(map(str, prompts)))["input_ids"])) + (args.max_completion_length or 0)
    length += 0 if isinstance(prompts[0], str) else _TEMPLATE_TOKENS
    return {"input_ids": torch.ones(args.per_device_train_batch_size * args.world_size, length, dtype=torch.long)}


def as_sampled(ids: torch.Tensor) -> dict[str, torch.Tensor]:
    """In the form that the loss takes."""
    rows = {"prompt_ids": ids[:, :1], "completion_ids": ids[:, 1:]}
    return rows | {name.replace("ids", "mask"): torch.ones_like(each) for name, each in rows.items()}


def share_of_vllm(args: Any) -> float:
    """Of each device's memory, during training."""
    is_beside = getattr(args, "use_vllm", False) and args.vllm_mode == "colocate" and not args.vllm_enable_sleep_mode
    return args.vllm_gpu_memory_utilization if is_beside else 0.0


def feed_vllm(sampler: Any, served: Served) -> None:
    """TRL's `VLLMGeneration` then sends the plan's weights, or saves the adapter from them."""
    model = sampler.model
    sampler._iter_named_params = functools.partial(served.parallel.stream_weights, merged=has_adapter(model))
    if getattr(sampler, "lora_sync", False):
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        sync: Callable[[], None] = functools.partial(type(sampler).sync_weights, sampler)
        sampler.sync_weights = lambda: served.as_one_process(trained)(sync)()


@torch.no_grad()
def move_toward(served: Served, _: object, reference: torch.nn.Module, share: float) -> None:
    """In the place of `SyncRefModelCallback.sync_target_model`."""
    runtime = served.parallel._runtime
    with runtime.call("sync_ref_model"):
        for name, parameter in zip(runtime.state.names.values(), reference.parameters(), strict=True):
            parameter.lerp_(runtime.state.to_compute_with(name, parameter.dtype), share)
