"""Capture and search make millions of small objects. Each full collection meanwhile would walk all of torch's too."""

import contextlib
import gc
from collections.abc import Iterator

_OBJECTS_BETWEEN_COLLECTIONS = 200_000


@contextlib.contextmanager
def collecting_seldom() -> Iterator[None]:
    thresholds = gc.get_threshold()
    gc.set_threshold(thresholds[0] and max(thresholds[0], _OBJECTS_BETWEEN_COLLECTIONS))
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
