"""The arguments and overrides of a trainer that a plan cannot honour."""

import inspect
import itertools
from typing import Any

import torch
from transformers import Trainer

from stageplan.capture.state.code import with_inner
from stageplan.errors import InputError

_OWN_SHARDING = "The plan shards the model. To pin its choices, pass layout= to sp.trainer."
_NOT_TRACED = "It cannot be captured. For speed, set torch_compile=True."
_ONE_PRECISION = "Evaluation runs in the dtype of training, so set bf16 or fp16."
_UNUSABLE = {
    "deepspeed": _OWN_SHARDING,
    "fsdp": _OWN_SHARDING,
    "parallelism_config": _OWN_SHARDING,
    "auto_find_batch_size": "The plan cuts a batch into microbatches that fit.",
    "activation_offloading": "The plan offloads where memory is short. To pin that, pass layout= to sp.trainer.",
    "use_liger_kernel": _NOT_TRACED,
    "debug": "Its hooks read values, which a captured model has none of.",
    "bf16_full_eval": _ONE_PRECISION,
    "fp16_full_eval": _ONE_PRECISION,
    "use_transformers_continuous_batching": "A planned model samples with its generate, or feeds vLLM.",
    "save_on_each_node": "All ranks write one checkpoint, so output_dir must be on a file system that they share.",
    "enable_jit_checkpoint": "Its signal reaches the ranks at different steps, and they must save together.",
}
OPTIMIZER_KINDS = {
    **dict.fromkeys(["adamw_torch_fused", "adamw_torch", "paged_adamw_32bit"], "adamw"),
    **dict.fromkeys(["adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit", "adamw_torch_8bit"], "adamw-8bit"),
    **dict.fromkeys(["sgd", "rmsprop"], "sgd"),
    "adafactor": "adafactor",
}
"""The values of `optim` that can be honoured, and what a plan counts for each."""
_CHOICES: dict[str, tuple[object, ...]] = {
    "optim": tuple(OPTIMIZER_KINDS),
    "torch_compile_backend": ("inductor", None),
    "torch_compile_mode": ("default", None),
}
_CHOICES_IF_CAPTURED: dict[str, tuple[object, ...]] = {
    "eval_use_gather_object": (False,),
    "train_sampling_strategy": ("random", "sequential", "group_by_length"),
    "average_tokens_across_devices": (True,),
    "loss_type": ("nll", "dft"),
}


def check_arguments(args: Any, is_captured: bool) -> None:
    for name, reason in _UNUSABLE.items():
        if getattr(args, name, None):
            raise InputError(f"sp.trainer cannot honour {name}, so leave it out. {reason}")
    for name, choices in (_CHOICES | (_CHOICES_IF_CAPTURED if is_captured else {})).items():
        given = getattr(args, name, choices[0])
        if given not in choices and (name != "average_tokens_across_devices" or args.world_size > 1):
            allowed = " or ".join(repr(choice) for choice in choices if choice is not None)
            more = " Or pass another of torch's as optimizers=." if name == "optim" else ""
            raise InputError(
                f"sp.trainer cannot honour {name}={getattr(given, 'value', given)!r}. Use {allowed}.{more}"
            )
    if args.save_only_model and args.load_best_model_at_end:
        raise InputError("load_best_model_at_end needs whole checkpoints under sp.trainer. Leave out save_only_model.")


def check_device(args: Any, device: torch.device) -> None:
    if args.device.type != device.type:
        raise InputError(
            f"The trainer would use {args.device.type}, and stageplan {device.type}. On a machine with GPUs, leave out "
            "use_cpu, or hide them with CUDA_VISIBLE_DEVICES=. On any other, pass use_cpu=True."
        )


def check_job(trainer: Trainer, ranks: int) -> None:
    args, state = trainer.args, trainer.accelerator.state
    if args.n_gpu > 1 or args.world_size != ranks:
        raise InputError("sp.trainer needs one process for each device. Start the script with torchrun.")
    for plugin in ("deepspeed", "fsdp", "megatron_lm"):
        if getattr(state, f"{plugin}_plugin", None):
            raise InputError(f"accelerate's configuration turns on {plugin}, so use torchrun. {_OWN_SHARDING}")


def check_model(trainer: Trainer) -> None:
    if getattr(trainer.model, "is_quantized", False) and not getattr(trainer.model, "is_loaded_in_4bit", False):
        raise InputError("sp.trainer cannot honour this quantization_config. Use bitsandbytes' 4 bits, or 16 or more.")
    if getattr(trainer.model, "is_distributed_loading_by_transformers", False):
        raise InputError(f"sp.trainer cannot honour distributed_config, so leave it out. {_OWN_SHARDING}")


def replaces(kind: type, name: str) -> bool:
    """Whether an override of that method keeps ours from running: its class nowhere names it, as `super()` would."""

    def names_it(owner: type) -> bool:
        functions = (inspect.unwrap(member) for member in vars(owner).values() if inspect.isfunction(member))
        codes = (inner for each in functions if inspect.isfunction(each) for inner in with_inner(each.__code__))
        return any(name in code.co_names for code in codes)

    return not all(map(names_it, overrides(kind, name)))


def overrides(kind: type, name: str) -> list[type]:
    """The classes whose method of that name runs before ours."""
    return [owner for owner in itertools.takewhile(lambda each: not is_ours(each), kind.__mro__) if name in vars(owner)]


def is_ours(kind: type) -> bool:
    return kind.__module__.startswith(f"{__package__}.")
