"""Reads how a model computes a square of queries × keys, such as a mask, elementwise from smaller tensors."""

import dataclasses
import math
from collections.abc import Callable

import torch

from stageplan.ir import Builder, Operator, Size, Trait, Value, aten
from stageplan.ir.builder import ANY_DEVICE
from stageplan.ir.values import Shape, broadcast_shape, plain
from stageplan.regions import routine
from stageplan.regions.attention.slabs import look_up
from stageplan.regions.routine import Unreadable

_PRODUCTS = ("matmul", "bmm", "baddbmm", "einsum")


class Square:
    """Every tensor of its `body` has four dimensions, which broadcast to rows × heads × queries × keys, or has none.

    The body starts from `leaves`, which are values of the graph, and from the `scores`.
    """

    def __init__(self, graph: Builder, shape: Shape, takes_scores: bool, made: dict[object, Value]) -> None:
        """`made` has the leaves that have been added to the graph, so that its layers share them."""
        self.graph, self.shape, self._takes_scores, self._made = graph, shape, takes_scores, made
        self.body = Builder()
        self.leaves: list[Value] = []
        self.product: Operator | None = None
        self.scores = Value(shape, torch.float32)
        self.from_scores: dict[Value, None] = {}
        """The graph's values that are computed from the product."""
        self._taken: dict[Value, Value] = {}

    def in_four_dimensions(self, shape: Shape) -> Shape | None:
        rows, heads = self.shape[:2]
        shape = (1,) * (2 - len(shape)) + tuple(shape)
        if len(shape) == 4:
            return shape
        if len(shape) > 4 and set(shape[:-2]) != {1}:  # which of those are the heads cannot be told
            return None
        leads: dict[Size, Shape] = {plain(rows * heads): (rows, heads), rows: (rows, 1), heads: (1, heads), 1: (1, 1)}
        lead = leads.get(plain(math.prod(shape[:-2])))
        return lead and (*lead, *shape[-2:])

    def take(self, value: Value) -> Value:
        """What stands for one of the graph's values in the body. Raises `Unreadable` for an odd shape."""
        if value not in self._taken:
            operator = self.graph.producers.get(value)
            found = self._take_result(operator) if operator and is_square(value) else None
            if operator and found and (operator is self.product or self.from_scores.keys() & operator.inputs):
                self.from_scores[value] = None
            self._taken[value] = found or self._leaf(value)
        return self._taken[value]

    def _leaf(self, value: Value) -> Value:
        if value.ndim:  # one without dimensions would be promoted differently with them
            if not (shape := self.in_four_dimensions(value.shape)):
                raise Unreadable
            return self._new_leaf((value, shape), lambda: self.graph.reshape(value, shape))
        return self._new_leaf(value, lambda: value)

    def _new_leaf(self, key: object, make: Callable[[], Value]) -> Value:
        if key not in self._made:
            self._made[key] = make()
        if self._made[key] not in self.leaves:
            self.leaves.append(self._made[key])
        return self._made[key]

    def _take_result(self, operator: Operator) -> Value | None:
        name, args, output = operator.name, operator.args, operator.output
        if name in _PRODUCTS:
            return self._take_product(operator)
        if operator.is_random or len(operator.outputs) > 1:
            return None
        if name in ("expand", "contiguous"):
            return self.take(args["self"])
        if name == "reshape":
            is_alike = self.in_four_dimensions(args["self"].shape) == self.in_four_dimensions(output.shape)
            return self.take(args["self"]) if is_alike else None
        if name == "full":
            like, fill = Value((1, 1, 1, 1), output.dtype), args["fill_value"]
            return self._new_leaf((like.dtype, fill), lambda: self.graph.full(like, fill))
        if name in ("tril", "triu") and isinstance(args["diagonal"], int):
            return self._take_triangle(operator)
        if name == "permute":
            return self._take_table(operator)
        if not operator.is_a(Trait.ELEMENTWISE) or not routine.is_writable(operator):
            return None
        taken = operator.with_inputs(self.take)
        result = Value(broadcast_shape(taken.inputs), output.dtype)
        return self.body.add(dataclasses.replace(taken, outputs=(result,)))[0]

    def emit(self, target: object, dtype: torch.dtype, *args: object) -> Value:
        shape = broadcast_shape(arg for arg in args if isinstance(arg, Value))
        return self.body.emit(target, shape, dtype, *args)

    def positions(self, dim: int) -> Value:
        """Those of the queries, for dimension 2, or of the keys."""
        length = self.shape[dim]

        def make() -> Value:
            numbers = self.graph.emit(aten.arange.default, (length,), torch.long, length, device=ANY_DEVICE)
            return self.graph.reshape(numbers, (1, 1, length, 1) if dim == 2 else (1, 1, 1, length))

        return self._new_leaf((dim, length), make)

    def _take_triangle(self, operator: Operator) -> Value:
        distance = self.emit(aten.sub.Tensor, torch.long, self.positions(3), self.positions(2))
        is_outside = aten.gt.Scalar if operator.is_a("tril") else aten.lt.Scalar
        outside = self.emit(is_outside, torch.bool, distance, operator.args["diagonal"])
        return self.emit(aten.masked_fill.Scalar, operator.output.dtype, self.take(operator.args["self"]), outside, 0)

    def _take_table(self, permute: Operator) -> Value | None:
        """A bias for each head and relative position. The table then crosses blocks, where the square would have."""
        source = self.graph.producers.maker(permute.inputs[0], "embedding", padding_idx=-1, scale_grad_by_freq=False)
        if not source or list(permute.args["dims"]) != [2, 0, 1]:
            return None
        table = source.args["weight"]
        copy = self._new_leaf((table, "copy"), lambda: self.graph.emit_like(aten.clone.default, table))
        shape = (1, table.shape[1], *self.shape[2:])
        return self.body.emit(look_up, shape, table.dtype, table=copy, ids=self.take(source.args["indices"]))

    def _take_product(self, product: Operator) -> Value | None:
        if not self._takes_scores or self.product or self.in_four_dimensions(product.output.shape) != self.shape:
            return None
        self.product, self.scores = product, Value(self.shape, product.output.dtype)
        if not product.is_a("baddbmm"):
            return self.scores
        args, dtype = product.args, self.scores.dtype
        if not all(isinstance(args[name], int | float) for name in ("alpha", "beta")):
            raise Unreadable
        scaled = self.emit(aten.mul.Tensor, dtype, self.scores, args["alpha"])
        if not args["beta"]:
            return scaled
        added = self.take(args["self"])
        added = added if args["beta"] == 1 else self.emit(aten.mul.Tensor, added.dtype, added, args["beta"])
        return self.emit(aten.add.Tensor, dtype, scaled, added)

    def paths_to_scores(self, value: Value) -> int:
        maker = self.body.producers.get(value)
        return sum(map(self.paths_to_scores, maker.inputs)) if maker else value is self.scores

    def routine(self, result: Value) -> str:
        """Its inputs are the scores and then the `leaves`."""
        return routine.write([self.scores, *self.leaves], self.body.operators, [result])


def is_square(value: Value) -> bool:
    return value.ndim >= 2 and 1 not in value.shape[-2:]
