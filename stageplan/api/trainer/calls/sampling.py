"""What TRL's trainers that sample from the model need besides: a batch to plan for, and weights for vLLM."""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from stageplan.api.trainer.calls.served import Served
from stageplan.api.trainer.loader import WholeBatches
from stageplan.api.trainer.planning import setting
from stageplan.integrations.adapters import has_adapter

_BATCHES_LOOKED_AT = 8
"""By each rank."""
_USUAL_COMPLETION_TOKENS = 256


def samples(trainer: Any) -> bool:
    """Whether its batches are prompts, which it completes before it computes a loss."""
    return hasattr(trainer, "_generate_and_score_completions")


def largest_sample(trainer: Any, loader: WholeBatches | None) -> dict[str, Any]:
    """A batch for its loss, with the rows of all ranks: the longest of the first prompts, and a full completion."""
    args, hosts, given = trainer.args, trainer.accelerator.hosts, trainer.parallel_options.get("inputs")
    if loader is None:
        prompts, completions, images = given["input_ids"][:, :1], given["input_ids"][:, 1:], None
    else:
        batches = itertools.islice(loader.preview(), _BATCHES_LOOKED_AT)
        own = hosts.together(
            lambda: max((each for batch in batches for each in _prompts(trainer, batch)), key=_size, default=None)
        )
        ids, images = max(filter(None, hosts.gather(own)), key=_size)
        rows = args.per_device_train_batch_size * args.world_size
        prompts = torch.tensor([ids] * rows)
        completions = prompts[:, -1:].expand(rows, args.max_completion_length or _USUAL_COMPLETION_TOKENS)
    batch = {"prompt_ids": prompts.to(args.device), "completion_ids": completions.to(args.device)}
    batch |= {name.replace("ids", "mask"): torch.ones_like(each) for name, each in batch.items()}
    return batch | ({"images": [images] * len(prompts)} if images else {})


def _prompts(trainer: Any, examples: Sequence[Mapping[str, Any]]) -> Iterable[tuple[list[int], Any]]:
    """The ids and the pictures of each."""
    from trl.data_utils import prepare_multimodal_messages

    def with_pictures(example: Mapping[str, Any]) -> Any:
        pictures = example.get("images") or list(filter(None, [example.get("image")]))
        prompt = example.get("prompt") or "?"  # an environment may give it
        return prepare_multimodal_messages(prompt, pictures) if pictures else prompt

    with setting(trainer, "environment_factories", None):
        ids, images, *_ = trainer._tokenize_prompts(list(map(with_pictures, examples)))
    return zip(ids, images or [None] * len(ids))


def _size(prompt: tuple[list[int], Any]) -> tuple[bool, int]:
    return bool(prompt[1]), len(prompt[0])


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


def move_toward(served: Served, _: object, reference: torch.nn.Module, share: float) -> None:
    """In the place of `SyncRefModelCallback.sync_target_model`."""
    runtime = served.parallel._runtime
    with runtime.call("sync_ref_model"), torch.no_grad():
        for name, parameter in zip(runtime.state.names.values(), reference.parameters(), strict=True):
            parameter.lerp_(runtime.state.to_compute_with(name, parameter.dtype), share)
