"""A graph computes in each call what the model would cache. That is the same only while its sources stay the same."""

from collections.abc import Iterable
from typing import NamedTuple

from torch import nn

from stageplan.capture.state.caches import Cache
from stageplan.capture.state.reads import checksum
from stageplan.errors import CaptureError
from stageplan.torch_internals import version_of


class _Filling(NamedTuple):
    floats: tuple[float, ...]
    checksums: list[int]
    versions: list[tuple[int, int]]
    """While these stay the same, the buffers need not be read, which would wait for the device."""


class StaleCaches:
    def __init__(self) -> None:
        self._filled: dict[object, _Filling] = {}

    def check(self, caches: Iterable[Cache], model: nn.Module) -> None:
        """Before a call that would fill them, if they were empty."""
        for name, key, (floats, names) in caches:
            buffers, first = [model.get_buffer(each) for each in names], self._filled.get((name, key))
            versions = [(id(buffer), version_of(buffer)) for buffer in buffers]
            checksums = first.checksums if first and first.versions == versions else list(map(checksum, buffers))
            if first and (first.floats, first.checksums) != (floats, checksums):
                raise CaptureError(
                    f"The forward pass keeps a tensor in {name} for later calls, and what it made that from has since "
                    "changed. A graph can only compute it anew. To keep the old values, register them as a buffer. To "
                    "have the new ones, compute them in each call."
                )
            self._filled[name, key] = _Filling(floats, checksums, versions)
