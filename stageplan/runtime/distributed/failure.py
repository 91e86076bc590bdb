"""Finds out which rank is at fault when a call fails.

A collective that fails says only that some peer is gone or late. So a rank that makes no progress posts where it is to
the job's store, from a thread, and a rank whose call has failed reads everyone's posts.
"""

import contextlib
import json
import logging
import re
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from stageplan.errors import RankFailure, StageplanError
from stageplan.report.units import numbered
from stageplan.runtime.distributed.mesh import Mesh
from stageplan.torch_internals import default_store

_DISTRIBUTED = str(Path(dist.__file__).parent)
_LOST_PEER = re.compile("gloo|nccl|time.?.?out|connection", re.IGNORECASE)
_MOST_RANKS_NAMED = 4


class FailureMonitor:
    def __init__(self, mesh: Mesh) -> None:
        self._job, self._width, self._schedule = mesh.job, mesh.width, mesh.schedule
        self._store = dist.PrefixStore(f"stageplan/{mesh.job.host.group_name}", default_store())
        self._interval_seconds = min(1.0, mesh.job.timeout_seconds / 30)
        self._place: str | None = None
        self._since = 0.0
        self._queued: torch.cuda.Event | None = None
        """On a GPU a call returns before its work is done. This event says when it is."""
        self._caller = threading.get_ident()
        self._failure: RankFailure | None = None
        if mesh.job.ranks > 1:
            threading.Thread(target=_watch, args=(weakref.ref(self), self._interval_seconds), daemon=True).start()

    def reached(self, place: str, stage: int | None = None) -> None:
        self._place = place if stage is None or self._schedule.chunks == 1 else f"{place} in stage {stage}"
        self._since = time.monotonic()

    @contextlib.contextmanager
    def during(self, call: str) -> Iterator[None]:
        """Turns any failure of the call, but an error that all ranks raise together, into a `RankFailure`."""
        if self._failure:
            raise RankFailure(f"An earlier call failed, so the ranks are out of step. Restart the job. {self._failure}")
        self._caller = threading.get_ident()
        self.reached(f"the start of {call}")
        self._queued = None
        try:
            with torch.inference_mode(False):  # what a call caches must serve later steps too
                yield
        except StageplanError:
            raise
        except Exception as error:
            self._failure = RankFailure(self._explain(error))
            raise self._failure from error
        finally:
            if self._job.device.type == "cuda" and not self._failure:
                queued = torch.cuda.Event()
                queued.record()
                self._queued = queued
            else:
                self._place = None

    def _explain(self, error: BaseException) -> str:
        place, self._place = self._place, None
        while error.__cause__:
            error = error.__cause__
        frames = traceback.extract_tb(error.__traceback__)
        in_a_collective = frames[-1].filename.startswith(_DISTRIBUTED) and _LOST_PEER.search(str(error))
        is_own = not (in_a_collective or isinstance(error, dist.DistError))
        cause = f"{type(error).__name__}: {error}"
        if self._job.ranks > 1:
            self._post(place, "raised" if is_own else "gave up", cause)
        if is_own:
            return f"{self._name(self._job.rank)} failed in {place}, with {cause}"
        return f"{self._blame()} {self._name(self._job.rank)} was waiting, and had reached {place}."

    def _name(self, rank: int) -> str:
        stages = self._schedule.stages_of(rank // self._width)
        return f"Rank {rank} ({numbered('stage', stages)})"

    def _post(self, place: str | None, state: str, cause: str = "") -> None:
        with contextlib.suppress(RuntimeError):  # the store may have died with its host
            self._store.set(str(self._job.rank), json.dumps([state, place, cause, time.monotonic()]))

    def _posts(self) -> list[Any]:
        keys = map(str, range(self._job.ranks))
        return [json.loads(self._store.get(key)) if self._store.check([key]) else None for key in keys]

    def _blame(self) -> str:
        try:
            earlier = self._posts()
            time.sleep(3 * self._interval_seconds)
            later = self._posts()
        except RuntimeError:
            return f"{self._name(0)}, or its machine, is gone: the job's store does not answer."
        raised, silent, busy = [], [], []
        for rank, (before, post) in enumerate(zip(earlier, later)):
            if post and post[0] == "raised":
                raised.append(f"{self._name(rank)} failed in {post[1]}, with {post[2]}.")
            elif post == before and not (post and post[0] == "gave up") and rank != self._job.rank:
                silent.append(f"{self._name(rank)} does not answer: it died, or has not made this call.")
            elif post and post[0] == "busy":
                busy.append(f"{self._name(rank)} is stalled in {post[1]}.")
        waited = f"No rank answered within the timeout of {self._job.timeout_seconds:g} s."
        return " ".join((raised or silent + busy)[:_MOST_RANKS_NAMED]) or waited

    def check(self) -> None:
        """Called now and then by the watching thread."""
        place, waited_seconds = self._place, time.monotonic() - self._since
        if place is None or waited_seconds < self._interval_seconds:
            return
        if (queued := self._queued) and queued.query():
            return
        frame = sys._current_frames().get(self._caller)
        is_waiting = queued or (frame and frame.f_code.co_filename.startswith(_DISTRIBUTED))
        self._post(place, "waiting" if is_waiting else "busy")
        # NCCL ends the process at its timeout without raising, so say who is at fault before it does.
        if (
            self._job.device.type == "cuda"
            and 0 <= waited_seconds - self._job.timeout_seconds / 2 < self._interval_seconds
        ):
            logging.getLogger("stageplan").warning(
                "%s %s has reached %s.", self._blame(), self._name(self._job.rank), place
            )


def _watch(monitor: "weakref.ref[FailureMonitor]", interval_seconds: float) -> None:
    while (alive := monitor()) is not None:
        alive.check()
        del alive
        time.sleep(interval_seconds)
