"""Finds the user's own code among the frames of a trace."""

import contextlib
import linecache
import os
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

import torch
from torch import nn

_TORCH = f"{Path(torch.__file__).parent}{os.sep}"
_LIBRARIES = (_TORCH, f"{Path(__file__).parents[2]}{os.sep}", contextlib.__file__, "<frozen")
_STANDS_FOR_USERS = str(Path(__file__).parents[2] / "cli" / "check_models.py")


def is_users(frame: FrameType) -> bool:
    filename = frame.f_code.co_filename
    is_exports_wrapper = (filename, frame.f_code.co_name) == ("<string>", "<lambda>")
    return (filename == _STANDS_FOR_USERS or not filename.startswith(_LIBRARIES)) and not is_exports_wrapper


def is_torchs(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_TORCH)


def quote(filename: str, line: int) -> str:
    return f"at {filename}:{line}:\n    {linecache.getline(filename, line).strip()}"


def locate(error: BaseException, model: nn.Module) -> str:
    """The module and the line of the user's code at which `error` arose, or "" if it arose elsewhere."""
    frames = [(frame, line) for frame, line in frames_of(error) if is_users(frame)]
    if not frames:
        return ""
    names = {id(module): name for name, module in model.named_modules()}
    owners = [frame.f_locals["self"] for frame, _ in frames if id(frame.f_locals.get("self")) in names]
    where = "in the loss"
    if owners:
        name, kind = names[id(owners[-1])], type(owners[-1]).__name__
        where = f"in module {name!r} ({kind})" if name else f"in {kind}"
    return f"{where}, {quote(frames[-1][0].f_code.co_filename, frames[-1][1])}"


def frames_of(error: BaseException | None) -> Iterator[tuple[FrameType, int]]:
    while error is not None:
        yield from traceback.walk_tb(error.__traceback__)
        error = error.__cause__


def stack_of(frame: FrameType | None) -> list[FrameType]:
    """Outermost first. It may have returned since."""
    return [each for each, _ in traceback.walk_stack(frame)][::-1] if frame else []
