"""Every rule is checked by machine: each rank's share is run, reassembled, and compared in values and gradients."""

import functools

import pytest
import torch
from torch.nn import functional as F

from stageplan import CaptureError
from stageplan.capture.batch import Batch
from stageplan.capture.eager.callees import Choices
from stageplan.capture.state.reads import Reads
from stageplan.capture.task import Task
from stageplan.capture.to_ir import convert
from stageplan.capture.tracing.export import Request, trace
from stageplan.ir import ROWS, Operator, Value
from stageplan.ir.custom_functions import FunctionCall
from stageplan.ir.traits import Trait, names_with
from stageplan.passes.canonicalize import canonicalize
from stageplan.passes.functionalize import functionalize
from stageplan.sharding import strategies
from stageplan.sharding.check import check_rule
from stageplan.sharding.relation import relate
from stageplan.sharding.rules import RULES, relations_of
from tests.support.graphs import CPU
from tests.support.models import Calling
from tests.support.rows import check_rows

aten = torch.ops.aten


def real(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def unit(*shape):
    return (0.1 + 0.8 * torch.rand(shape, dtype=torch.float64)).requires_grad_()


def fixed(*shape):
    return unit(*shape).detach()


def ints(limit, *shape):
    return torch.randint(limit, shape)


def each(functions):
    return lambda *tensors: [function(*tensors) for function in functions]


def by_name(names, *args, **kwargs):
    return each(
        [functools.partial(lambda name, *t: getattr(aten, name)(*t, *args, **kwargs), n) for n in names.split()]
    )


def in_place(x, low):
    return [getattr(x.clone(), name)(low) for name in ("add_", "sub_", "mul_", "div_")]


def attention(**options):
    return functools.partial(F.scaled_dot_product_attention, **options)


def recurrent(kind, gates, x):
    weights = [x.new_ones(gates * 3, 6) / 9, x.new_ones(gates * 3, 3) / 9]
    state = x.new_zeros(1, x.shape[0], 3)
    return getattr(torch, kind)(
        x, [state, state] if kind == "lstm" else state, weights, False, 1, 0.0, True, False, True
    )


# The first tensor of each case has the rows. Sizes of 7 and 11 do not divide.
X, IMAGE = (2, 7, 6), (2, 6, 4, 4)
UNARY = """exp tanh sigmoid relu gelu silu mish elu selu celu leaky_relu relu6 hardtanh hardswish hardsigmoid softplus
    log_sigmoid square isfinite isinf special_erf special_expit arctan absolute neg detach"""
TRACES_SOFT_LABELS = torch.__version__ >= "2.13"  # in 2.11 they fix the batch size, and are refused
LOSSES = "mse_loss l1_loss smooth_l1_loss huber_loss kl_div soft_margin_loss binary_cross_entropy"
LOSSES += " binary_cross_entropy_with_logits poisson_nll_loss hinge_embedding_loss"
CASES = {
    "unary": (by_name(UNARY), real(*X)),
    "scalars": (
        lambda x: [
            x + 1,
            torch.div(1.0, x + 9),
            2 - x,
            x * 3,
            x / 3,
            x**2,
            x.detach() // 0.3,
            x.clip(0),
            x.clamp(max=0),
            F.threshold(x, 0.1, 2),
        ],
        real(*X),
    ),
    "binary": (by_name("add sub mul div multiply divide isclose maximum max min"), real(*X), unit(7, 1)),
    "logic": (lambda x, y: [x & y, x | y, x ^ y, ~x], ints(2, *X).bool(), ints(2, 6).bool()),
    "choice": (lambda x, y, m: [torch.where(m, x, y), x.masked_fill(m, 0.0)], real(*X), real(6), ints(2, 7, 6).bool()),
    "casts": (
        lambda x: [
            x.detach().float(),
            x.transpose(1, 2).contiguous().sin(),
            x.clone(memory_format=torch.contiguous_format),
        ],
        real(*X),
    ),
    "in place": (in_place, unit(*X), fixed(7, 6).float()),
    "prelu": (F.prelu, real(*IMAGE), real(6)),
    "full": (lambda x: torch.full_like(x, 2.0), real(*X)),
    "losses": (lambda x: [getattr(F, name)(x, x.detach().flip(1)) for name in LOSSES.split()], unit(*X)),
    "ranking": (lambda x: F.margin_ranking_loss(x, x.sin(), x.detach().sign()), real(*X)),
    "vector losses": (
        lambda x: [
            F.triplet_margin_loss(x, x.sin(), x.cos()),
            F.cosine_embedding_loss(y := x[:, 0], y.sin(), y[:, 0].detach().sign()),
            F.multi_margin_loss(y, y.argmin(1)),
        ],
        real(*X),
    ),
    "linear": (lambda x, w, b: [F.linear(x, w, b), F.linear(x, w)], real(*X), real(11, 6), real(11)),
    "matmul": (
        lambda x, w, v: [x @ w, x @ v, v @ w, x[:, None] @ w.expand(4, 6, 11), v.dot(v), w.T.mv(v), v.outer(v)],
        real(*X),
        real(6, 11),
        real(6),
    ),
    "mm": (
        lambda x, w, b: [torch.addmm(b, x.flatten(0, 1), w, beta=0.5), x.flatten(0, 1).mm(w)],
        real(*X),
        real(6, 11),
        real(11),
    ),
    "bmm": (
        lambda x: [(y := x.flatten(0, 1)).bmm(y.mT), torch.baddbmm(y[..., :1], y, y.mT, alpha=2)],
        real(2, 4, 7, 6),
    ),
    "einsum": (
        lambda x, w: [torch.einsum("...k,kn->...n", x, w), torch.einsum("bsk,kk->s", x, w[:, :6])],
        real(*X),
        real(6, 11),
    ),
    "attention": (each([attention(), attention(is_causal=True)]), real(2, 4, 7, 4), real(1, 4, 7, 4), real(1, 4, 7, 4)),
    "mask": (lambda q, m: attention()(q, q, q, m), real(2, 4, 7, 4), real(4, 7, 7)),
    "grouped heads": (
        lambda q, k: [attention(enable_gqa=True)(q, h, h) for h in (k[:, :1], k[:, :2], k[:, :3], k)],
        real(2, 12, 7, 4),
        real(1, 6, 7, 4),
    ),
    "norms": (
        lambda x, w: [F.layer_norm(x, [6], w, w), F.rms_norm(x, [6], w), F.layer_norm(x, [7, 6])],
        real(*X),
        real(6),
    ),
    "softmax": (
        lambda x: [by_name("softmax log_softmax glu", -1)(x), by_name("_softmax _log_softmax", 1, False)(x)],
        real(*X),
    ),
    "scans": (lambda x: [by_name("cumsum cumprod cummax cummin logcumsumexp sort argsort", 1)(x), x.topk(2)], real(*X)),
    "channel norms": (
        lambda x, w, m: [
            F.batch_norm(x, None, None, w, w, True),
            F.batch_norm(x, m, m, w, w),
            F.instance_norm(x, weight=w),
            F.group_norm(x, 2, w),
            F.batch_norm(x, m.clone(), m.clone(), w, w, True),
        ],
        real(*IMAGE),
        real(6),
        fixed(6),
    ),
    "sums": (
        lambda x: [x.sum(), x.sum(1), x.mean((1, 2), True), x.mean(-1), x.logsumexp(1), x.logsumexp(-1, True)],
        real(*X),
    ),
    "extremes": (
        lambda x: [
            by_name("argmax argmin all any prod max min count_nonzero", 2)(x),
            by_name("amax amin var std var_mean std_mean", [1])(x),
            torch.linalg.vector_norm(x, dim=1),
            torch.linalg.norm(x, dim=2),
        ],
        real(*X),
    ),
    "distances": (lambda x: [F.cosine_similarity(x, x.sin(), -1), F.pairwise_distance(x, x.sin())], real(*X)),
    "reshapes": (
        lambda x: [
            x.flatten(0, 1),
            x.unflatten(2, (6, 2)),
            x.flatten(1),
            x.unsqueeze(1),
            x.transpose(0, 1).sin().flatten(0, 1),
            x.flatten(),
        ],
        real(2, 6, 12),
    ),
    "moves": (
        lambda x: [
            x.permute(2, 0, 1),
            x[:, :1].expand(-1, 5, -1),
            x.repeat(1, 2, 1),
            x.unfold(1, 3, 2),
            x.tril(),
            x.triu(),
        ],
        real(2, 7, 6),
    ),
    "triangles": (by_name("tril triu"), real(2, 6, 3, 3)),
    "slices": (
        lambda x: [
            x[:, 1:5],
            x.narrow(2, 1, 2),
            x.split(4, 2),
            torch.cat([x, x], 1),
            torch.concat([x, x], 2),
            x.flip(1),
            x.roll(1, 2),
            x.diff(),
            x.repeat_interleave(2, 1),
            x.slice_scatter(x[:, :2], 1, 0, 2),
        ],
        real(*X),
    ),
    "stacks": (lambda x: [x[:, 2], x.unbind(2), torch.stack([x, x], 1), x.select_scatter(x[:, 0], 1, 3)], real(*X)),
    "pads": (lambda x: [F.pad(x, [1, 0]), aten.constant_pad_nd(x, [0, 0, 1, 1])], real(*X)),
    "complex": (lambda x: torch.view_as_real(torch.view_as_complex(x)), real(2, 7, 2)),
    "gathers": (
        lambda x, i: [
            x.gather(2, j := i.expand(x.shape[0], 7, 3)),
            x.scatter(2, j[..., :1], x[..., :1]),
            x.scatter_add(2, j, x[..., :3]),
        ],
        real(*X),
        ints(6, 7, 3),
    ),
    "take": (lambda _, x, i: x.take_along_dim(i, 2), real(2), real(3, 7, 6), ints(6, 3, 7, 4)),
    "indexing": (
        lambda x, i: [x.index_select(2, i), x[:, i], x[:, :, i[:, None] + 0 * i], x[:, i, :, i], F.one_hot(i, 6)],
        real(2, 7, 6, 6),
        ints(6, 5),
    ),
    "tables": (lambda x, t: [torch.bucketize(x, t.sort()[0]), torch.isin(x, t)], fixed(*X), fixed(5)),
    "searches": (
        lambda x, t: [torch.searchsorted(t.sort()[0], x), torch.searchsorted(x.sort()[0], x * 2)],
        fixed(*X),
        fixed(5),
    ),
    "embedding": (lambda i, w: [F.embedding(i, w), F.embedding(i, w, padding_idx=7)], ints(11, 2, 7), real(11, 6)),
    "cross-entropy": (
        lambda x, w: [
            F.cross_entropy(x, y := x[:, 0].detach().mul(9).long().abs().remainder(12).sub(1), ignore_index=-1),
            F.cross_entropy(x, y, w, ignore_index=-1, label_smoothing=0.2),
            F.cross_entropy(x, y, ignore_index=-1, label_smoothing=0.2),
            *([F.cross_entropy(x, x.detach().softmax(1))] if TRACES_SOFT_LABELS else []),
            F.nll_loss(x, y, w, ignore_index=-1),
            aten.nll_loss(x.mT.flatten(0, 1), y.flatten(), None, 0, -1),
            aten.nll_loss2d(x[..., None], y[..., None], None, 0, -1),
        ],
        real(2, 11, 7),
        fixed(11),
    ),
    "convolutions": (
        lambda x, w, b: [
            [
                getattr(F, f"conv{kind}{n}d")(x[(..., *[None] * (n - 1))], w[(..., *[None] * (n - 1))], b)
                for kind in ("", "_transpose")
                for n in (1, 2, 3)
            ],
            F.conv1d(x, w[:, :1], b, groups=6),
            F.conv1d(x, w[:, :3], b, groups=2),
        ],
        real(2, 6, 5),
        real(6, 6, 2),
        real(6),
    ),
    "pools": (
        lambda x: [
            getattr(F, f"{kind}_pool{n}d")(x[(..., *[0] * (3 - n))], 2)
            for kind in ("max", "avg", "adaptive_avg", "adaptive_max")
            for n in (1, 2, 3)
        ],
        real(*IMAGE, 4),
    ),
    "resizes": (
        lambda x: [
            F.interpolate(x[(..., *[0] * (3 - n))], scale_factor=2, mode=mode)
            for mode, n in [
                ("nearest", 1),
                ("nearest", 2),
                ("nearest", 3),
                ("linear", 1),
                ("bilinear", 2),
                ("bicubic", 2),
            ]
        ],
        real(*IMAGE, 4),
    ),
    "pixels": (lambda x: [F.pixel_shuffle(x[:, :4], 2), F.pixel_unshuffle(x, 2), F.unfold(x, 2)], real(*IMAGE)),
    "recurrent": (
        lambda x: [recurrent(*kind, x) for kind in [("lstm", 4), ("gru", 3), ("rnn_tanh", 1), ("rnn_relu", 1)]],
        real(*X),
    ),
}


@functools.cache
def operators(case):
    """The case's operators, each with its inputs, and the sizes."""
    function, *tensors = CASES[case]
    batch = Batch.of(tuple(t.detach() for t in tensors), None, {str(at): None for at in range(1, len(tensors))})
    task = Task(Calling(lambda _, *inputs: function(*inputs)))
    converted = convert(
        trace(Request(task, batch, batch.rows, "predict", CPU, Reads(task), Choices(task, False)), every_layer=True)
    )
    graph = canonicalize(functionalize(converted.graph, converted.aliases))
    sizes = converted.domain.sizes(batch.shapes, batch.rows)
    known, found = {**dict(zip(graph.inputs.values(), tensors)), **graph.constants}, []
    for operator in graph.operators:
        found.append((operator, [known[value] for value in operator.inputs]))
        known.update(zip(operator.outputs, operator.run(found[-1][1], sizes, CPU)))
    return found, sizes


@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients_of_every_strategy(case):
    found, sizes = operators(case)
    for operator, inputs in found:
        for ranks in (2, 3, 4):
            check_rule(operator, inputs, ranks, sizes)


@pytest.mark.parametrize("case", CASES)
def test_a_dimension_with_a_factor_treats_its_rows_independently(case):
    """The data axis relies on this, also for rules that leave the model axis nothing to split."""
    found, sizes = operators(case)
    for operator, inputs in found:
        check_rows(operator, inputs, sizes)


def test_every_rule_has_a_case():
    checked = {op.name for case in CASES for op, _ in operators(case)[0] if relations_of(op)}
    with_rules = {*RULES, *names_with(Trait.ELEMENTWISE), *names_with(Trait.ELEMENTWISE_LOSS)}
    assert with_rules - checked == RANDOM.keys() | GROUPED | NEVER_IN_A_GRAPH


NEVER_IN_A_GRAPH = {"_to_copy", "alias", "masked_fill_", "__invert__"}  # capture respells them
GROUPED = {"_grouped_mm", "transformers::grouped_mm_fallback", "stageplan::grouped_mm"}
RANDOM = {
    "dropout": lambda x: F.dropout(x),
    "alpha_dropout": lambda x: F.alpha_dropout(x, training=True),
    "feature_dropout": lambda x: F.dropout1d(x),
    "bernoulli": torch.bernoulli,
    "rand": torch.rand_like,
    "randn": torch.randn_like,
    "randint": lambda x: torch.randint(5, x.shape),
    "uniform": lambda x: x.clone().uniform_(),
    "normal_": lambda x: x.clone().normal_(),
    "exponential": lambda x: x.clone().exponential_(),
}


@pytest.mark.parametrize("name", RANDOM)
def test_random_operators_give_each_rank_its_own_shape(name, monkeypatch):
    """Their values cannot be compared, so the checker compares shapes. Ranks test their draws elsewhere."""
    monkeypatch.setitem(CASES, name, (RANDOM[name], fixed(*X)))
    ((operator, inputs),), sizes = operators(name)
    assert (operator.name, operator.is_random) == (name, True)
    assert any("S1" in strategy.outputs for strategy in check_rule(operator, inputs, 3, sizes))


@pytest.mark.parametrize("name", sorted(GROUPED))
def test_grouped_products(name, monkeypatch):
    import transformers.integrations.moe  # noqa: F401  # registers its operator

    product = getattr(getattr(torch.ops, name.rpartition("::")[0] or "aten"), name.rpartition("::")[2])
    tensors = [torch.randn(shape).mul(2).round().bfloat16().requires_grad_() for shape in [(2, 8, 16), (2, 16, 32)]]
    offsets = torch.tensor([8, 16], dtype=torch.int32)
    monkeypatch.setitem(CASES, name, (lambda x, w, o: product(x.view(-1, 16), w.view(2, 16, 32), o), *tensors, offsets))
    monkeypatch.setattr(torch, "randn_like", lambda like: torch.randint_like(like, -2, 3))  # exact in bfloat16
    (_, (operator, inputs)), sizes = operators(name)
    assert {"R S2 R -> S1", "S1 S1 R -> P"} <= {strategy.name for strategy in check_rule(operator, inputs, 2, sizes)}


@pytest.mark.parametrize(
    ("case", "name", "wrong", "message"),
    [
        ("linear", "linear", lambda op: relate(op, input="... k", weight="n k", bias="n", out="... n"), "Wrong value"),
        ("softmax", "softmax", lambda op: relate(op, self="...", out="..."), "Wrong value"),
    ],
)
def test_the_checker_catches_a_wrong_rule(monkeypatch, case, name, wrong, message):
    monkeypatch.setattr(strategies, "relations_of", lambda op: (wrong(op),))
    found, sizes = operators(case)
    operator, inputs = next(item for item in found if item[0].name == name)
    with pytest.raises(AssertionError, match=message):
        check_rule(operator, inputs, 2, sizes)


def test_an_operator_without_a_rule_runs_whole(monkeypatch):
    monkeypatch.setitem(CASES, "fft", (torch.fft.rfft, real(*X)))
    ((operator, inputs),), sizes = operators("fft")
    assert [strategy.name for strategy in check_rule(operator, inputs, 2, sizes)] == ["I -> I", "R -> R"]


@pytest.mark.skipif(TRACES_SOFT_LABELS, reason="this release traces them")
def test_a_trace_of_soft_labels_fails_clearly_where_torch_cannot_make_one(monkeypatch):
    monkeypatch.setitem(CASES, "soft", (lambda x: F.cross_entropy(x, x.detach().softmax(1)), real(2, 11)))
    with pytest.raises(CaptureError, match="fixes the batch size"):
        operators("soft")


def test_a_function_that_draws_once_for_the_whole_tensor_is_not_split():
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, draws):
            ctx.factor = torch.rand((), device=x.device) if draws else 0.5
            return x * ctx.factor

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.factor, None

    def call(draws):
        x, y = (Value((ROWS, 8), torch.float32) for _ in range(2))
        return Operator(FunctionCall(Scaled), {"arguments": [x, draws]}, (y,), returns_sequence=True)

    assert relations_of(call(draws=False))
    assert not relations_of(call(draws=True))
