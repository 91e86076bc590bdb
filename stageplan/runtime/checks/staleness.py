"""Finds a graph that no longer computes what the model would, though the model's state is the same."""

import time
import weakref
from typing import NamedTuple

from stageplan.capture.capture import Capture
from stageplan.capture.state.reads import checksum
from stageplan.errors import CaptureError
from stageplan.runtime.distributed.hosts import Hosts
from stageplan.runtime.read_tracker import ReadTracker
from stageplan.torch_internals import version_of

PATIENCE = 100
"""The job runs so many times as long as the backstop's captures take, so they cost it 1% at the most."""


class _Filling(NamedTuple):
    floats: tuple[float, ...]
    checksums: list[int]
    versions: list[tuple[int, int]]
    """While these stay the same, the buffers need not be read, which would wait for the device."""


class Staleness:
    """As a backstop for what is not watched, such as a file, each graph in use is captured again now and then."""

    def __init__(self, hosts: Hosts, tracker: ReadTracker) -> None:
        self._hosts, self._tracker = hosts, tracker
        self._trusted = weakref.WeakSet[Capture]()
        self._since, self._capture_seconds = time.perf_counter(), 0.0
        self._fillings: dict[object, _Filling] = {}

    def trust(self, captured: Capture) -> None:
        self._trusted.add(captured)
        self._capture_seconds += self._tracker.origins[captured].seconds

    @property
    def is_due(self) -> bool:
        """By this rank's clock. If any rank says so, all must call `doubt_all`."""
        return 0 < PATIENCE * self._capture_seconds < time.perf_counter() - self._since

    def doubt_all(self) -> None:
        self._trusted.clear()
        self._since, self._capture_seconds = time.perf_counter(), 0.0

    def holds(self, known: Capture) -> bool:
        """For the graph that the present call is about to run."""
        if known not in self._trusted:
            if not all(self._hosts.gather(self._hosts.together(lambda: self._tracker.still_holds(known)))):
                return False
            self.trust(known)
        return True

    def check_caches(self, known: Capture) -> None:
        """A graph computes in each call what the model would cache. That is the same only while its sources are."""
        for name, key, (floats, buffer_names) in known.caches:
            buffers = [self._tracker.task.model.get_buffer(each) for each in buffer_names]
            first = self._fillings.get((name, key))
            versions = [(id(buffer), version_of(buffer)) for buffer in buffers]
            checksums = first.checksums if first and first.versions == versions else list(map(checksum, buffers))
            if first and (first.floats, first.checksums) != (floats, checksums):
                raise CaptureError(
                    f"The forward pass keeps a tensor in {name} for later calls, and what it made that from has since "
                    "changed. A graph can only compute it anew. To keep the old values, register them as a buffer. To "
                    "have the new ones, compute them in each call."
                )
            self._fillings[name, key] = _Filling(floats, checksums, versions)
