"""Prepares a transformers model, and its collators' batches, for a trace."""

import contextlib
import inspect
import sys
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import nn

FLASH_KEYS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
"""Collators add these for FlashAttention. They have no rows, change at every step, and say what positions do."""
BORDER_KEYS = ("seq_idx", "cu_seq_lens_q")
"""Those by which kernels other than attention's tell packed documents apart."""
_ATTENTION, _EXPERTS = "_attn_implementation_internal", "_experts_implementation_internal"


def withheld_keys(inputs: Mapping[str, Any], batch_dims: Collection[str]) -> Collection[str]:
    """The inputs that a trace does without, unless the user has said how to split them."""
    has_marks = "position_ids" in inputs or "seq_idx" in inputs
    return FLASH_KEYS if has_marks and set(FLASH_KEYS).isdisjoint(batch_dims) else ()


def without_hub_kernels(model: nn.Module) -> None:
    """transformers would choose them anew at each change of mode, by the device of weights that are no longer there."""
    for module in model.modules():
        if getattr(module, "use_kernels", False) is True and callable(reset := getattr(module, "reset_kernels", None)):
            vars(module)["_kernels_device"] = torch.device("cpu")  # it refuses the meta device
            reset()


def is_flash(config: object) -> bool:
    attention = getattr(config, _ATTENTION, None)
    return isinstance(attention, str) and "flash" in attention


def asks_for_flash(model: nn.Module) -> bool:
    return any(is_flash(getattr(module, "config", None)) for module in model.modules())


def has_soft_cap(config: object) -> bool:
    """FlashAttention, FlexAttention and "eager" apply it to attention's scores, and "sdpa" leaves it out."""
    return bool(getattr(config, "attn_logit_softcapping", None))


@contextlib.contextmanager
def configured_for_tracing(model: nn.Module) -> Iterator[None]:
    outermost: dict[int, nn.Module] = {}
    for module in model.modules():
        outermost.setdefault(id(getattr(module, "config", None)), module)
    with contextlib.ExitStack() as stack:
        for module in outermost.values():
            config = getattr(module, "config", None)
            for name, setting in _settings_for_tracing(config, module):
                stack.callback(setattr, config, name, getattr(config, name))
                setattr(config, name, setting)
        yield


@contextlib.contextmanager
def always_building_masks() -> Iterator[None]:
    """As in a trace. Otherwise code that prepares a language model's mask gives None for rows without padding."""
    names, key = getattr(sys.modules.get("transformers.masking_utils"), "__dict__", {}), "_ignore_causal_mask_sdpa"
    with contextlib.ExitStack() as stack:
        if key in names:
            stack.callback(names.update, {key: names[key]})
            names[key] = lambda *args, **kwargs: False
        yield


def takes_embeddings(module: nn.Module) -> bool:
    """As a language model does, which can be told from an encoder of pictures so."""
    return "inputs_embeds" in inspect.signature(module.forward).parameters


def settings_for_running(module: nn.Module) -> dict[str, bool]:
    """In an eager region. Its weights are there only during the forward pass, and the plan chooses recomputation."""
    checkpointing = {"gradient_checkpointing": False} if vars(module).get("gradient_checkpointing") is True else {}
    return {"training": module.training, **checkpointing}


def is_lazy_setup(key: tuple[object, ...], item: object) -> bool:
    """Whether this write is one of those with which transformers begins to collect its layers' outputs."""
    is_its_hook = getattr(item, "__module__", None) == "transformers.utils.output_capturing"
    return is_its_hook or key == ("_output_capturing_hooks_installed",)


def _settings_for_tracing(config: object, module: nn.Module) -> Iterator[tuple[str, object]]:
    if getattr(config, "use_cache", None) is True:
        yield "use_cache", False
    if getattr(config, _EXPERTS, None) in ("eager", "batched_mm", "deepgemm", "sonicmoe"):
        yield _EXPERTS, "grouped_mm"  # the form that becomes a region
    # Their wrappers read the mask's values. Plain attention becomes a region, which has fused kernels too.
    if is_flash(config) or getattr(config, _ATTENTION, None) == "flex_attention":
        yield _ATTENTION, "sdpa" if getattr(module, "_supports_sdpa", True) and not has_soft_cap(config) else "eager"
