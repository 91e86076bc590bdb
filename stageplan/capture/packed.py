"""Finds the weights of 4 bits that a model reads outside their layers. It would take the packed bytes for numbers."""

import contextlib
import sys
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from stageplan.capture.eager.callees import Untraceable
from stageplan.capture.tracing.frames import is_torchs, is_users, quote
from stageplan.integrations.quantised import packings_of
from stageplan.torch_internals import pytree

_HARMLESS = ("device", "requires_grad", "is_")


class ReadsPacked(Untraceable):
    """No eager region would help."""

    def __init__(self, weight: str, place: str) -> None:
        super().__init__(
            f"{weight} is packed into 4 bits, so only its layer's own forward can use it. Leave that layer "
            f"unquantised, or use plain LoRA if this is DoRA. It is used {place}"
        )
        self.weight = weight


def refusing_packed_reads(
    model: nn.Module, weights: Mapping[str, torch.Tensor]
) -> contextlib.AbstractContextManager[object]:
    """`weights` stand for the model's parameters while it runs."""
    names = {id(weights[name]): name for name in packings_of(model)}
    return _Reads(names) if names else contextlib.nullcontext()


@dataclass(eq=False)
class _Reads(TorchFunctionMode):
    names: Mapping[int, str]
    dtype_owner: str | None = None
    """The last weight whose dtype was read. That is harmless, until something is cast to it."""

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        for leaf in pytree.tree_leaves((args, kwargs)):
            weight = self.dtype_owner if leaf is torch.uint8 else self.names.get(id(leaf))
            if weight and (place := _users_call()):
                name = getattr(func, "__name__", "")
                name = func.__self__.__name__ if name == "__get__" else name
                if name == "dtype":
                    self.dtype_owner = weight
                elif not name.startswith(_HARMLESS):
                    raise ReadsPacked(weight, place)
        return func(*args, **(kwargs or {}))


def _users_call() -> str | None:
    """Where torch was called, unless stageplan has called it."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)) if not is_torchs(frame))
    caller = next(frame for frame in frames if frame.f_code.co_name != "__torch_function__")
    return quote(caller.f_code.co_filename, caller.f_lineno) if is_users(caller) else None
