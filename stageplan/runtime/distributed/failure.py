"""Finds out which rank is at fault when a call fails.

A collective that fails says only that some peer is gone or late. So a rank that makes no progress posts where it is to
the job's store, from a thread, and a rank whose call has failed reads everyone's posts.
"""

import collections
import contextlib
import json
import logging
import operator
import re
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from stageplan.errors import RankFailure, StageplanError, described
from stageplan.report.units import numbered
from stageplan.runtime.distributed.job import all_arrive
from stageplan.runtime.distributed.mesh import Mesh
from stageplan.torch_internals import default_store

_DISTRIBUTED = str(Path(dist.__file__).parent)
_LOST_PEER = re.compile("gloo|nccl|time.?.?out|connection", re.IGNORECASE)
_MOST_RANKS_NAMED = 4
_LOST_RANK_SECONDS = 10
"""How long a save waits for a rank that did not answer."""


class _Interrupted(StageplanError):
    """For a call inside another. If nothing catches it, it ends the outer call at some arbitrary place."""


class DeviceQueue:
    """How far a device has come. Its host runs ahead of it, so where the host is says little about a stall.

    The host adds marks, and the watching thread asks about them. Neither waits for the device.
    """

    def __init__(self, device: torch.device) -> None:
        self._module = torch.get_device_module(device)
        self._stream = self._module.current_stream()
        self._marks: collections.deque[tuple[str, torch.cuda.Event]] = collections.deque()
        self._passed: tuple[str, float] | None = None

    def mark(self, place: str) -> None:
        self._stream, event = self._module.current_stream(), self._module.Event()
        event.record()
        self._marks.append((place, event))

    def working_since(self) -> tuple[str, float] | None:
        """The last place that the device has passed, and when that was first seen. None if it has nothing to do."""
        while self._marks and self._marks[0][1].query():
            self._passed = self._marks.popleft()[0], time.monotonic()
        return None if self._stream.query() else self._passed


class FailureMonitor:
    def __init__(self, mesh: Mesh) -> None:
        self._job, self._width, self._schedule = mesh.job, mesh.width, mesh.schedule
        self._store = dist.PrefixStore(f"stageplan/{mesh.job.host.group_name}", default_store())
        self._interval_seconds = min(1.0, mesh.job.timeout_seconds / 30)
        self._call: str | None = None
        self._place, self._since = "", 0.0
        self._threads: set[int] = set()
        """Those that the call has run on. On a GPU, backward has one of its own."""
        self._is_in_step = True
        self._failure: RankFailure | None = None
        self._can_save: bool | None = None
        """After a failure: whether all ranks have met again. None until that is known."""
        self._has_lost_a_rank = False
        is_watched = mesh.job.ranks > 1 and not mesh.job.is_fake
        self._queue = DeviceQueue(mesh.job.device) if is_watched and mesh.job.device.type != "cpu" else None
        self._closed = threading.Event()
        arguments = weakref.ref(self), self._interval_seconds, self._closed
        self._watcher = threading.Thread(target=_watch, args=arguments, daemon=True)
        if is_watched:
            self._watcher.start()

    @property
    def has_failed(self) -> bool:
        return self._failure is not None

    def close(self) -> None:
        self._refuse_if_busy("close")
        self._closed.set()
        if self._watcher.is_alive():
            self._watcher.join()

    def reached(self, place: str, stage: int | None = None) -> None:
        self._place = place if stage is None or self._schedule.chunks == 1 else f"{place} in stage {stage}"
        self._since = time.monotonic()
        self._threads.add(threading.get_ident())
        if self._queue:
            self._queue.mark(self._place)

    @contextlib.contextmanager
    def during(self, call: str, reconnect: Callable[[], None] | None = None) -> Iterator[None]:
        """Turns any failure of the call, but an error that all ranks raise together, into a `RankFailure`.

        After that, only a call that can `reconnect` runs.
        """
        self._refuse_if_busy(call)
        if self._failure and not (reconnect and self._meet_again(reconnect)):
            may_save = self._can_save is not False and not self._has_lost_a_rank
            saving = " If every rank is alive, they can still save." if may_save else ""
            raise RankFailure(
                f"An earlier call failed, so the ranks are out of step. Restart the job.{saving} {self._failure}"
            )
        self._call, self._threads, self._is_in_step = call, set(), True
        try:
            self.reached(f"the start of {call}")
            with torch.inference_mode(False):  # what a call caches must serve later steps too
                yield
        except BaseException as error:
            is_refusal = isinstance(error, StageplanError) and not isinstance(error, _Interrupted)
            if is_refusal and self._is_in_step:
                raise
            if self._job.has_shared(error):
                raise RankFailure(f"Rank {self._job.rank} raised {described(error)}") from error
            self._can_save = None
            self._failure = RankFailure(self._explain(error))
            if isinstance(error, Exception):
                raise self._failure from error
            raise
        finally:
            self._call = None

    @contextlib.contextmanager
    def out_of_step(self) -> Iterator[None]:
        """Around work in which the ranks go their own ways, so that any error is a failure."""
        self._is_in_step = False
        yield
        self._is_in_step = True

    def _refuse_if_busy(self, call: str) -> None:
        if self._call:
            raise _Interrupted(
                f"{call} was called in the middle of {self._call}, as from a signal handler or another thread. "
                "Set a flag there, and make the call from your loop."
            )

    def _meet_again(self, reconnect: Callable[[], None]) -> bool:
        if self._can_save is None:  # the others may have to wait out their timeout first
            timeout = self._job.timeout_seconds
            seconds = min(timeout, _LOST_RANK_SECONDS) if self._has_lost_a_rank else 2 * timeout
            self._can_save = all_arrive(f"{self._job.host.group_name}/again", seconds)
            if self._can_save:
                reconnect()
        return self._can_save

    def _explain(self, error: BaseException) -> str:
        place, self._call = self._place, None
        while error.__cause__:
            error = error.__cause__
        frames = traceback.extract_tb(error.__traceback__)
        in_a_collective = frames and frames[-1].filename.startswith(_DISTRIBUTED) and _LOST_PEER.search(str(error))
        is_own = not (in_a_collective or isinstance(error, dist.DistError))
        cause = described(error)
        if self._job.ranks > 1:
            self._post(place, "raised" if is_own else "gave up", cause)
        if is_own:
            return f"{self._name(self._job.rank)} failed in {place}, with {cause}"
        blame, self._has_lost_a_rank = self._blame()
        return f"{blame} {self._name(self._job.rank)} was waiting, and had reached {place}."

    def _name(self, rank: int) -> str:
        stages = self._schedule.stages_of(rank // self._width)
        return f"Rank {rank} ({numbered('stage', stages)})"

    def _post(self, place: str | None, state: str, cause: str = "") -> None:
        with contextlib.suppress(RuntimeError):  # the store may have died with its host
            self._store.set(str(self._job.rank), json.dumps([state, place, cause, time.monotonic()]))

    def _posts(self) -> list[Any]:
        keys = map(str, range(self._job.ranks))
        return [json.loads(self._store.get(key)) if self._store.check([key]) else None for key in keys]

    def _blame(self) -> tuple[str, bool]:
        """Who is at fault, and whether a rank is lost."""
        try:
            earlier = self._posts()
            time.sleep(3 * self._interval_seconds)
            later = self._posts()
        except RuntimeError:
            return f"{self._name(0)}, or its machine, is gone: the job's store does not answer.", True
        raised, silent, busy = [], [], []
        for rank, (before, post) in enumerate(zip(earlier, later)):
            if post and post[0] == "raised":
                raised.append(f"{self._name(rank)} failed in {post[1]}, with {post[2]}.")
            elif post == before and not (post and post[0] == "gave up") and rank != self._job.rank:
                silent.append(f"{self._name(rank)} does not answer: it died, or has not made this call.")
            elif post and post[0] == "busy":
                busy.append(f"{self._name(rank)} is stalled in {post[1]}.")
        waited = f"No rank answered within the timeout of {self._job.timeout_seconds:g} s."
        return " ".join((raised or silent + busy)[:_MOST_RANKS_NAMED]) or waited, bool(silent and not raised)

    def check(self) -> None:
        """Called now and then by the watching thread."""
        on_device = self._queue and self._queue.working_since()
        place, since = on_device or (self._place, self._since)
        waited_seconds = time.monotonic() - since
        if not (on_device or self._call) or waited_seconds < self._interval_seconds:
            return
        is_waiting = on_device or any(map(_is_in_a_collective, list(self._threads)))
        self._post(place, "waiting" if is_waiting else "busy")
        # NCCL ends the process at its timeout without raising, so say who is at fault before it does.
        if self._queue and 0 <= waited_seconds - self._job.timeout_seconds / 2 < self._interval_seconds:
            logging.getLogger("stageplan").warning(
                "%s %s has reached %s.", self._blame()[0], self._name(self._job.rank), place
            )


def _is_in_a_collective(thread: int) -> bool:
    """Reads its frame with C calls only, so that no thread switch happens while that is held.

    A frame that is held keeps its locals: a step's tensors, and those of torch's guards that end when they are freed.
    """
    frames = map(operator.itemgetter(thread), iter(sys._current_frames, None))
    try:
        return next(map(operator.attrgetter("f_code.co_filename"), frames)).startswith(_DISTRIBUTED)
    except KeyError:  # it has ended
        return False


def _watch(monitor: "weakref.ref[FailureMonitor]", interval_seconds: float, closed: threading.Event) -> None:
    while not closed.wait(interval_seconds) and (alive := monitor()) is not None:
        alive.check()
        del alive
