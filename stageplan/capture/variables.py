"""Keeps what changes at every step from being captured at every step.

The model is traced with a stand-in in the place of each such *variable*. A number's is a tensor, which the graph is
handed at each call. Anything else has one that fails when it is used, which shows that the model does not read it.
"""

import contextlib
import numbers
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import torch

from stageplan.capture.reads import Entry
from stageplan.errors import CaptureError


def is_number(item: object) -> bool:
    return isinstance(item, numbers.Real) and not isinstance(item, bool)


def as_tensor(number: Any) -> torch.Tensor:
    """As wide as Python's own numbers."""
    return torch.tensor(
        number, dtype=torch.int64 if isinstance(number, numbers.Integral) else torch.float64, device="cpu"
    )


class _Unreadable:
    """It also remembers a use, in case the model catches the error."""

    def __init__(self, uses: list[None]) -> None:
        object.__setattr__(self, "uses", uses)

    def _refuse(self, *args: object) -> NoReturn:
        object.__getattribute__(self, "uses").append(None)
        raise CaptureError("The model reads a variable that is not a number.")

    __getattribute__ = __bool__ = __eq__ = __hash__ = __repr__ = __len__ = __iter__ = __getitem__ = _refuse


@contextlib.contextmanager
def standing_in(variables: Mapping[str, Entry], tensors: Mapping[str, torch.Tensor]) -> Iterator[None]:
    """Around a traced forward pass. `tensors` stand for the variables that are numbers."""
    uses: list[None] = []
    with contextlib.ExitStack() as stack:
        for path, entry in variables.items():
            if entry.put is None:
                raise CaptureError(f"{path} cannot be replaced.")
            stack.callback(entry.put, entry.item)
            entry.put(tensors[path] if path in tensors else _Unreadable(uses))
        yield
    if uses:
        raise CaptureError("The model reads a variable that is not a number.")
