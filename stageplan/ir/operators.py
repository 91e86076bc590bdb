"""The kinds of operator that several steps treat apart: matrix products, attention and losses."""

from stageplan.ir.graph import Graph, Operator, Value

ATTENTION = "scaled_dot_product_attention"
MASKED_ATTENTION, HEAD_AND_LOSS, EXPERTS = "masked_attention", "linear_cross_entropy", "experts"
"""The regions."""
GROUPED_PRODUCTS = ("_grouped_mm", "transformers::grouped_mm_fallback", "stageplan::grouped_mm")
MATRIX_PRODUCTS = frozenset({"linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "einsum", *GROUPED_PRODUCTS})
ELEMENTWISE_LOSSES = frozenset(
    {"mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "kl_div", "soft_margin_loss"}
) | {
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "poisson_nll_loss",
    "hinge_embedding_loss",
    "margin_ranking_loss",
}
VECTOR_LOSSES = frozenset({"triplet_margin_loss", "cosine_embedding_loss", "multi_margin_loss"})


def is_product(operator: Operator) -> bool:
    """Selective recomputation keeps what these give."""
    name = operator.name
    is_convolution = name.startswith("conv") and "weight" in operator.args
    return name in MATRIX_PRODUCTS or name in (ATTENTION, MASKED_ATTENTION, HEAD_AND_LOSS, EXPERTS) or is_convolution


def deferrable_weight(graph: Graph, operator: Operator) -> Value | None:
    """The parameter of a product whose gradient can be computed later than its input's, if it has one."""
    args = operator.args
    if operator.name in ("linear", HEAD_AND_LOSS):
        data, weight, bias = args["input"], args["weight"], args["bias"]
    elif operator.name == "addmm" and (args["alpha"], args["beta"]) == (1, 1):
        data, weight, bias = args["mat1"], args["mat2"], args["self"]
    else:
        return None
    is_plain = (
        weight.ndim == 2 and data.ndim > 1 and (bias is None or bias.shape == (weight.shape[operator.name == "addmm"],))
    )
    is_trained = graph.differentiable.issuperset([data, weight, operator.output])
    is_real = weight.dtype.is_floating_point and not operator.autocast
    return weight if is_plain and is_trained and is_real and weight in graph.parameter_names else None
