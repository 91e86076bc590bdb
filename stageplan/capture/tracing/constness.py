"""Whether a traced tensor would be the same in every call with these sizes, so that a model may cache it."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import fx, nn

from stageplan.ir import Trait
from stageplan.ir.traits import name_of, traits_of
from stageplan.torch_internals import OpOverload, schema_of, storage_id, traced_constant, traced_graph, traced_node

T = TypeVar("T")

_CASTS = ("to", "type_as", "detach", "contiguous")


class Recipe(NamedTuple):
    """What a cached tensor is made from, besides sizes and weights. It goes stale if any of that changes."""

    floats: tuple[float, ...]
    buffers: tuple[str, ...]


class Constness:
    """For the graph that is being traced."""

    def __init__(self, model: nn.Module, with_gradients: bool) -> None:
        self._parameters = set(model.parameters())
        buffers = ((traced_node(buffer), name) for name, buffer in model.named_buffers())
        self._buffers = {node: name for node, name in buffers if node and node.op == "placeholder"}
        # What follows from weights that do not train in this call may be cached too.
        self._weights = {traced_node(p) for p in self._parameters if not (p.requires_grad and with_gradients)}
        writers = defaultdict[int | None, list[fx.Node]](list)
        for node in traced_graph().nodes:
            if isinstance(node.target, OpOverload) and schema_of(node.target).is_mutable and _storage(node):
                writers[_storage(node)].append(node)
        self._writers = dict(writers)

    def recipe_of(self, tensors: Iterable[torch.Tensor]) -> Recipe | None:
        """None unless all are constant. A parameter itself counts, as in a recurrent layer's list of its weights."""
        nodes = self._ancestors(traced_node(tensor) for tensor in tensors if tensor not in self._parameters)
        if any(map(self._varies, nodes)):
            return None
        floats = sorted(number for node in nodes for number in _floats(node))
        return Recipe(tuple(floats), tuple(sorted(self._buffers[node] for node in nodes if node in self._buffers)))

    def is_parameter(self, tensor: torch.Tensor) -> bool:
        return tensor in self._parameters

    def is_cast_of(self, traced: torch.Tensor, plain: object) -> bool:
        node = traced_node(traced)
        while node and name_of(node.target) in _CASTS and _storage(node) not in self._writers:
            node = node.all_input_nodes[0]
        return node is not None and node.op == "get_attr" and traced_constant(node) is plain

    def _ancestors(self, nodes: Iterable[fx.Node | None]) -> Collection[fx.Node]:
        pending, seen = list(nodes), set[fx.Node]()
        while pending:
            if (node := pending.pop()) is not None and node not in seen:
                seen.add(node)
                pending += [
                    *self._writers.get(_storage(node), ()),
                    *values_read(name_of(node.target), node.all_input_nodes),
                ]
        return seen

    def _varies(self, node: fx.Node) -> bool:
        if node.op == "placeholder":
            return (node not in self._buffers and node not in self._weights) or _storage(node) in self._writers
        return Trait.RANDOM in traits_of(node.target)


def _storage(node: fx.Node) -> int | None:
    traced = node.meta.get("val")
    return storage_id(traced) if isinstance(traced, torch.Tensor) and traced.layout == torch.strided else None


def _floats(node: fx.Node) -> list[float]:
    return [each for each in (*node.args, *node.kwargs.values()) if type(each) is float]


def values_read(name: str, operands: Sequence[T]) -> Sequence[T]:
    """Of an operator's operands, not those that only lend it a size, a dtype or a device."""
    if name.startswith(("sym_", "new_")) or name.endswith("_like"):
        return []
    return operands[:1] if name in ("type_as", "to") else operands
