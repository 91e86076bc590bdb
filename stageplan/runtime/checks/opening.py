"""The check with which every call begins: all ranks make the same call, and each has arguments that it can use.

It is one small all-gather between hosts. Only when that shows a fault do the ranks exchange details. They are then
still in step, so the job can go on.
"""

import zlib
from collections.abc import Callable, Sequence

import torch

from stageplan.errors import InputError
from stageplan.runtime.distributed.hosts import Hosts, first_other
from stageplan.torch_internals import all_gather_single

_NUMBERS = 10
"""From each rank, whatever its call."""
_FAILED = -1


def agree_on_call(hosts: Hosts, prepare: Callable[[], tuple[str, Sequence[int]]]) -> list[list[int]]:
    """`prepare` checks the arguments, and gives the call in words and some numbers. Returns every rank's of each."""
    try:
        call, numbers = prepare()
    except Exception as error:
        _exchange(hosts, [_FAILED])
        hosts.share_failure(error)
        raise
    calls, *columns = _exchange(hosts, [digest(call), *numbers])
    if _FAILED in calls:
        hosts.share_failure(None)
    if other := first_other(calls):
        said = hosts.gather(call)
        raise InputError(
            f"Rank 0 called {said[0]}, but rank {other} called {said[other]}. Every rank must make each call, with "
            "the same arguments: do not put one under `if rank == 0`."
        )
    return columns[: len(numbers)]


def exchange(hosts: Hosts, number: int) -> list[int]:
    """Every rank's."""
    return _exchange(hosts, [number])[0]


def digest(item: object) -> int:
    return zlib.crc32(repr(item).encode())


def _exchange(hosts: Hosts, numbers: list[int]) -> list[list[int]]:
    assert len(numbers) <= _NUMBERS
    own = torch.tensor(numbers + [0] * (_NUMBERS - len(numbers)), device=hosts.host_device)
    table = own.repeat(hosts.ranks, 1)  # a fake process group leaves it so
    all_gather_single(table.view(-1), own, group=hosts.host)
    return table.T.tolist()
