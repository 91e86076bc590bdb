"""The random streams that an initialiser may draw from: torch's, NumPy's and Python's."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode


@contextlib.contextmanager
def own_streams() -> Iterator[None]:
    """Afterwards the user's streams go on as if nothing had been drawn."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]), _DefaultGenerator():
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def seed_all(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(divmod(seed, 2**32))


class _DefaultGenerator(TorchFunctionMode):
    """The numbers of a user's own generator would depend on what else the rank initialises."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **{name: None if name == "generator" else arg for name, arg in (kwargs or {}).items()})
