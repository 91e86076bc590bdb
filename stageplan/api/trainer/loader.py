"""A trainer's batches as one process would collate them: each has the rows of all ranks, and every rank gets it.

The ranks take turns to load one, so each example is still read once, and none needs to draw the same random numbers.
"""

import copy
import itertools
import math
from collections.abc import Iterator, Sized
from typing import Any

import torch.distributed as dist
from accelerate.data_loader import DataLoaderStateMixin
from accelerate.state import GradientState
from torch.utils.data import DataLoader, IterableDataset

from stageplan.errors import InputError
from stageplan.runtime.distributed.hosts import Hosts

_SETTINGS = (
    *("collate_fn", "num_workers", "worker_init_fn", "multiprocessing_context"),
    *("prefetch_factor", "persistent_workers", "timeout"),
)


class WholeBatches(DataLoaderStateMixin):
    def __init__(self, loader: DataLoader[Any], order: Any, hosts: Hosts, joined: int, is_own: bool = False) -> None:
        """`order` is the batch sampler, of which `joined` batches make one. If it `is_own`, each rank has another."""
        if order is None:
            raise InputError("The trainer's DataLoader has batch_size=None, so its rows cannot be joined. Give it one.")
        self.dataset, self.gradient_state = loader.dataset, GradientState()
        self._order, self._hosts, self._joined, self._is_own = order, hosts, joined, is_own
        self._is_stream, self._drop_last = isinstance(self.dataset, IterableDataset), loader.drop_last
        self._epoch = self._skipped = 0
        self.total_batch_size = (getattr(order, "batch_size", None) or 1) * (hosts.ranks if is_own else joined)
        self._turns: list[list[int]] = []
        self._loader = self._new_loader(loader)

    def _new_loader(self, like: DataLoader[Any]) -> DataLoader[Any]:
        settings = {name: getattr(like, name) for name in _SETTINGS}
        if self._is_stream:
            return DataLoader(self.dataset, self.total_batch_size, drop_last=self._drop_last, **settings)
        return DataLoader(self.dataset, batch_sampler=self._turns, **settings)

    def __len__(self) -> int:
        if self._is_stream:
            return len(self._loader) - self._skipped
        return (math.floor if self._drop_last else math.ceil)(len(self._order) / self._joined) - self._skipped

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def skipping(self, count: int) -> "WholeBatches":
        """The same, without the first batches."""
        resumed = copy.copy(self)
        resumed._skipped = count
        return resumed

    def __iter__(self) -> Iterator[Any]:
        """Like accelerate's loaders, it says when a batch is the last."""
        self.begin()
        if self._is_own or self._is_stream or not getattr(self._order, "batch_size", None):
            self.remainder = -1  # the rows of the last batch are not known
        try:
            batches = self._from_each_rank_in_turn()
            following = next(batches, None)
            while following is not None:
                batch, following = following, next(batches, None)
                self.end_of_dataloader = following is None
                yield batch
            self._epoch += 1
        finally:
            self.end()

    def _from_each_rank_in_turn(self) -> Iterator[Any]:
        hosts, own = self._hosts, self._own_batches(self._loader)
        while True:
            loaded = hosts.together(lambda: next(own, None))
            for source in range(1 if self._is_stream else hosts.ranks):
                shared = [loaded]
                if hosts.ranks > 1:
                    dist.broadcast_object_list(shared, group=hosts.slow_group, group_src=source)
                if shared[0] is None:
                    return
                yield shared[0]

    def preview(self) -> Iterator[Any]:
        """The batches that this rank will load, from workers of their own. Every rank calls this."""
        return self._own_batches(self._new_loader(self._loader))

    def _own_batches(self, loader: DataLoader[Any]) -> Iterator[Any]:
        """Rank 0 reads all of a stream."""
        hosts = self._hosts
        for each in (self._order, getattr(self._order, "sampler", None), self.dataset):
            getattr(each, "set_epoch", lambda _: None)(self._epoch)
        if self._is_stream:
            return itertools.islice(_lazily(loader) if hosts.rank == 0 else (), self._skipped, None)
        if self._is_own:
            groups: Any = itertools.zip_longest(*hosts.gather(hosts.together(lambda: list(self._order))), fillvalue=())
        else:
            order = hosts.from_first_rank(lambda: list(self._order))
            groups = (order[start : start + self._joined] for start in range(0, len(order), self._joined))
        count = len(self) + self._skipped if isinstance(self._order, Sized) else None
        own = itertools.islice(groups, self._skipped + hosts.rank, count, hosts.ranks)
        self._turns[:] = [list(itertools.chain(*group)) for group in own]
        return _lazily(loader)


def _lazily(loader: DataLoader[Any]) -> Iterator[Any]:
    """An error in starting the workers then comes where the ranks share it."""
    yield from loader
