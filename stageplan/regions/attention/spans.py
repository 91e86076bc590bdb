"""Works out, on the host, between which keys lie all those that each query sees."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from stageplan.ir import Graph, Operator, Region, Sizes, Trait
from stageplan.sharding.relation import Relation, relate

CAUSAL, UNMASKED = "causal", "unmasked"
_ORDER = ("eq", "le", "ge", "is", "not")  # positions may begin anew in each document, so documents come first


@dataclass(frozen=True)
class Spans(Region):
    """Gives rows × queries × 3 numbers: the first key, the end, and whether the query sees just those between."""

    terms: tuple[tuple[str, int], ...]
    """The kind and the shift of each `Term`."""
    blind_see_all: bool
    """Whether a query that sees no key attends to all, as when keys are hidden by a finite number."""

    traits = (Trait.ON_HOST,)
    __name__ = "attention_spans"

    def relations(self, operator: Operator) -> Relation:
        return relate(operator, others="b _ _ _", out="b _ _")

    def __call__(self, **args: Any) -> torch.Tensor:
        """`keys` and `queries` have each term's numbers or flags."""
        (rows, query_count, _), key_count = args["size"], args["key_count"]
        search = _Search(rows, query_count, key_count)
        for (kind, shift), keys, queries in sorted(zip(self.terms, args["keys"], args["queries"]), key=_rank):
            search.narrow(kind, _flat(keys, rows, key_count), _flat(queries, rows, query_count), shift)
        is_blind = search.ends <= search.firsts
        found = np.stack([search.firsts - search.row_starts, search.ends - search.row_starts, search.is_exact], -1)
        found[is_blind] = 0, 0, 1
        if self.blind_see_all:  # where the span is not exact, the query may be blind too
            found[is_blind | ~search.is_exact] = 0, key_count, 0
        return torch.from_numpy(found.astype(np.int32).reshape(rows, query_count, 3))


def _rank(term: tuple[tuple[str, int], object, object]) -> int:
    return _ORDER.index(term[0][0])


def _flat(tensor: torch.Tensor | None, rows: int, count: int) -> Any:
    return None if tensor is None else tensor.flatten(1).expand(rows, count).reshape(-1).numpy()


class _Search:
    """All rows lie end to end. Each term narrows the spans, and keeps them exact if it can tell that they are."""

    def __init__(self, rows: int, queries: int, keys: int) -> None:
        self._query_rows, self._key_rows = np.arange(rows).repeat(queries), np.arange(rows).repeat(keys)
        self.row_starts = self._query_rows * keys
        self.firsts, self.ends = self.row_starts, self.row_starts + keys
        self.is_exact = np.ones(rows * queries, bool)

    def narrow(self, kind: str, keys: Any, queries: Any, shift: int) -> None:
        if keys is None:
            self.ends = np.where(queries == (kind == "is"), self.ends, self.firsts)
        elif queries is None:
            self._to_flagged(keys == (kind == "is"))
        else:
            distinct, ranks = np.unique(np.concatenate([keys, queries + shift]), return_inverse=True)
            narrow = self._to_equal if kind == "eq" else self._to_lower if kind == "le" else self._to_higher
            narrow(ranks[: len(keys)], ranks[len(keys) :], len(distinct))
        self.ends = np.where(self.ends > self.firsts, self.ends, self.firsts)

    def _to_flagged(self, flags: np.ndarray) -> None:
        places = np.flatnonzero(flags)
        self._to_listed(places, np.searchsorted(places, self.firsts), np.searchsorted(places, self.ends))

    def _to_equal(self, keys: np.ndarray, queries: np.ndarray, count: int) -> None:
        keys, queries = self._key_rows * count + keys, self._query_rows * count + queries
        places = np.argsort(keys, kind="stable")
        ordered = keys[places] * (len(keys) + 1) + places
        starts, stops = (np.searchsorted(ordered, queries * (len(keys) + 1) + at) for at in (self.firsts, self.ends))
        self._to_listed(places, starts, stops)

    def _to_listed(self, places: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> None:
        """Each query keeps the keys at `places[start:stop]`."""
        places, has_any = np.append(places, 0), stops > starts
        self.firsts, self.ends = np.where(has_any, places[starts], 0), np.where(has_any, places[stops - 1] + 1, 0)
        self.is_exact &= self.ends - self.firsts == stops - starts

    def _to_lower(self, keys: np.ndarray, queries: np.ndarray, count: int) -> None:
        is_rising, places = self._place_in_rising_keys(keys, queries + 1, count + 1)
        self.ends = np.where(is_rising, np.minimum(self.ends, places), self.ends)

    def _to_higher(self, keys: np.ndarray, queries: np.ndarray, count: int) -> None:
        is_rising, places = self._place_in_rising_keys(keys, queries, count + 1)
        self.firsts = np.where(is_rising, np.maximum(self.firsts, places), self.firsts)
        self.firsts, self.ends = (np.where(self.firsts < self.ends, each, 0) for each in (self.firsts, self.ends))

    def _place_in_rising_keys(self, keys: np.ndarray, limits: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Whether the keys' numbers never fall within a query's span, and then the first that reaches its limit."""
        runs = np.cumsum(np.diff(keys, prepend=keys[0]) < 0)
        is_rising = runs[self.firsts] == runs[np.maximum(self.ends - 1, self.firsts)]
        self.is_exact &= is_rising
        return is_rising, np.searchsorted(runs * count + keys, runs[self.firsts] * count + limits)


def pattern_of(graph: Graph, sizes: Sizes) -> str | None:
    """Whether the spans with which a graph ends follow from the sizes alone, and are `CAUSAL` or `UNMASKED`."""
    sizes = sizes.with_rows(2)
    if (spans := graph.evaluate(graph.operators[-1].output, sizes, graph.constants_on_host())) is None:
        return None
    firsts, ends, is_exact = spans.numpy().transpose(2, 0, 1)
    keys = sizes(graph.operators[-1].args["key_count"])
    if firsts.any() or not is_exact.all():
        return None
    if ends.shape[1] == keys and (ends == np.arange(keys) + 1).all():
        return CAUSAL
    return UNMASKED if (ends == keys).all() else None
