"""Catches what a forward pass changes outside its tensors. A graph would freeze that at its first value."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from stageplan.capture.tracing.watcher import Watcher
from stageplan.errors import CaptureError
from stageplan.torch_internals import own_tensors


@contextlib.contextmanager
def keeping_state(model: nn.Module, watcher: Watcher) -> Iterator[None]:
    """Around a traced forward pass: a buffer that it replaces is written in place, and other changes are refused."""
    attributes, generators = _attributes(model), generator_states()
    buffers = [(own_tensors(module)[1], dict(own_tensors(module)[1])) for module in model.modules()]
    yield
    for name, now in _attributes(model).items():
        before = attributes.get(name, now)
        if isinstance(before, torch.Tensor):
            changed = before is not now and before in watcher.operands
        else:
            changed = type(before) in (bool, int, float) and (type(now) is not type(before) or now != before)
        if changed:
            raise CaptureError(f"The forward pass changes {name!r}, which a graph would freeze. Keep it in a buffer.")
    if generators != generator_states():
        raise CaptureError(
            "The forward pass draws from Python's or NumPy's random numbers, which a graph would freeze. "
            "Draw with torch, or outside the model."
        )
    for table, old in buffers:
        for name, buffer in old.items():
            if buffer is not None and table.get(name) is not buffer:
                _write_in_place(name, buffer, table.get(name))
                table[name] = buffer


def _write_in_place(name: str, buffer: torch.Tensor, new: Any) -> None:
    if not isinstance(new, torch.Tensor) or new.shape != buffer.shape:
        raise CaptureError(f"The forward pass gives the buffer {name!r} another shape. Keep its shape fixed.")
    buffer.copy_(new.detach())


def _attributes(model: nn.Module) -> dict[str, Any]:
    modules = model.named_modules()
    return {f"{prefix}.{name}".lstrip("."): item for prefix, module in modules for name, item in vars(module).items()}


def generator_states() -> tuple[Any, ...]:
    numpy_state: Any = np.random.get_state()
    return random.getstate(), numpy_state[1].tobytes(), numpy_state[2:]
