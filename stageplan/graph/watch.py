"""Watches a forward pass while it is traced, for what `torch.export` would drop without a word."""

import contextlib
import os
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from stageplan.errors import CaptureError

_LIBRARIES = (
    f"{Path(torch.__file__).parent}{os.sep}",
    f"{Path(__file__).parents[1]}{os.sep}",
    contextlib.__file__,
    "<frozen",
)


class Watcher(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._uniform_draws: set[torch.Tensor] = set()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name == "register_hook":
            raise CaptureError(
                "A hook on a tensor's gradient cannot be traced. Write it as a torch.autograd.Function, which is kept."
            )
        if name == "__get__" and getattr(func, "__self__", None) is torch.Tensor.data:
            return args[0].detach()  # export would take `x.data` for a constant
        if name in ("lt", "__lt__") and args[0] in self._uniform_draws and isinstance(args[1], int | float):  # noqa: SIM102
            if args[1] <= 0:
                return False  # `if torch.rand([]) < p` is a layer drop, and with p = 0 it is no branch at all
        result = func(*args, **(kwargs or {}))
        if func is torch.rand and result.ndim == 0:
            self._uniform_draws.add(result)
        return result


def numbers_held(model: nn.Module) -> dict[str, int | float]:
    """The plain numbers among the modules' attributes. A graph holds them as constants."""
    return {
        f"{prefix}.{name}".lstrip("."): number
        for prefix, module in model.named_modules()
        for name, number in vars(module).items()
        if type(number) in (int, float)
    }


def locate(error: BaseException, model: nn.Module) -> str:
    """The module and the line of the user's code at which `error` arose, or "" if it arose elsewhere."""
    frames = [(frame, line) for frame, line in _frames(error) if not frame.f_code.co_filename.startswith(_LIBRARIES)]
    if not frames:
        return ""
    names = {id(module): name for name, module in model.named_modules()}
    owners = [frame.f_locals["self"] for frame, _ in frames if id(frame.f_locals.get("self")) in names]
    where = f"in module {names[id(owners[-1])]!r} ({type(owners[-1]).__name__})" if owners else "in the loss"
    summary = traceback.StackSummary.extract(iter(frames[-1:]))[0]
    return f"{where}, at {summary.filename}:{summary.lineno}:\n    {summary.line}"


def _frames(error: BaseException | None) -> Iterator[tuple[FrameType, int]]:
    while error is not None:
        yield from traceback.walk_tb(error.__traceback__)
        error = error.__cause__
