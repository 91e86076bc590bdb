"""Matrix products."""

from functools import partial

from stageplan.ir import Operator, Trait
from stageplan.ir.traits import names_with
from stageplan.sharding.relation import Relation, RelationFunction, factors, relate


def linear(op: Operator) -> Relation | None:
    if op.args["weight"].ndim != 2:
        return None
    return relate(op, input="... k", weight="n k", bias="n", out="... n", added="bias", matrices=("weight",))


def matmul(op: Operator) -> Relation:
    (first, left), (second, right) = op.operands
    patterns = {first: "... m k" if left.ndim > 1 else "k", second: "... k n" if right.ndim > 1 else "k"}
    out = "..." + (" m" if left.ndim > 1 else "") + (" n" if right.ndim > 1 else "")
    inputs = (factors(patterns[first], left), factors(patterns[second], right))
    return Relation(inputs, (factors(out, op.output),), matrices=(first, second))


def grouped(op: Operator) -> Relation | None:
    """Runs of rows, each times its own expert's matrix. Offsets say where the runs end, so the rows stay whole."""
    if [value.ndim for value in op.inputs] != [2, 3, 1]:
        return None
    inputs = tuple(map(factors, ("_ k", "_ k n", "_"), op.inputs))
    aligned = 16 // op.output.dtype.itemsize if op.is_a("_grouped_mm") else 1  # its strides must be of 16 bytes
    return Relation(inputs, (factors("_ n", op.output),), matrices=(op.operands[1][0],), multiple=aligned)


def einsum(op: Operator) -> Relation | None:
    terms, arrow, result = op.args["equation"].replace(" ", "").replace("...", ".").partition("->")
    if not arrow:
        return None

    def pattern(term: str) -> list[str]:
        return ["..." if letter == "." else letter for letter in term]

    inputs = tuple(factors(pattern(term), value) for term, value in zip(terms.split(","), op.inputs))
    return Relation(inputs, (factors(pattern(result), op.output),), matrices=("tensors",))


RULES: dict[str, RelationFunction] = {
    **dict.fromkeys(["matmul", "mm", "bmm", "mv", "dot"], matmul),
    **dict.fromkeys(names_with(Trait.GROUPED_PRODUCT), grouped),
    "linear": linear,
    "addmm": partial(relate, self="m n", mat1="m k", mat2="k n", out="m n", added="self", matrices=("mat1", "mat2")),
    "baddbmm": partial(relate, self="b m n", batch1="b m k", batch2="b k n", out="b m n", added="self"),
    "outer": partial(relate, self="m", vec2="n", out="m n"),
    "einsum": einsum,
}
