"""The levels of recomputation. Layouts, plans, the cost model, the search and the lowering all read this one table."""

KEPT_TRAITS: dict[str, set[str]] = {
    "selective": {"PRODUCT"},
    "keep-attention": {"ATTENTION"},
    "full": set(),
}
"""A recomputed block keeps its inputs, and what the products with one of these traits give. It repeats all else.

The traits are those of `ir/traits.py`, by name, since reading a plan must not import torch. A level that keeps more
comes first.
"""


def recompute_levels() -> tuple[str, ...]:
    return "none", *KEPT_TRAITS
