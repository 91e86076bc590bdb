"""Runs a save on a thread, one at a time, and lets no failure of it go unseen."""

import atexit
import concurrent.futures
import os
import sys
import threading
import traceback
from collections.abc import Callable

from stageplan.errors import RankFailure, StageplanError, described
from stageplan.runtime.distributed.hosts import Hosts
from stageplan.runtime.distributed.job import Job


class BackgroundSaves:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._hosts: Hosts | None = None
        """The thread's own, since its collectives fall anywhere between those of the training."""
        self._last: _Save | None = None

    def start(self, write: Callable[[Hosts], None]) -> concurrent.futures.Future[None]:
        """Every rank calls this, after `settle`. `write` must not use the device."""
        assert self._last is None
        self._hosts = self._hosts or self._job.hosts_for_a_thread()
        self._last = _Save(write, self._hosts)
        return self._last

    def settle(self, call: str) -> None:
        """Every rank calls this. It waits for the last save, and raises its failure unless some rank has looked."""
        if self._last is None:
            return
        failure, is_seen = self._last.outcome()
        by_rank = self._job.gather((failure, is_seen))
        self._forget_last()
        if failures := [each for each, _ in by_rank if each]:
            self._hosts = None  # its collectives may be out of step
            if not any(each and is_seen for each, is_seen in by_rank):
                raise _reworded(failure or failures[0], f"An earlier save failed, so this {call} has done nothing.")

    def wait(self) -> None:
        if self._last:
            self._last.outcome()

    def close(self) -> None:
        """Like `settle`, but without the other ranks."""
        failure, is_seen = self._last.outcome() if self._last else (None, False)
        self._forget_last()
        self._hosts = None
        if failure and not is_seen:
            raise _reworded(failure, "An earlier save failed.")

    def _forget_last(self) -> None:
        if self._last:
            self._last.is_seen = True
            atexit.unregister(self._last.report_at_exit)
        self._last = None


class _Save(concurrent.futures.Future[None]):
    def __init__(self, write: Callable[[Hosts], None], hosts: Hosts) -> None:
        super().__init__()
        self.is_seen = False
        """Whether the user has been given the outcome."""
        self.set_running_or_notify_cancel()  # one rank cannot cancel it for all
        # Python waits for a thread that is no daemon, and does so before `atexit` ends the process groups.
        threading.Thread(target=self._run, args=(write, hosts), name="stageplan-save", daemon=False).start()
        atexit.register(self.report_at_exit)

    def _run(self, write: Callable[[Hosts], None], hosts: Hosts) -> None:
        try:
            write(hosts)
        except BaseException as error:
            self.set_exception(error if isinstance(error, StageplanError) else _cut_short(error))
        else:
            self.set_result(None)

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.is_seen = True
        return error

    def outcome(self) -> tuple[BaseException | None, bool]:
        """Once it has ended: a copy of its failure, and whether the user has seen that."""
        failure = super().exception()
        return failure and _reworded(failure, ""), self.is_seen

    def report_at_exit(self) -> None:
        failure, is_seen = self.outcome()
        if failure and not is_seen:
            traceback.print_exception(_reworded(failure, "A save with wait=False failed."))
            atexit.register(id, _FailingExit())


class _FailingExit:
    """Only `os._exit` can still change the exit status, and in a handler it would skip those that were registered
    earlier, such as a logger's. Python drops this object once they have all run."""

    def __del__(self) -> None:
        try:
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            os._exit(1)


def _cut_short(error: BaseException) -> RankFailure:
    failure = RankFailure(
        "The save was cut short: a rank has died, or the process group was destroyed before the save had ended. "
        f"The folder's earlier checkpoint, if any, still loads. {described(error)}"
    )
    failure.__cause__ = error
    return failure


def _reworded(failure: BaseException, first: str) -> BaseException:
    return type(failure)(f"{first} {failure}".lstrip())
