"""The kernels that stageplan knows: how their dimensions relate, and how much work each position is."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

Shapes = Mapping[str, tuple[int, ...]]

_DELTA_CHUNK = 64


class Counts(NamedTuple):
    """For one position of one head, in the forward pass."""

    flops: float
    """In matrix products."""
    scratch: float
    """The float32 numbers that the kernel writes and reads again, such as each chunk's state."""
    saved_by_reference: float
    """The float32 numbers that the reference keeps for backward. These are fitted to counts of them."""
    loop_launches: float = 0
    """Of the reference's loop along the row, for all heads together."""


class Kind(NamedTuple):
    patterns: Mapping[str, str]
    """For each tensor argument: `b` for rows, `l` for positions, `h` for heads, groups of heads, or channels."""
    like: str
    """The argument whose shape the result has."""
    promoted: tuple[str, ...]
    """Those whose common dtype it has."""
    counts: Callable[[Shapes, Mapping[str, Any]], Counts]
    borders: str | None = None
    """The argument by which the kernel can be told of packed documents."""
    returns_pair: bool = False
    """Whether the final state follows the result, even if that is None."""
    is_convolution: bool = False

    def dim(self, name: str, letter: str) -> int | None:
        """Of an argument."""
        letters = self.patterns.get(name, "").split()
        return letters.index(letter) if letter in letters else None

    @property
    def result_dims(self) -> tuple[int, int]:
        """Those of the heads and of the positions."""
        letters = self.patterns[self.like].split()
        return letters.index("h"), letters.index("l")


def _delta_rule(shapes: Shapes, settings: Mapping[str, Any]) -> Counts:
    """In chunks, as in arXiv 2412.06464."""
    keys, values, chunk = shapes["key"][3], shapes["value"][3], _DELTA_CHUNK
    saved = 10 * keys + 3 * values + keys * values / chunk + 5 * chunk
    if len(shapes["g"]) == 4:  # a decay for each channel, as in arXiv 2510.26692
        saved += 3 * chunk * keys + 20 * chunk
    flops = 6 * keys * values + chunk * (6 * keys + 4 * values)
    return Counts(flops, keys * values / chunk + keys + values, saved, 13 / chunk)


def _mamba_2(shapes: Shapes, settings: Mapping[str, Any]) -> Counts:
    """arXiv 2405.21060."""
    (*_, heads, width), (*_, groups, states), chunk = shapes["hidden_states"], shapes["B"], settings["chunk_size"]
    flops = 2 * chunk * (width + states * groups / heads) + 4 * width * states
    return Counts(flops, 2 * width * states / chunk, 5 * (width + states) + 3 * chunk + 2 * width * states / chunk)


def _mamba_1(shapes: Shapes, settings: Mapping[str, Any]) -> Counts:
    """Its kernel keeps the states in registers. Their arithmetic is counted as the traffic of a quarter of them."""
    states = shapes["A"][1]
    return Counts(0, states / 4, 3 * states + 4, 4)


def _convolution(shapes: Shapes, settings: Mapping[str, Any]) -> Counts:
    return Counts(0, 0, 2)


def _delta_kind(decay: str) -> Kind:
    patterns = dict.fromkeys(["query", "key", "value"], "b l h _") | {"g": decay, "beta": "b l h"}
    return Kind(patterns, "value", ("query",), _delta_rule, "cu_seqlens", returns_pair=True)


KINDS = {
    "chunk_gated_delta_rule": _delta_kind("b l h"),
    "chunk_kda": _delta_kind("b l h _"),
    "mamba_chunk_scan_combined": Kind(
        dict.fromkeys(["hidden_states", "B", "C"], "b l h _") | {"dt": "b l h", "A": "h", "D": "h", "dt_bias": "h"},
        like="hidden_states",
        promoted=("hidden_states", "A"),
        counts=_mamba_2,
        borders="seq_idx",
    ),
    "selective_scan_fn": Kind(
        dict.fromkeys(["hidden_states", "dt", "z"], "b h l")
        | {"A": "h _", "B": "b _ l", "C": "b _ l", "D": "h", "delta_bias": "h"},
        like="hidden_states",
        promoted=("hidden_states", "D", "z"),
        counts=_mamba_1,
    ),
    "causal_conv1d_fn": Kind(
        {"hidden_states": "b h l", "weight": "h _", "bias": "h"},
        like="hidden_states",
        promoted=("hidden_states",),
        counts=_convolution,
        borders="seq_idx",
        is_convolution=True,
    ),
}
"""By the kernel's name in its package. The arguments have the names of transformers' references."""
WHOLE_LAYERS = ("mamba_split_conv1d_scan_combined", "mamba_inner_fn")
"""These would hide a layer's projections. If they return None, the layer calls the kernels above in their place."""
FINAL_STATES = ("output_final_state", "return_final_states", "return_last_state")
"""The flags that ask for the state at the row's end, which only a cache wants."""
