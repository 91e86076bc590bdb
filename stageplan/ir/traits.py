"""What kind of thing each operator is. Rules, passes, matchers and the cost model all ask this one table."""

import enum
import functools

import torch

from stageplan.torch_internals import OpOverload, schema_of


class Trait(enum.Enum):
    ELEMENTWISE = enum.auto()
    """Each entry of the result follows from that entry of each operand, after broadcasting."""
    COPY = enum.auto()
    """Gives the same numbers in the same order, perhaps in another shape or dtype."""
    RESHAPE = enum.auto()
    LINEAR = enum.auto()
    """f(a + b) = f(a) + f(b), in all operands at once."""
    FILL = enum.auto()
    """Makes a tensor whose entries are all equal, or are all drawn alike."""
    LOOKUP = enum.auto()
    """Reads only the entries that it returns."""
    SUM = enum.auto()
    MAXIMUM = enum.auto()
    MINIMUM = enum.auto()
    NORM = enum.auto()
    """Over features, with a weight and a bias."""
    BATCH_NORM = enum.auto()
    RANDOM = enum.auto()

    PRODUCT = enum.auto()
    """Its time goes into multiplying, and so its result is dear to compute again."""
    MATRIX_PRODUCT = enum.auto()
    GROUPED_PRODUCT = enum.auto()
    """Runs of rows, each times its own expert's matrix."""
    CONVOLUTION = enum.auto()
    ATTENTION = enum.auto()
    LINEAR_LAYER = enum.auto()
    """Begins with `linear(input, weight, bias)`."""
    SAVES_INPUT = enum.auto()
    """Keeps its activation itself for backward, and no copy of it."""
    ROUNDS_GRADIENT = enum.auto()
    """Its backward is not linear, so it must not be given partial sums."""

    ELEMENTWISE_LOSS = enum.auto()
    VECTOR_LOSS = enum.auto()
    """One for each vector along the last dimension."""
    CLASS_LOSS = enum.auto()

    ON_HOST = enum.auto()
    """Its result follows from the batch, and is computed and kept on the host."""
    COLLECTIVE = enum.auto()
    """It must run in a stage, even on what follows from the batch alone."""
    EAGER = enum.auto()
    """Runs the user's own Python."""
    SCAN = enum.auto()
    """Runs a library's kernel along the row, such as a recurrence or a short convolution."""
    ROUTED = enum.auto()
    """Sends tokens where a router has chosen. Its strategies and its cost depend on `ep`."""


Kind = str | Trait
"""An operator's name, or a trait."""
SDPA = "scaled_dot_product_attention"
_MATRIX_PRODUCT = Trait.PRODUCT, Trait.MATRIX_PRODUCT
_TABLE: dict[tuple[Trait, ...], str] = {
    # Beside those that torch tags as pointwise.
    (Trait.ELEMENTWISE,): """
        to _to_copy alias clone contiguous detach where masked_fill masked_fill_
        dropout alpha_dropout bernoulli uniform normal_ exponential
        gelu silu mish elu selu celu leaky_relu relu6 hardtanh hardswish hardsigmoid softplus log_sigmoid threshold
        __and__ __or__ __xor__ __invert__ rsub square clip clamp floor_divide isfinite isinf isclose
        add_ sub_ mul_ div_ special_erf special_expit arctan absolute
    """,
    (Trait.COPY,): "to contiguous reshape",
    (Trait.RESHAPE,): """
        reshape reshape_as view view_as _unsafe_view flatten unflatten ravel squeeze unsqueeze
        atleast_1d atleast_2d atleast_3d
    """,
    (Trait.LINEAR,): """
        to _to_copy alias clone contiguous detach neg sum mean
        reshape view permute transpose t expand select slice stack cat
    """,
    (Trait.FILL,): "full full_like zeros zeros_like ones_like scalar_tensor rand randn randint",
    (Trait.LOOKUP,): "embedding index index_select gather",
    (Trait.SUM,): "sum mean",
    (Trait.MAXIMUM,): "max.default max.dim amax any",
    (Trait.MINIMUM,): "min.default min.dim amin all",
    (Trait.NORM,): "layer_norm rms_norm group_norm",
    (Trait.BATCH_NORM,): "batch_norm native_batch_norm _native_batch_norm_legit normalize_and_track",
    _MATRIX_PRODUCT: "linear matmul mm bmm addmm baddbmm einsum",
    (*_MATRIX_PRODUCT, Trait.GROUPED_PRODUCT): "_grouped_mm transformers::grouped_mm_fallback stageplan::grouped_mm",
    (Trait.PRODUCT, Trait.CONVOLUTION): """
        convolution conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d conv_tbc
    """,
    (Trait.PRODUCT, Trait.ATTENTION): SDPA,
    (Trait.LINEAR_LAYER,): "linear",
    (Trait.SAVES_INPUT,): "linear addmm mm matmul",
    (Trait.ELEMENTWISE_LOSS,): """
        mse_loss l1_loss smooth_l1_loss huber_loss kl_div soft_margin_loss poisson_nll_loss
        binary_cross_entropy binary_cross_entropy_with_logits hinge_embedding_loss margin_ranking_loss
    """,
    (Trait.VECTOR_LOSS,): "triplet_margin_loss cosine_embedding_loss multi_margin_loss",
    (Trait.CLASS_LOSS,): "cross_entropy_loss nll_loss nll_loss_nd nll_loss2d",
}
"""A name stands for all of an operator's overloads, and `name.overload` for one."""
_TAGS = {torch.Tag.pointwise: Trait.ELEMENTWISE, torch.Tag.nondeterministic_seeded: Trait.RANDOM}


def names_with(trait: Trait) -> list[str]:
    return [name for traits, names in _TABLE.items() if trait in traits for name in names.split()]


def name_of(target: object) -> str:
    """Without the overload, such as `linear`."""
    if isinstance(target, OpOverload):
        return schema_of(target).name.removeprefix("aten::")
    return getattr(target, "__name__", "")


def traits_of(target: object) -> frozenset[Trait]:
    """Of one of torch's operators, or of a Python function. That may have `traits` or torch's `tags` of its own."""
    name, overload = name_of(target), getattr(target, "__name__", "").rpartition(".")[2]
    tagged = (_TAGS[tag] for tag in getattr(target, "tags", ()) if tag in _TAGS)
    return _listed(name, f"{name}.{overload}").union(tagged, getattr(target, "traits", ()))


@functools.cache
def _listed(*spellings: str) -> frozenset[Trait]:
    return frozenset(
        t for traits, names in _TABLE.items() if not {*spellings}.isdisjoint(names.split()) for t in traits
    )
