"""One call of a torch function on DTensors, and what kind of operation it is."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from stageplan.ir import Trait
from stageplan.ir.traits import traits_of
from stageplan.torch_internals import FOREACH_PREFIX, name_of_call, pytree

_OPERATORS = ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
_IN_PLACE_OPERATORS = frozenset({"__setitem__", *(f"__i{name}__" for name in _OPERATORS)})
_PYTHON_SPELLINGS = frozenset(
    {
        *(f"{side}{name}" for name in _OPERATORS for side in ("", "r", "i")),
        *("data", "requires_grad", "copy", "zero", "fill", "constant", "allclose", "equal"),
        *("type", "type_as", "cpu", "cuda", "pin_memory", "float", "double", "half", "bfloat16", "bool", "int", "long"),
        "invert",
        *(form for name in ("empty", "zeros", "ones", "full") for form in (f"{name}_like", f"new_{name}")),
    }
)
"""Of elementwise operators, where a tensor's method has another name than the operator."""


@dataclass(frozen=True)
class TorchCall:
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]

    @functools.cached_property
    def name(self) -> str:
        return name_of_call(self.function)

    @functools.cached_property
    def tensors(self) -> list[DTensor]:
        return dtensors_in((self.args, self.kwargs))

    @functools.cached_property
    def written(self) -> list[DTensor]:
        if self.kwargs.get("out") is not None:
            return dtensors_in(self.kwargs["out"])
        has_suffix = self.name.endswith("_") and not self.name.endswith(("__", "requires_grad_"))
        if has_suffix or self.name in _IN_PLACE_OPERATORS or self.kwargs.get("inplace"):
            return dtensors_in(self.args[0]) if self.args else self.tensors[:1]  # `nn.init` passes it by name
        return []

    @property
    def is_foreach(self) -> bool:
        return self.name.startswith(FOREACH_PREFIX)

    @property
    def operation(self) -> str:
        """The same for a function, its operator, and its forms in place and for lists."""
        return self.name.removeprefix(FOREACH_PREFIX).strip("_")

    @property
    def is_elementwise(self) -> bool:
        return self.operation in _PYTHON_SPELLINGS or Trait.ELEMENTWISE in _traits(self.operation)

    @property
    def is_random(self) -> bool:
        if getattr(self.function, "__module__", None) == "torch.nn.init":
            return "uniform" in self.name or "normal" in self.name
        return Trait.RANDOM in _traits(self.name)

    def for_each(self) -> Iterator["TorchCall"]:
        """Of a call for lists: one for each place in them."""

        def at(place: int, argument: Any) -> Any:
            if isinstance(argument, list | tuple):
                return argument[place : place + 1]
            return argument

        for place in range(len(self.args[0])):
            kwargs = {key: at(place, each) for key, each in self.kwargs.items()}
            yield TorchCall(self.function, [at(place, each) for each in self.args], kwargs)

    def with_tensors(self, change: Callable[[DTensor], DTensor]) -> "TorchCall":
        args, kwargs = pytree.tree_map_only(DTensor, change, (self.args, self.kwargs))
        return replace(self, args=args, kwargs=kwargs)

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)


def dtensors_in(tree: object) -> list[DTensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, DTensor)]


@functools.cache
def _traits(name: str) -> frozenset[Trait]:
    """Those that any overload has."""
    operator = getattr(torch.ops.aten, name, None)
    overloads: list[str] = getattr(operator, "overloads", list)()
    return frozenset(trait for overload in overloads for trait in traits_of(getattr(operator, overload)))
