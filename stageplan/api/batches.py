"""`Batches`: a loader whose place in the data does not depend on the number of ranks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils.data import default_collate

from stageplan.api.arguments import require, require_count, require_function
from stageplan.api.parallel_model import ParallelModel
from stageplan.capture.batch import BatchDims, without_rows
from stageplan.errors import InputError
from stageplan.runtime.feed import part_of


class Batches:
    """Each pass gives the dataset in another order, in whole batches of `rows` rows. The last may be shorter.

    After `follow`, it gives only this rank's part of each, for `local=True`. Pass it as the `loader` of a checkpoint,
    and a job goes on with the same batches under any plan, on any number of ranks.
    """

    def __init__(
        self, dataset: Any, rows: int, collate_fn: Callable[[list[Any]], Any] | None = None, seed: int = 0
    ) -> None:
        if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
            raise InputError(f"Batches needs a dataset with a length and an index, not a {type(dataset).__name__}.")
        require_count("rows", rows, least=1)
        require_function("collate_fn", collate_fn)
        require("seed", seed, int)
        self._dataset, self._rows, self._collate, self._seed = dataset, rows, collate_fn or default_collate, seed
        self._part, self._parts = 0, 1
        self._epoch = self._given = 0
        """The pass, and how many of its rows have been given, over all ranks."""
        self._is_fresh = True
        """Whether nothing has been given since it was made, or loaded."""
        self._before_example: int | None = None
        self._dims: BatchDims = {}

    def follow(self, parallel: ParallelModel) -> "Batches":
        """From now on, give this rank's part under that model's plan."""
        require("parallel", parallel, ParallelModel)
        self._part, self._parts = parallel.data_rank, parallel.data_size
        self._dims = parallel.plan.subject.batch_dims
        return self

    def __len__(self) -> int:
        return -(-len(self._dataset) // self._rows)

    def __iter__(self) -> Iterator[Any]:
        """The rest of the pass. If the first iterator gives only one batch, that was an example, and comes again."""
        count, ordered_epoch = len(self._dataset), None
        if self._before_example is not None:
            self._given = self._before_example
        elif self._given >= count and not self._is_fresh:
            self._epoch, self._given = self._epoch + 1, 0
        self._before_example = self._given if self._is_fresh else None
        while self._given < count:
            if ordered_epoch != self._epoch:  # a load may also come in the middle of a pass
                generator = torch.Generator().manual_seed(hash((self._seed, self._epoch)) % 2**63)
                order, ordered_epoch = torch.randperm(count, generator=generator, device="cpu"), self._epoch
            whole = order[self._given : self._given + self._rows].tolist()
            batch = self._own_part(whole)
            self._given, self._is_fresh = self._given + len(whole), False
            yield batch
            self._before_example = None
        self._epoch, self._given, self._before_example = self._epoch + 1, 0, None

    def _own_part(self, whole: Sequence[int]) -> Any:
        """A collator takes no empty list, so a part without rows is cut from one with a row."""
        own = [whole[at] for at in part_of(len(whole), self._parts, self._part)]
        batch = self._collate([self._dataset[index] for index in own or whole[:1]])
        return batch if own else without_rows(batch, self._dims)

    def state_dict(self) -> dict[str, int]:
        return {"epoch": self._epoch, "given": self._given, "seed": self._seed, "examples": len(self._dataset)}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        if not isinstance(state, Mapping) or state.keys() != self.state_dict().keys():
            raise InputError("The saved loader was no sp.Batches")
        for name in ("seed", "examples"):
            if state[name] != (own := self.state_dict()[name]):
                raise InputError(f"The saved loader has {name}={state[name]}, and this one {own}, so its order differs")
        self._epoch, self._given, self._is_fresh, self._before_example = state["epoch"], state["given"], True, None

    def reshard(self, states: Sequence[Mapping[str, int]], data_rank: int, data_size: int) -> None:
        """All ranks were at one place."""
        if any(state != states[0] for state in states):
            raise InputError("The ranks' saved loaders are at different places in the data")
        self.load_state_dict(states[0])
