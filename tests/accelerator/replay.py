"""Replays the calls of all ranks as if each blocked until its peers made the same one.

No backend blocks more, so what passes here cannot deadlock, however small NCCL's buffers are.
"""

from collections import deque
from typing import NamedTuple


class Group(NamedTuple):
    number: int
    """In the order of creation, which is how ranks tell that they mean the same group."""
    ranks: tuple[int, ...]
    is_host: bool = False


class Collective(NamedTuple):
    """Equal on all ranks of the group. Creating a group is a collective of the whole job."""

    group: Group
    kind: str
    details: tuple = ()
    """Sizes and dtypes, and the reduction or the root."""


class Transfer(NamedTuple):
    """Equal at both ends."""

    group: Group
    source: int
    target: int
    details: tuple = ()
    is_batched: bool = False
    """Without a `device_id`, NCCL sends a batch on the group's communicator, and all else on one for the pair."""


class Mismatch(AssertionError):
    pass


class Deadlock(AssertionError):
    pass


def replay(calls_by_rank):
    """A call is a list of what a rank starts at once: a collective, a transfer, or a batch of transfers."""
    queues = [deque(list(call) for call in calls) for calls in calls_by_rank]

    def started(rank):
        return queues[rank][0] if queues[rank] else []

    def finish(operation):
        """Whether all of its ranks have come. If so, they are past it."""
        ends = {rank: next((o for o in started(rank) if _meet(o, operation)), None) for rank in _ranks_of(operation)}
        if None in ends.values():
            return False
        if len(set(ends.values())) > 1:
            raise Mismatch(_listed(ends))
        for rank, own in ends.items():
            started(rank).remove(own)
            if not started(rank):
                queues[rank].popleft()
        return True

    while any(queues):
        if not any(finish(operation) for rank in range(len(queues)) for operation in started(rank)):
            raise Deadlock(_listed({rank: started(rank) or "has ended" for rank in range(len(queues))}))


def communicators(calls):
    """Those that NCCL would make for one rank's calls, each as its group and its ranks."""
    operations = [operation for call in calls for operation in call if not operation.group.is_host]
    alone = [o for o in operations if isinstance(o, Transfer) and not o.is_batched]
    pairs = {(transfer.group.number, "pair", tuple(sorted(_ranks_of(transfer)))) for transfer in alone}
    return pairs | {(o.group.number, "all", o.group.ranks) for o in set(operations).difference(alone)}


def _ranks_of(operation):
    return operation.group.ranks if isinstance(operation, Collective) else (operation.source, operation.target)


def _meet(one, other):
    """Whether a backend would pair them. It goes by their order alone, and compares nothing."""
    return (type(one), one.group.number, _ranks_of(one)) == (type(other), other.group.number, _ranks_of(other))


def _listed(by_rank):
    return "".join(f"\nrank {rank}: {each}" for rank, each in by_rank.items())
