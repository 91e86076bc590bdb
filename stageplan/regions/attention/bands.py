"""Divides exact spans into bands, which are what torch's fused kernels take in place of a mask."""

import functools
from typing import NamedTuple

import numpy as np

_MOST_KEY_COPIES = 4
OPEN = -1


class Band(NamedTuple):
    """Some queries of one row, and their keys. The last query lines up with the last key.

    Each query sees from `left` keys before the one that it lines up with to `right` after. An `OPEN` side has no limit.
    """

    row: int
    queries: slice
    keys: slice
    left: int
    right: int


class Division(NamedTuple):
    bands: list[Band]
    rest: np.ndarray
    """For each query, whether it is in no band, because some row's span is not exact there."""


def divide(spans: np.ndarray, key_count: int) -> Division:
    """All layers and both passes ask for the same."""
    return _divide(spans.tobytes(), spans.shape, key_count)


@functools.lru_cache(maxsize=16)
def _divide(contents: bytes, shape: tuple[int, ...], key_count: int) -> Division:
    spans = np.frombuffer(contents, np.int32).reshape(shape)
    rest = spans[..., 2].min(0) == 0
    bands = [band for row, own in enumerate(spans) for band in _bands(row, *np.where(rest, 0, own.T[:2]))]
    if sum(band.keys.stop - band.keys.start for band in bands) > _MOST_KEY_COPIES * len(spans) * key_count:
        return Division([], np.ones_like(rest))
    return Division(bands, rest)


def _bands(row: int, firsts: np.ndarray, ends: np.ndarray) -> list[Band]:
    """In a band, each of the span's two ends either stays or moves on by one from query to query."""
    moves, sees = np.diff([firsts, ends]), ends > firsts
    kinds = np.where(((moves == 0) | (moves == 1)).all(0) & (sees[1:] == sees[:-1]), 2 * moves[0] + moves[1], -1)
    changes = np.append(np.flatnonzero(np.diff(kinds)) + 1, len(kinds))
    bands, start = [], 0
    while start < len(firsts):
        kind = int(kinds[start]) if start < len(kinds) else -1
        last = start if kind < 0 else int(changes[changes.searchsorted(start, "right")])
        keys = slice(int(firsts[start]), int(ends[last]))
        left = (keys.stop - keys.start) - (last + 1 - start) if kind in (2, 3) else OPEN
        if sees[start]:
            bands.append(Band(row, slice(start, last + 1), keys, left, 0 if kind in (1, 3) else OPEN))
        start = last + 1
    return bands
