"""Now and then, captures each graph that is in use again, in case the model reads something that is not watched."""

import copy
import time
import weakref

from stageplan.capture.capture import Capture
from stageplan.runtime.distributed.hosts import Hosts
from stageplan.runtime.read_tracker import Origin, ReadTracker

PATIENCE = 100
"""The job runs so many times as long as those captures take, so they cost it 1% at the most."""


class Backstop:
    def __init__(self, hosts: Hosts) -> None:
        self._hosts = hosts
        self._origins = weakref.WeakKeyDictionary[Capture, Origin]()
        self._trusted = weakref.WeakSet[Capture]()
        self._since, self._capture_seconds = time.perf_counter(), 0.0

    def copy(self) -> "Backstop":
        twin = copy.copy(self)
        twin._origins, twin._trusted = self._origins.copy(), self._trusted.copy()
        return twin

    def add(self, new: Capture, origin: Origin) -> None:
        self._origins[new] = origin
        self._trusted.add(new)
        self._capture_seconds += origin.seconds

    @property
    def is_due(self) -> bool:
        """By this rank's clock. If any rank says so, all must call `doubt_all`."""
        return 0 < PATIENCE * self._capture_seconds < time.perf_counter() - self._since

    def doubt_all(self) -> None:
        self._trusted.clear()
        self._since, self._capture_seconds = time.perf_counter(), 0.0

    def holds(self, known: Capture, tracker: ReadTracker) -> bool:
        """For the graph that the present call is about to run."""
        if known in self._trusted:
            return True
        origin, started = self._origins[known], time.perf_counter()
        if not all(self._hosts.gather(self._hosts.together(lambda: tracker.still_holds(origin)))):
            return False
        self.add(known, origin._replace(seconds=time.perf_counter() - started))
        return True
