"""Real ranks on loopback. They are forked from a server that has done the imports, and are sent cases."""

import contextlib
import gc
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

import cloudpickle
import pytest
import torch

from tests.support.shared_captures import sharing_captures

_CONTEXT = multiprocessing.get_context("forkserver")
_CASES_PER_START = 24
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def as_a_host(rank):
    """NCCL refuses two ranks on one GPU, unless they claim to be on different hosts. They then meet on sockets.

    NVIDIA does not support this, so a failure of a bare all-reduce here says nothing about stageplan.
    """
    sockets = {"GLOO_SOCKET_IFNAME": LOOPBACK, "NCCL_SOCKET_IFNAME": LOOPBACK, "NCCL_NET": "Socket"}
    return sockets | {"NCCL_HOSTID": f"host-{rank}", "NCCL_MAX_NCHANNELS": "1"}


class Ranks:
    """`ranks.run(function, *args)` calls the function on every rank, and returns their results."""

    def __init__(self, count, backend="gloo"):
        """Under NCCL, the ranks share one GPU."""
        self.count, self.backend, self.captures = count, backend, None
        """`captures` is a folder through which the ranks share them."""
        self._processes, self._pipes, self._cases = [], [], 0

    def _start(self):
        # A capture starts CUDA, which a fork then cannot use.
        _CONTEXT.set_forkserver_preload(["torch" if self.backend == "nccl" else "tests.support.preload"])
        self._folder = tempfile.TemporaryDirectory()
        for rank in range(self.count):
            ours, theirs = _CONTEXT.Pipe()
            arguments = rank, self.count, self.backend, self._folder.name, theirs
            process = _CONTEXT.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            theirs.close()
            self._processes.append(process)
            self._pipes.append(ours)

    def outcomes(self, function, *args, timeout=240, expected=None, **kwargs):
        """By rank: ("returned", value), ("raised", traceback) or ("died", None). Waits for `expected` ranks, or all."""
        # torch keeps old process groups alive, and their idle threads add up until they slow everything down.
        if self._cases == _CASES_PER_START:
            self.close()
        if not self._processes:
            self._start()
        self._cases += 1
        self._signal(signal.SIGCONT)
        for pipe in self._pipes:
            pipe.send_bytes(cloudpickle.dumps((function, args, kwargs, self.captures)))
        found, deadline = {}, time.monotonic() + timeout
        while not set(range(self.count) if expected is None else expected) <= found.keys():
            waiting = [pipe for rank, pipe in enumerate(self._pipes) if rank not in found]
            ready = wait(waiting, max(deadline - time.monotonic(), 0))
            if not ready:
                break
            for pipe in ready:
                try:
                    outcome = cloudpickle.loads(pipe.recv_bytes())
                except (EOFError, ConnectionError):
                    outcome = ("died", None)
                found[self._pipes.index(pipe)] = outcome
                if outcome[0] == "raised":
                    deadline = min(deadline, time.monotonic() + 3)
        if len(found) < self.count or any(kind != "returned" for kind, _ in found.values()):
            self.close()
        self._signal(signal.SIGSTOP)  # gloo's threads poll, and idle ranks would take a quarter of the machine
        return found

    def _signal(self, number):
        for process in self._processes:
            os.kill(process.pid, number)

    def run(self, function, *args, **kwargs):
        found = self.outcomes(function, *args, **kwargs)
        for rank, (kind, detail) in found.items():
            if kind != "returned":
                pytest.fail(f"Rank {rank} {kind}:\n{detail}", pytrace=False)
        assert len(found) == self.count, f"ranks {set(range(self.count)) - found.keys()} hang"
        return [found[rank][1] for rank in range(self.count)]

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
        if self._processes:
            self._folder.cleanup()
        self._processes, self._pipes, self._cases = [], [], 0


def _serve(rank, count, backend, folder, pipe):
    os.environ |= as_a_host(rank) | {"LOCAL_WORLD_SIZE": str(count)} if backend == "nccl" else as_a_host(rank)
    torch.backends.cudnn.allow_tf32 = False
    torch.set_num_threads(1)
    for case in range(sys.maxsize):
        with contextlib.suppress(EOFError):
            function, args, kwargs, captures = cloudpickle.loads(pipe.recv_bytes())
            # A fresh process group for each case also ends the groups that the one before made.
            address = f"file://{folder}/{case}"
            torch.distributed.init_process_group(backend, address, timedelta(seconds=120), count, rank)
            try:
                with sharing_captures(captures):
                    outcome = ("returned", function(*args, **kwargs))
            except BaseException:
                outcome = ("raised", traceback.format_exc())
            pipe.send_bytes(cloudpickle.dumps(outcome))
            pipe.poll(None)
            torch.distributed.destroy_process_group()
            gc.collect(1)
            continue
        return
