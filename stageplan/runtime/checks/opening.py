"""The check with which every call begins: all ranks make the same call, and each has arguments that it can use.

It is one small all-gather between hosts. Only when that shows a fault do the ranks exchange details. They are then
still in step, so the job can go on.
"""

import zlib
from collections.abc import Callable, Sequence

import torch

from stageplan.errors import InputError
from stageplan.runtime.distributed.hosts import first_other
from stageplan.runtime.distributed.job import Job
from stageplan.torch_internals import all_gather_single

_NUMBERS = 10
"""From each rank, whatever its call."""
_FAILED = -1


def agree_on_call(job: Job, prepare: Callable[[], tuple[str, Sequence[int]]]) -> list[list[int]]:
    """`prepare` checks the arguments, and gives the call in words and some numbers. Returns every rank's of each."""
    try:
        call, numbers = prepare()
    except Exception as error:
        _exchange(job, [_FAILED])
        job.share_failure(error)
        raise
    calls, *columns = _exchange(job, [digest(call), *numbers])
    if _FAILED in calls:
        job.share_failure(None)
    if other := first_other(calls):
        said = job.gather(call)
        raise InputError(
            f"Rank 0 called {said[0]}, but rank {other} called {said[other]}. Every rank must make each call, with "
            "the same arguments: do not put one under `if rank == 0`."
        )
    return columns[: len(numbers)]


def exchange(job: Job, number: int) -> list[int]:
    """Every rank's."""
    return _exchange(job, [number])[0]


def digest(item: object) -> int:
    return zlib.crc32(repr(item).encode())


def _exchange(job: Job, numbers: list[int]) -> list[list[int]]:
    assert len(numbers) <= _NUMBERS
    own = torch.tensor(numbers + [0] * (_NUMBERS - len(numbers)), device="cpu")
    table = own.repeat(job.ranks, 1)  # a fake process group leaves it so
    all_gather_single(table.view(-1), own, group=job.host)
    return table.T.tolist()
