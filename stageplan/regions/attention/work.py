"""What the attention region does on a rank, for full rows of one document."""

import functools
import math

import numpy as np

from stageplan.ir.work import Exchange, Kernels, Site, Work, WorkItem
from stageplan.regions import routine
from stageplan.regions.attention import fused
from stageplan.regions.attention.slabs import Recipe, queries_in_a_slab, squares_in_a_slab

GATHER, GATHER_IN_WAVES, ULYSSES = "gathered keys", "gathered keys in waves", "split heads"
"""The variants on the context axis."""
_MOST_WAVES = 8

Reach = tuple[int | None, int | None]


def waves(key_heads: int, variant: str) -> int:
    """Each has as many heads."""
    return (
        max(count for count in range(1, _MOST_WAVES + 1) if key_heads % count == 0) if variant == GATHER_IN_WAVES else 1
    )


@functools.lru_cache(maxsize=64)
def _pairs(queries: int, keys: int, reach: Reach, at_once: int) -> int:
    """Of queries and keys. Queries that run `at_once` all take the keys that any of them sees."""
    starts, (left, right) = np.arange(0, queries, at_once), reach
    stops = np.minimum(starts + at_once, queries)
    firsts = np.clip(starts - (queries if left is None else left), 0, keys)
    ends = np.clip(stops + (keys if right is None else right), firsts, keys)
    return int(((stops - starts) * (ends - firsts)).sum())


def _own_pairs(site: Site, reach: Reach, at_once: int = 1) -> float:
    """For one head of one row."""
    queries, keys = site.shapes["spans"][1], site.sizes(site.operator.args["key_count"])
    return _pairs(queries, keys, reach, at_once) * site.shapes["query"][2] / queries


def flops(site: Site, reach: Reach, at_once: int = 1) -> float:
    rows, heads, _, size = site.shapes["query"]
    return 2 * rows * heads * _own_pairs(site, reach, at_once) * (size + site.shapes["value"][-1])


def of(site: Site, recipe: Recipe, reach: Reach) -> Work:
    ranks = site.sizes.context_ranks if site.variant else 1
    itemsize = site.operator.output.dtype.itemsize
    # These are bytes.
    query, key, value = (math.prod(site.shapes[name]) * itemsize for name in ("query", "key", "value"))
    out = query // site.shapes["query"][-1] * site.shapes["value"][-1]
    saved = normalisers = 4 * math.prod(site.shapes["query"][:3])
    forward, backward = list[WorkItem](), list[WorkItem]()
    gathers, count = site.variant.startswith(GATHER), waves(site.shapes["key"][1], site.variant)
    if gathers:
        key, value = key * ranks, value * ranks
        gathering, scattering = (
            [Exchange(kind, size // count, is_overlapped=wave > 0) for wave in range(count) for size in (key, value)]
            for kind in ("all-gather", "reduce-scatter")
        )
        forward = [*gathering, Kernels(4 * count, 0, 4 * (key + value) + (2 * query if count > 1 else 0))]
        backward = [*forward, *scattering, forward[-1]]
    elif site.variant == ULYSSES:
        copies = ranks // math.gcd(site.shapes["key"][1], ranks)
        saved += out + (copies - 1) * (key + value)
        key, value = key * copies, value * copies
        exchanges = [Exchange("all-to-all", each * ranks) for each in (query, key, value, out)]
        forward = [*exchanges, Kernels(12, 0, 6 * (query + key + value + out))]
        backward = [*forward]

    head_size, inputs = max(site.shapes["query"][-1], site.shapes["value"][-1]), query + key + value
    is_banded = recipe.is_plain and not recipe.dropout and fused.has_kernel(site.on_cpu, itemsize, head_size)
    own = _in_bands(site, reach, inputs + out) if is_banded else _in_slabs(site, recipe, reach, ranks)
    forward += [_in_waves(item, count) for item in (*own.forward, Kernels(4, 0, 3 * out))]
    backward += [_in_waves(item, count) for item in (*own.backward, Kernels(6, 0, 4 * inputs))]
    temporary = own.temporary_bytes + (2 * (key + value) / count if gathers else 0)
    temporary += (inputs if is_banded else key + value) / count  # the gradients, before they are added up
    temporary += (2 * (key + value + out) + query) / count if count > 1 else 0  # what travels, and copies of the heads
    if not site.trained:
        return Work(forward, temporary_bytes=own.temporary_bytes + out + (2 * (key + value) if site.variant else 0))
    return Work(forward, backward, saved_bytes=saved, kept_bytes=out + normalisers, temporary_bytes=temporary)


def _in_waves(item: WorkItem, count: int) -> WorkItem:
    return item._replace(launches=item.launches * count) if isinstance(item, Kernels) else item


def _in_bands(site: Site, reach: Reach, moved_bytes: int) -> Work:
    has_mask = site.on_cpu and (reach[0] is not None or (site.variant.startswith(GATHER) and reach[1] is not None))
    arithmetic = flops(site, reach, fused.QUERIES_AT_ONCE if has_mask else 1)
    calls = site.shapes["query"][0] * (-(-site.shapes["query"][2] // fused.QUERIES_AT_ONCE) if has_mask else 1)
    count = 8 * (calls if site.on_cpu else 1)
    keys = min(site.sizes(site.operator.args["key_count"]), (reach[0] or math.inf) + fused.QUERIES_AT_ONCE)
    # The backward computes the scores again, and then four products for the forward's two.
    forward = Kernels(count, arithmetic, moved_bytes, attention="masked")
    backward = Kernels(count, 2.5 * arithmetic, 2.5 * moved_bytes, attention="masked")
    mask_bytes = min(fused.QUERIES_AT_ONCE, keys) * keys * site.operator.output.dtype.itemsize
    return Work([forward], [backward], temporary_bytes=mask_bytes if has_mask else 0)


def _in_slabs(site: Site, recipe: Recipe, reach: Reach, ranks: int) -> Work:
    operator, (rows, heads, queries, _) = site.operator, site.shapes["query"]
    has_bias = any(each.ndim and each.shape[1] != 1 for each in operator.args["operands"])
    itemsize = operator.output.dtype.itemsize
    squares = squares_in_a_slab(recipe, rows, heads, site.on_cpu, itemsize, has_bias)
    if site.variant == ULYSSES:
        squares, queries, ranks = max(squares // ranks, rows), queries * ranks, 1
    keys = site.sizes(operator.args["key_count"])
    at_once = min(queries_in_a_slab(squares, keys, site.on_cpu), queries)
    slabs = -(-queries // at_once)
    elementwise, on_scores = _count_instructions(recipe.routine) if recipe.routine else (0, 0)
    pairs = _own_pairs(site, reach, at_once) * queries / site.shapes["query"][2]

    is_fused = recipe.has_fused_kernel(site.on_cpu, itemsize) and not (site.on_cpu and "operands" in site.trained)
    passes = 3 if is_fused else 8 + 2 * on_scores + 4 * bool(recipe.dropout)  # over a slab, in float32
    light = Kernels(slabs * (elementwise + 8), 0, pairs * (4 * squares * passes + 2 * rows * (elementwise - on_scores)))
    products = Kernels(2 * slabs, flops(site, reach, at_once), attention="masked")
    backward = [light, light, products._replace(flops=products.flops * (3.5 if is_fused else 3))]
    alive = 1.5 if is_fused else 3 + (on_scores > 2) + 2 * bool(recipe.dropout)  # copies of a slab
    seen = keys if None in reach else min(keys, at_once + sum(each or 0 for each in reach))
    return Work([light, products], backward, temporary_bytes=4 * squares * at_once * seen * alive)


def _count_instructions(text: str) -> tuple[int, int]:
    """All of them, and those that are computed from the scores."""
    listed, from_scores = routine.parsed(text)[0], {0}
    for each in listed:
        from_scores.update(() if from_scores.isdisjoint(each.inputs) else each.outputs)
    return len(listed), len(from_scores) - 1
