"""The choices that a user can pin."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from stageplan.errors import LayoutError
from stageplan.limits import MOST_MICROBATCHES
from stageplan.plan.offload import OFFLOADS
from stageplan.plan.recomputation import recompute_levels
from stageplan.plan.schedule import SCHEDULES, Schedule
from stageplan.plan.table import Table

ZERO_LEVELS = (0, 1, 2, 3)


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Pins choices of the search. A field left at `None` is searched."""

    pp: int | None = None
    """The number of submeshes in the pipeline."""
    dp: int | Sequence[int] | None = None
    """The width of the data axis: one number, or one per submesh."""
    tp: int | Sequence[int] | None = None
    """The width of the model axis: one number, or one per submesh."""
    cp: int | None = None
    """How many ranks share the positions of a row. Pinning `dp` or `tp` without it means 1."""
    ep: int | None = None
    """Among how many of a submesh's ranks a layer's experts are divided. It takes no further devices."""
    microbatches: int | None = None
    schedule: str | None = None
    chunks: int | None = None
    """The stages on each submesh, for the schedules that hold several."""
    zero: int | None = None
    """0 replicates parameters. 1 shards them, and gathers and reduces once a step. 2 reduces for every microbatch.
    3 also gathers at each use."""
    shard_group: int | None = None
    """How many of the `dp × cp` ranks share one copy. With `zero` pinned to 1 or more, the default is all of them."""
    recompute: str | None = None
    """`selective` keeps what products give, `keep-attention` what attention gives, and `full` only a block's inputs."""
    offload: str | None = None
    """What rests on the host: `none`, the `state` of weights and optimizer, `activations`, or `all`."""
    cuts: Sequence[str] | None = None
    """The modules that begin stages 1, 2, ..."""
    shard: Mapping[str, int | None] | None = None
    """Parameter name pattern → the dimension split on the model axis, or `None`. The first match counts."""
    split_weights: bool = False
    """Split the weights of matrix products and embeddings wherever a rule allows, and never gather them."""

    def __post_init__(self) -> None:
        for name in ("dp", "tp", "cuts"):
            if isinstance(getattr(self, name), tuple):
                object.__setattr__(self, name, list(getattr(self, name)))
        if self.split_weights is None:
            object.__setattr__(self, "split_weights", False)
        for name in ("pp", "cp", "ep", "microbatches", "chunks", "shard_group"):
            self._require(name, _is_count(getattr(self, name)), "a positive whole number")
        self._require("microbatches", (self.microbatches or 0) <= MOST_MICROBATCHES, f"at most {MOST_MICROBATCHES:,}")
        for name in ("dp", "tp"):
            widths = getattr(self, name)
            valid = _is_count(widths) or (isinstance(widths, list) and widths and all(map(_is_count, widths)))
            self._require(name, valid, "a positive whole number, or a list of one per submesh")
        named = {"schedule": SCHEDULES, "zero": ZERO_LEVELS, "recompute": recompute_levels(), "offload": OFFLOADS}
        for name, choices in named.items():
            valid = getattr(self, name) in choices and not isinstance(getattr(self, name), float)
            self._require(name, valid, f"one of {', '.join(map(repr, choices))}")
        names = isinstance(self.cuts, list) and all(isinstance(cut, str) for cut in self.cuts)
        self._require("cuts", names, "a list of module names")
        dims = isinstance(self.shard, Mapping) and all(
            isinstance(pattern, str) and (dim is None or type(dim) is int) for pattern, dim in self.shard.items()
        )
        self._require("shard", dims, "a mapping from name patterns to a dimension or None")
        self._require("split_weights", isinstance(self.split_weights, bool), "True or False")
        if self.zero == 0 and self.shard_group not in (None, 1):
            raise LayoutError(f"shard_group={self.shard_group} shards parameters, but zero=0 replicates them.")

    def _require(self, name: str, valid: Any, expected: str) -> None:
        if getattr(self, name) is not None and not valid:
            raise LayoutError(f"Layout.{name} must be {expected}, not {getattr(self, name)!r}.")

    def pins(self) -> dict[str, Any]:
        """The fields that are set."""
        fields = ((field, getattr(self, field.name)) for field in dataclasses.fields(self))
        return {field.name: pin for field, pin in fields if pin is not field.default}

    def timetable(self, table: Table | None = None) -> Schedule:
        """The schedule of a plan's layout, with its counts."""
        assert self.schedule and self.microbatches and self.pp and self.chunks
        return Schedule(self.schedule, self.microbatches, self.pp, self.chunks, table)

    def __repr__(self) -> str:
        return f"Layout({', '.join(f'{name}={pin!r}' for name, pin in self.pins().items())})"


def _is_count(number: Any) -> bool:
    return type(number) is int and number > 0


def one_or_each(widths: Sequence[int]) -> int | list[int]:
    """Widths per submesh, as a layout states them."""
    return widths[0] if len(set(widths)) == 1 else list(widths)


def for_each(widths: int | Sequence[int], submeshes: int) -> list[int]:
    """The inverse of `one_or_each`."""
    return [widths] * submeshes if isinstance(widths, int) else list(widths)


def expert_shards(shards: int, tp: int, ep: int) -> int:
    """How many ranks share one copy of the same experts: those among the ranks that share one of everything else."""
    return math.lcm(shards * tp, ep) // ep if shards > 1 else 1
