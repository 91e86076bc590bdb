"""Whether a traced tensor would be the same in every call with these sizes, so that a model may cache it."""

from collections import defaultdict
from typing import Any

import torch
from torch import fx, nn

from stageplan.capture.guards import SYMBOLIC
from stageplan.torch_internals import OpOverload, schema_of, storage_id, traced_graph, traced_node


class Constness:
    """For the graph that is being traced."""

    def __init__(self, model: nn.Module) -> None:
        self._parameters, self._buffers = set(model.parameters()), set(map(traced_node, model.buffers()))
        self._writers: defaultdict[int | None, list[fx.Node]] = defaultdict(list)
        for node in traced_graph().nodes:
            if isinstance(node.target, OpOverload) and schema_of(node.target).is_mutable and _storage(node):
                self._writers[_storage(node)].append(node)

    def holds_for(self, traced: Any) -> bool:
        """A parameter itself counts, as in a recurrent layer's list of its weights."""
        if isinstance(traced, SYMBOLIC):
            return traced.node.has_hint()
        pending, seen = [] if traced in self._parameters else [traced_node(traced)], set()
        while pending:
            if (node := pending.pop()) is None or node in seen:
                continue
            seen.add(node)
            writers = self._writers.get(_storage(node), [])
            if node.op == "placeholder" and (node not in self._buffers or writers):
                return False
            if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
                return False
            pending += [*writers, *_values_read(node)]
        return True


def _storage(node: fx.Node) -> int | None:
    traced = node.meta.get("val")
    return storage_id(traced) if isinstance(traced, torch.Tensor) and traced.layout == torch.strided else None


def _values_read(node: fx.Node) -> list[fx.Node]:
    """Not the operands that only lend a size, a dtype or a device."""
    name = schema_of(node.target).name.removeprefix("aten::") if isinstance(node.target, OpOverload) else ""
    if name.startswith(("sym_", "new_")) or name.endswith("_like"):
        return []
    return node.all_input_nodes[:1] if name in ("type_as", "to") else node.all_input_nodes
