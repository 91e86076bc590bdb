"""The types of a value on the model axis, and the conversions between them.

| type   | value                     | gradient        |
|--------|---------------------------|-----------------|
| `S<d>` | split along dimension d   | split along d   |
| `P`    | a partial sum             | replicated      |
| `I`    | replicated                | replicated      |
| `R`    | replicated                | a partial sum   |

Two more are `R` to an operator, and take less memory. `G` is a gathered activation, of which backward keeps only the
shard, and which it gathers again (arXiv 2205.05198). `W` is a parameter that rests as `S0` with its optimizer state,
and is gathered once for the whole step, as ZeRO-1 does on the data axis.

`E` is a parameter whose experts are divided among ranks of the whole submesh. It takes no part in the model axis, and
is never converted.

A type fixes its gradient's type, so the forward graph alone gives the communication of both passes.

A dimension is split as `torch.chunk` splits it. One that holds the rows, as a flattened `rows × length` does, is split
within each row: the rows themselves are the data axis's to split.
"""

import enum
import functools
from dataclasses import dataclass

from stageplan.ir import ROWS, Size, Sizes, Value
from stageplan.ir.values import has_rows, plain

ShardType = str
PARTIAL: ShardType = "P"
INVARIANT: ShardType = "I"
REPLICATED: ShardType = "R"
REGATHERED: ShardType = "G"
WHOLE_FOR_A_STEP: ShardType = "W"
DIVIDED: ShardType = "E"


def split(dim: int) -> ShardType:
    return f"S{dim}"


def split_dim(shard_type: ShardType) -> int | None:
    return int(shard_type[1:]) if shard_type[0] == "S" else None


def resting_dim(shard_type: ShardType) -> int | None:
    """The dimension on which a parameter of this type is split between steps."""
    return 0 if shard_type == WHOLE_FOR_A_STEP else split_dim(shard_type)


def is_kept_split(shard_type: ShardType) -> bool:
    """Whether an operator that saves an input of this type holds only a shard of it."""
    return shard_type[0] in ("S", REGATHERED)


class Move(enum.Enum):
    """What a conversion does in one pass."""

    NOTHING = "nothing"
    SLICE = "slice"
    PAD_WITH_ZEROS = "pad with zeros"
    KEEP_ON_ONE_RANK = "keep on one rank"
    ALL_GATHER = "all-gather"
    REDUCE_SCATTER = "reduce-scatter"
    ALL_REDUCE = "all-reduce"
    ALL_TO_ALL = "all-to-all"

    @property
    def communicates(self) -> bool:
        return self in (Move.ALL_GATHER, Move.REDUCE_SCATTER, Move.ALL_REDUCE, Move.ALL_TO_ALL)


_CONVERSIONS = {
    # from, to: forward, backward
    ("S", "R"): (Move.ALL_GATHER, Move.REDUCE_SCATTER),
    ("S", "G"): (Move.ALL_GATHER, Move.REDUCE_SCATTER),
    ("S", "I"): (Move.ALL_GATHER, Move.SLICE),
    ("S", "S"): (Move.ALL_TO_ALL, Move.ALL_TO_ALL),
    ("P", "S"): (Move.REDUCE_SCATTER, Move.ALL_GATHER),
    ("P", "I"): (Move.ALL_REDUCE, Move.NOTHING),
    ("P", "R"): (Move.ALL_REDUCE, Move.ALL_REDUCE),
    ("I", "R"): (Move.NOTHING, Move.ALL_REDUCE),
    ("I", "S"): (Move.SLICE, Move.ALL_GATHER),
    ("I", "P"): (Move.KEEP_ON_ONE_RANK, Move.NOTHING),
    ("R", "S"): (Move.SLICE, Move.PAD_WITH_ZEROS),
    ("R", "I"): (Move.NOTHING, Move.KEEP_ON_ONE_RANK),
    ("R", "P"): (Move.KEEP_ON_ONE_RANK, Move.KEEP_ON_ONE_RANK),
}


def conversion(source: ShardType, target: ShardType) -> tuple[Move, Move] | None:
    """The forward and backward moves from one type to another, or None if there is no such conversion."""
    return (Move.NOTHING, Move.NOTHING) if source == target else _CONVERSIONS.get((source[0], target[0]))


@functools.lru_cache(maxsize=1024)
def extent(size: Size) -> Size | None:
    """How much of a dimension the model axis can split: its size per row. None if it is not rows times something."""
    if not has_rows(size):
        return size
    per_row = plain((size / ROWS).cancel()) if size != ROWS else 1
    return None if has_rows(per_row) else per_row


@dataclass(frozen=True)
class ShardRange:
    """One rank's range of a split dimension."""

    start: int
    stop: int
    extent: int

    @classmethod
    def of(cls, extent: int, ranks: int, rank: int) -> "ShardRange":
        chunk = -(-extent // ranks)
        return cls(min(rank * chunk, extent), min((rank + 1) * chunk, extent), extent)

    @property
    def size(self) -> int:
        return self.stop - self.start


@dataclass(frozen=True)
class SplitDim:
    """A dimension of `outer × extent` elements, of which `extent` is split."""

    dim: int
    outer: int
    extent: int

    @classmethod
    def of(cls, value: Value, shard_type: ShardType, sizes: Sizes) -> "SplitDim | None":
        if (dim := split_dim(shard_type)) is None:
            return None
        size = value.shape[dim]
        outer = sizes(ROWS) if has_rows(size) else 1
        return cls(dim, outer, sizes(size) // outer)


def can_split(size: Size, ranks: int, sizes: Sizes) -> bool:
    """Whether every rank gets something of a dimension."""
    per_row = extent(size)
    return ranks > 1 and per_row is not None and ShardRange.of(sizes(per_row), ranks, ranks - 1).size > 0


def local_shape(value: Value, shard_type: ShardType, sizes: Sizes, ranks: int, rank: int = 0) -> tuple[int, ...]:
    """The shape on one rank of the model axis. Rank 0's is the largest."""
    shape = list(sizes.shape(value))
    if cut := SplitDim.of(value, shard_type, sizes):
        shape[cut.dim] = cut.outer * ShardRange.of(cut.extent, ranks, rank).size
    elif shard_type == DIVIDED:
        shape[0] //= sizes.expert_ranks
    return tuple(shape)


def type_at_cut(value: Value, ranks: int, sizes: Sizes) -> ShardType:
    """The type in which a value crosses a cut between submeshes of one shape: each rank sends its own share.

    The first dimension that can be split is usually the sequence, which is how a block's result is often left.
    """
    return next((split(dim) for dim, size in enumerate(value.shape) if can_split(size, ranks, sizes)), INVARIANT)
