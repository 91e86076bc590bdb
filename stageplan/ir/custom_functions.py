"""A custom `autograd.Function` as one operator, and what tracing its two passes on meta tensors shows of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.autograd import Function
from torch.fx.experimental.proxy_tensor import make_fx

from stageplan.ir.graph import Graph
from stageplan.ir.operator import Operator
from stageplan.ir.traits import Trait, name_of, traits_of
from stageplan.ir.values import ROWS, Sizes, symbols_in
from stageplan.torch_internals import COMPILER_LOSES_GRADIENTS, OpOverload

_ALONG_A_DIM = ("gather", "scatter", "scatter_", "scatter_add", "scatter_add_", "_softmax", "_log_softmax", "cumsum")
_LENGTHS = 3, 2**16 + 3
"""Of the batch's. Strided convolutions leave nothing of a short one."""
_BILINEAR = ("mul", "mul_", "mm", "bmm")


@dataclass(frozen=True)
class FunctionCall:
    """The target of the operator that applies a Function."""

    function: type[Function]
    namesakes: int = 0
    """How many other classes with its name were called before it, as when a factory makes one for each layer."""
    numbers: tuple[int, ...] = ()
    """The arguments that change at every step. They arrive as tensors, and the Function gets Python numbers."""

    def __repr__(self) -> str:
        """Blocks and graphs are told apart by this."""
        return f"FunctionCall(function={self.function}){self.namesakes or ''}{self.numbers or ''}"

    @property
    def __name__(self) -> str:
        return f"{self.function.__name__}.apply"

    def __call__(self, arguments: Sequence[object]) -> list[torch.Tensor]:
        given = (_as_number(each) if at in self.numbers else each for at, each in enumerate(arguments))
        if COMPILER_LOSES_GRADIENTS and torch.compiler.is_compiling():
            return tensors_among(_uncompiled(self.function, *given))
        return tensors_among(self.function.apply(*given))


@torch.compiler.disable
def _uncompiled(function: type[Function], *arguments: object) -> object:
    return function.apply(*arguments)


def _as_number(scalar: Any) -> float:
    """On a GPU this waits for the device, which costs far less than a capture for each value."""
    return scalar.item() if not scalar.is_meta else 1.0 if scalar.is_floating_point() else 1


def tensors_among(result: object) -> list[torch.Tensor]:
    return [item for item in (result if isinstance(result, tuple) else (result,)) if isinstance(item, torch.Tensor)]


def has_own_backward(operator: Operator) -> bool:
    """Whether its backward is the user's or a library's."""
    target = operator.target
    is_foreign = isinstance(target, OpOverload) and target.namespace != "aten"
    return is_foreign or isinstance(target, FunctionCall) or operator.is_a(Trait.EAGER)


def is_true_derivative(operator: Operator) -> bool:
    """Whether its backward is known to be one, and so is linear in the gradient."""
    return not (has_own_backward(operator) or operator.is_a(Trait.ROUNDS_GRADIENT))


def is_elementwise(call: Operator, but_for_last_dim: bool = False) -> bool:
    def keeps_positions(node: Any) -> bool:
        if _name(node) in _ALONG_A_DIM:
            ndim = node.meta["val"].ndim
            return but_for_last_dim and ndim == call.output.ndim and node.args[1] in (-1, ndim - 1)
        if _name(node) == "view":
            return node.meta["val"].shape == node.args[0].meta["val"].shape
        return _is_elementwise(node)

    graph = _both_passes(call)
    if graph is None or not all(keeps_positions(node) for node in graph.nodes if _name(node)):
        return False
    return _numbers_in(graph) == _numbers_in(_both_passes(call, growth=2))  # a shard is smaller than the whole


def computes_with_rows(call: Operator) -> bool:
    """Whether either pass computes with the number of rows, as `grad / grad.shape[0]` does. It would get a piece's."""
    return _numbers_in(_both_passes(call)) != _numbers_in(_both_passes(call, rows=5))


def _numbers_in(graph: fx.Graph | None) -> list[object] | None:
    """Those that elementwise operators and fills take. Sizes come in lists, or go to other operators."""
    if graph is None:
        return None
    nodes = filter(_is_elementwise, graph.nodes)
    return [repr(arg) for node in nodes for arg in (*node.args, *node.kwargs.values()) if isinstance(arg, int | float)]


def needs_whole_gradient(graph: Graph, operator: Operator) -> bool:
    """Whether its backward would go wrong on one share of the gradient at a time."""
    return operator.output in graph.differentiable and not _has_linear_backward(operator)


def _has_linear_backward(call: Operator) -> bool:
    """Whether the backward of a sum of gradients is the sum of their backwards, as a straight-through one's is."""
    if not has_own_backward(call):
        return is_true_derivative(call)
    if (graph := _both_passes(call)) is None:
        return call.is_a(Trait.EAGER) and call.target.measured.is_linear
    gradients = set(graph.find_nodes(op="placeholder")[len(call.inputs) :])
    for node in graph.nodes:
        if not _name(node) or gradients.isdisjoint(node.all_input_nodes):
            continue
        taken = [at for at, arg in enumerate(node.args) if isinstance(arg, fx.Node) and arg in gradients]
        is_linear = {"div": taken == [0], "add": taken == [0, 1], "sub": taken == [0, 1]}
        if _name(node).startswith("masked_fill"):
            is_linear[_name(node)] = taken == [0] and node.args[2] == 0
        is_linear_in_one = _name(node) in _BILINEAR or Trait.LINEAR in traits_of(node.target)
        if not is_linear.get(_name(node), is_linear_in_one and len(taken) == 1):
            return False
        gradients.add(node)
    return True


def _name(node: fx.Node) -> str:
    return name_of(node.target) if isinstance(node.target, OpOverload) else ""


def _is_elementwise(node: fx.Node) -> bool:
    """A draw is not, since it may be one for the whole tensor, which each shard would make for itself."""
    traits = traits_of(node.target)
    return Trait.RANDOM not in traits and not traits.isdisjoint([Trait.ELEMENTWISE, Trait.FILL])


def _both_passes(call: Operator, rows: int = 3, growth: int = 1) -> fx.Graph | None:
    """A graph from the inputs and the outputs' gradients to the inputs' gradients, or None if there is none.

    `growth` multiplies every size of every tensor.
    """
    if call.is_a(Trait.EAGER):
        return None
    values, meta = (*call.inputs, *call.outputs), torch.device("meta")
    symbols = symbols_in([[value.shape for value in values], list(call.args.values())])
    tried = [Sizes(dict.fromkeys(symbols, length) | {ROWS: rows}) for length in _LENGTHS]
    sizes = next((each for each in tried if all(n > 0 for value in values for n in each.shape(value))), tried[0])
    shapes = ([size if size == 1 else growth * size for size in sizes.shape(value)] for value in values)
    tensors = [torch.empty(shape, dtype=value.dtype, device=meta) for shape, value in zip(shapes, values)]
    for tensor in tensors[: len(call.inputs)]:
        tensor.requires_grad_(tensor.is_floating_point())

    def both_passes(*given: torch.Tensor) -> Any:
        inputs, gradients = given[: len(call.inputs)], given[len(call.inputs) :]
        pairs = [pair for pair in zip(call.run(inputs, sizes, meta), gradients) if pair[0].requires_grad]
        outputs, seeds = zip(*pairs)
        return torch.autograd.grad(outputs, [each for each in inputs if each.requires_grad], seeds, allow_unused=True)

    try:
        return make_fx(both_passes)(*tensors).graph
    except Exception:  # the user's backward may do anything, such as read a tensor's value
        return None


def may_draw(graph: Graph) -> bool:
    """Random numbers."""
    return any(operator.is_random or has_own_backward(operator) for operator in graph.operators)
