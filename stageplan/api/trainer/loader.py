"""A trainer's batches as one process would collate them: each has the rows of all ranks, and every rank gets it.

The ranks take turns to load one, so each example is still read once. Rank 0 loads them all if they come from a stream,
or if loading draws random numbers outside workers: the ranks are seeded alike, and would repeat each other's.
"""

import copy
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sized
from typing import Any

import torch
import torch.distributed as dist
from accelerate.data_loader import DataLoaderStateMixin
from accelerate.state import GradientState
from accelerate.utils import find_batch_size
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from stageplan.capture.state.listing import global_random_state
from stageplan.errors import InputError
from stageplan.integrations.pictures import spans_of_pictures
from stageplan.runtime.distributed.hosts import Hosts
from stageplan.weights.rng import own_streams

_SETTINGS = (
    *("collate_fn", "num_workers", "worker_init_fn", "multiprocessing_context"),
    *("prefetch_factor", "persistent_workers", "timeout"),
)
_EXAMPLES_LOOKED_AT = 1024
"""By each rank. A longer row that comes later gets a warning that it may not fit."""


class WholeBatches(DataLoaderStateMixin):
    def __init__(self, loader: DataLoader[Any], order: Any, hosts: Hosts, joined: int, is_own: bool = False) -> None:
        """`order` is the batch sampler, of which `joined` batches make one. If it `is_own`, each rank has another."""
        if order is None:
            raise InputError("The trainer's DataLoader has batch_size=None, so its rows cannot be joined. Give it one.")
        self.source, self.dataset, self.gradient_state = loader, loader.dataset, GradientState()
        self._order, self._hosts, self._joined, self.is_own = order, hosts, joined, is_own
        self._is_stream, self._drop_last = isinstance(self.dataset, IterableDataset), loader.drop_last
        self._epoch = self._skipped = 0
        self.total_batch_size = (getattr(order, "batch_size", None) or 1) * (hosts.ranks if is_own else joined)
        self.counts_last_rows = False
        """Whether to tell, as accelerate's dispatcher does, how many rows a stream's last batch has."""
        self._generator = loader.generator
        self._turns: list[list[int]] = []
        self._loader = self._new_loader(loader)

    def _new_loader(self, like: DataLoader[Any]) -> DataLoader[Any]:
        settings = {name: getattr(like, name) for name in _SETTINGS}
        settings["generator"] = torch.Generator()
        if self._is_stream:
            return DataLoader(self.dataset, self.total_batch_size, drop_last=self._drop_last, **settings)
        return DataLoader(self.dataset, batch_sampler=self._turns, **settings)

    def __len__(self) -> int:
        if self._is_stream:
            return len(self._loader) - self._skipped
        rounded = math.floor if self._drop_last else math.ceil
        return rounded(len(self._order) / self._joined) - self._skipped

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def with_rows(self, rows: int) -> "WholeBatches":
        """The same examples in the same order, with so many in each batch."""
        if rows == self.total_batch_size:
            return self
        order, resized = self._order, copy.copy(self)
        if type(order) is BatchSampler and not self.is_own:
            resized._order, resized._joined = BatchSampler(order.sampler, rows, order.drop_last), 1
        else:
            resized._joined, rest = divmod(rows, getattr(order, "batch_size", None) or 1)
            if rest or self.is_own:
                raise InputError(
                    f"The checkpoint's batches have {rows} rows, and those of the trainer's own loader have "
                    f"{self.total_batch_size} on this many ranks. Change its batch size or gradient_accumulation_steps "
                    "so that an update keeps its rows, or resume on as many ranks as before."
                )
        resized.total_batch_size = rows
        resized._loader = resized._new_loader(self._loader)
        return resized

    def skipping(self, count: int) -> "WholeBatches":
        """The same, without the first batches."""
        resumed = copy.copy(self)
        resumed._skipped = count
        return resumed

    def __iter__(self) -> Iterator[Any]:
        """Like accelerate's loaders, it says when a batch is the last."""
        self.begin()
        if self.is_own or self._is_stream or not getattr(self._order, "batch_size", None):
            self.remainder = -1  # the rows of the last batch are not known
        try:
            batches = self._from_each_rank_in_turn()
            following = next(batches, None)
            while following is not None:
                batch, following = following, next(batches, None)
                self.end_of_dataloader = following is None
                if self.end_of_dataloader and self._is_stream and self.counts_last_rows:
                    self.remainder = find_batch_size(batch)
                yield batch
            self._epoch += 1
        finally:
            self.end()

    def _from_each_rank_in_turn(self) -> Iterator[Any]:
        hosts, own = self._hosts, self._own_batches(self._loader)
        while True:
            loaded = hosts.together(lambda: next(own, None))
            for source in range(self._loading_ranks):
                shared = [loaded]
                if hosts.ranks > 1:
                    dist.broadcast_object_list(shared, group=hosts.slow_group, group_src=source)
                if shared[0] is None:
                    return
                yield shared[0]

    @functools.cached_property
    def _loading_ranks(self) -> int:
        def draws() -> bool:
            with own_streams():  # in which a generator of the user's own is replaced by the global one
                indices, before = next(iter(self._order), None), _random_states()
                if indices:
                    self._loader.collate_fn([self.dataset[index] for index in indices])
                return before != _random_states()

        if self._is_stream or self._hosts.ranks == 1:
            return 1
        return 1 if not self._loader.num_workers and self._hosts.from_first_rank(draws) else self._hosts.ranks

    def preview(self) -> Iterator[Any]:
        """The batches that this rank will load, from workers of their own. Every rank calls this."""
        return self._own_batches(self._new_loader(self._loader))

    def _own_batches(self, loader: DataLoader[Any]) -> Iterator[Any]:
        hosts, turns = self._hosts, self._loading_ranks
        # torch draws the workers' seed before a sampler draws its order.
        loader.generator.manual_seed(int(torch.empty((), dtype=torch.int64).random_(generator=self._generator)))
        for each in (self._order, getattr(self._order, "sampler", None), self.dataset):
            getattr(each, "set_epoch", lambda _: None)(self._epoch)
        if self._is_stream:
            return itertools.islice(_lazily(loader) if hosts.rank == 0 else (), self._skipped, None)
        if self.is_own:
            groups: Any = itertools.zip_longest(*hosts.gather(hosts.together(lambda: list(self._order))), fillvalue=())
        else:
            order = hosts.from_first_rank(lambda: list(self._order))
            groups = (order[start : start + self._joined] for start in range(0, len(order), self._joined))
        count = len(self) + self._skipped if isinstance(self._order, Sized) else None
        own = itertools.islice(groups, self._skipped + hosts.rank, count, turns) if hosts.rank < turns else ()
        self._turns[:] = [list(itertools.chain(*group)) for group in own]
        return _lazily(loader)


def _lazily(loader: DataLoader[Any]) -> Iterator[Any]:
    """An error in starting the workers then comes where the ranks share it."""
    yield from loader


def _random_states() -> object:
    return global_random_state(), torch.get_rng_state().tolist()


def largest_batch(
    loader: WholeBatches, hosts: Hosts, prepare: Callable[[Any], dict[str, Any]], model: nn.Module
) -> dict[str, Any]:
    """An example to plan for, in which each size is the greatest of the first batches'. Every rank calls this.

    Pictures must stay with their placeholders. So it is the batch with most of those, and its rows are only padded.
    """

    def pictures_of(batch: Mapping[str, Any]) -> dict[str, int]:
        return {name: batch[name].numel() for name in spans_of_pictures(model, batch)}

    def weight(batch: Mapping[str, Any]) -> tuple[int, int]:
        return (len(batch["input_ids"]), sum(sizes.values())) if (sizes := pictures_of(batch)) else (0, 0)

    def grown(batch: dict[str, Any], shapes: Mapping[str, torch.Size]) -> dict[str, Any]:
        pictures = pictures_of(batch)
        grow = _padded if pictures else _repeated
        return batch | {n: grow(batch[n], shape) for n, shape in shapes.items() if n in batch and n not in pictures}

    def covering(one: dict[str, Any], other: dict[str, Any]) -> dict[str, Any]:
        base, other = (other, one) if weight(other) > weight(one) else (one, other)
        return {**({} if pictures_of(base) else other), **grown(base, _shapes(other))}

    with own_streams():
        own = itertools.islice(loader.preview(), max(_EXAMPLES_LOOKED_AT // loader.total_batch_size, 1))
        largest = hosts.together(lambda: functools.reduce(covering, map(prepare, own), dict[str, Any]()))
    shapes, weights = zip(*hosts.gather((_shapes(largest), weight(largest))))
    if not shapes[0]:
        raise InputError("The trainer's data gives no batch with a tensor, so there is nothing to plan for.")
    example = [largest]
    if hosts.ranks > 1:
        dist.broadcast_object_list(example, group=hosts.slow_group, group_src=weights.index(max(weights)))
    return functools.reduce(grown, shapes, example[0])


def _shapes(batch: Mapping[str, Any]) -> dict[str, torch.Size]:
    return {name: each.shape for name, each in batch.items() if torch.is_tensor(each)}


def _repeated(tensor: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    for dim, (size, wanted) in enumerate(zip(tensor.shape, shape)):
        if 0 < size < wanted:
            tensor = tensor.index_select(dim, torch.arange(wanted) % size)
    return tensor


def _padded(tensor: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """It keeps its rows."""
    lacking = [max(wanted - size, 0) for size, wanted in zip(tensor.shape[1:], shape[1:])]
    return nn.functional.pad(tensor, [each for count in reversed(lacking) for each in (0, count)])
