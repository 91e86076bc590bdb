"""What the experts compute: the operators from the sorted tokens to their results, and those that prepare weights.

Their sharding rules say how the dimensions relate. That shows whether they treat the slots apart, which dimension of
each weight runs over the experts, and which over the hidden features that the model axis can split.
"""

import dataclasses
import math
from collections.abc import Collection, Iterable, Sequence

import torch

from stageplan.ir.builder import Builder
from stageplan.ir.graph import Graph
from stageplan.ir.operator import Operator, aten
from stageplan.ir.traits import Trait
from stageplan.ir.values import Value, has_rows, leaves
from stageplan.regions import program
from stageplan.sharding.relation import Relation, all_but
from stageplan.sharding.rules import relations_of

Dim = tuple[Value, int]


class Unreadable(Exception):
    """The operators are no experts that a region can run."""


def product(rows: Value, stack: Value) -> None:
    """Each slot times its expert's matrix. The kernel supplies this function, and the next two."""


def look_up(stack: Value, ids: Value, shape: list[int]) -> None:
    """Each slot's expert's entry."""


def reshape_slots(rows: Value, shape: list[int]) -> None:
    """Reshapes all but the first dimension."""


def _relation(operator: Operator) -> Relation:
    rest = tuple(all_but(operator.output.ndim)[1:])
    if operator.target is product:
        return Relation((("s", "k"), ("e", "k", "n")), (("s", "n"),))
    if operator.target is look_up:
        return Relation((("e", *rest), ("s",)), (("s", *rest),))
    is_writable = operator.name == "reshape" or program.is_writable(operator)
    if operator.is_random or operator.name == "detach" or not is_writable or not (relations := relations_of(operator)):
        raise Unreadable
    if operator.autocast and operator.is_a(Trait.MATRIX_PRODUCT):
        raise Unreadable
    if operator.name != "reshape":
        return relations[0]
    (before,), (after,) = relations[0].inputs, relations[0].outputs
    if operator.inputs[0].shape[:1] != operator.output.shape[:1]:
        raise Unreadable
    return Relation((("s", *before[1:]),), (("s", *after[1:]),))


class Body:
    def __init__(
        self, graph: Graph, rows: Value, ids: Collection[Value], operators: Sequence[Operator], result: Value
    ) -> None:
        """`operators` lead from the sorted tokens `rows`, and from the sorted `ids`, to `result`."""
        self.rows, self.ids = rows, Value(rows.shape[:1], torch.long)
        self.operators, self.result = _with_own_steps(operators, dict.fromkeys(ids, self.ids), result)
        self.by_slot = {rows, self.ids, *(value for operator in self.operators for value in operator.outputs)}
        self.prepared = _inputs(self.operators, self.by_slot)
        """The weights as the operators take them."""
        self._relations = {operator: _relation(operator) for operator in self.operators}
        self.products = [operator for operator in self.operators if operator.target is product]
        if not self.products or any(value.has_rows for value in self.prepared):
            raise Unreadable
        if self._along([(rows, 0)]) | self._along([(self.ids, 0)]) != {(value, 0) for value in self.by_slot}:
            raise Unreadable
        stacks = [operator.args["stack"] for operator in self.operators if "stack" in operator.args]
        self.experts: int = stacks[0].shape[0]
        self.expert_dims = dict.fromkeys(stacks, 0)
        if any(
            (value in self.expert_dims) != (name == "stack") or (name == "stack" and value.shape[0] != self.experts)
            for operator in self.operators
            for name, value in operator.operands
        ) or not self.by_slot.isdisjoint(stacks):
            raise Unreadable
        self.preparation = self._take_in_preparation(graph)
        self.operands = _inputs([*self.preparation, *self.operators], self.by_slot)
        self.feature_dims, self.added = self._hidden_features()

    def _take_in_preparation(self, graph: Graph) -> list[Operator]:
        """Operators that treat the experts apart, such as a transpose or adding an adapter, run on a rank's own."""
        taken, pending = list[Operator](), list(self.expert_dims)
        uses = [value for operator in self.operators for value in set(operator.inputs)]
        for value in pending:
            operator = graph.producers.get(value)
            if not operator or len(graph.consumers[value]) != uses.count(value) or value in graph.outputs.values():
                continue
            if operator in taken or not (dims := self._expert_dims_before(operator)):
                continue
            taken.insert(0, operator)
            self._relations[operator] = _relation(operator)
            self.expert_dims |= dims
            uses += set(operator.inputs)
            pending += dims
        return taken

    def _expert_dims_before(self, operator: Operator) -> dict[Value, int]:
        sizes = [*leaves(list(operator.args.values())), *(size for value in operator.inputs for size in value.shape)]
        if len(operator.outputs) > 1 or operator.name == "reshape" or any(map(has_rows, sizes)):
            return {}
        try:
            relation = _relation(operator)
        except Unreadable:
            return {}
        factor, typed = relation.outputs[0][self.expert_dims[operator.output]], zip(operator.inputs, relation.inputs)
        dims = {value: names.index(factor) for value, names in typed if factor and factor in names}
        is_new = all(value not in self.expert_dims and value not in self.prepared for value in operator.inputs)
        is_apart = all(value.shape[dim] == self.experts for value, dim in dims.items())
        return dims if is_new and is_apart and not relation.shape_argument and factor not in relation.kernels else {}

    def _along(self, start: Iterable[Dim]) -> set[Dim]:
        """The dimensions that share a factor with these. Every operator must treat their positions apart."""
        found, count = set(start), -1
        while count < (count := len(found)):
            for operator, relation in self._relations.items():
                typed = zip((*operator.inputs, *operator.outputs), (*relation.inputs, *relation.outputs))
                named = [((value, dim), name) for value, names in typed for dim, name in enumerate(names)]
                factors = {name for dim, name in named if dim in found}
                if len(factors) > 1 or None in factors or not factors.isdisjoint(relation.kernels):
                    raise Unreadable
                found.update(dim for dim, name in named if name in factors)
        return found

    def _hidden_features(self) -> tuple[dict[Value, int], Value | None]:
        """Where the first product's columns go, if they can be split. And a bias that is added to the partial sum."""
        try:
            dims = dict(self._along([(self.products[0].output, 1)]))
        except Unreadable:
            return {}, None
        partial, added = set[Value](), list[Value]()
        for operator in (*self.preparation, *self.operators):
            whole = [value for value in operator.inputs if value not in partial]
            if partial.isdisjoint(operator.inputs):
                if operator.output in dims or dims.keys().isdisjoint(operator.inputs):
                    continue
                if operator.target is not product:
                    return {}, None
            elif operator.name == "add" and len(operator.inputs) == 2:
                added += map(self._bias_behind, whole)
            elif operator.name != "to":
                return {}, None
            partial.add(operator.output)
        is_sound = self.result in partial and self.rows not in dims and len(added) < 2
        return (dims, next(iter(added), None)) if is_sound and set(added) <= {*self.operands} else ({}, None)

    def _bias_behind(self, value: Value) -> Value:
        """The weight that it is a copy of, if nothing else uses that."""
        operators = [*self.preparation, *self.operators]
        while sum(value in operator.inputs for operator in operators) == 1:
            maker = next((operator for operator in operators if value in operator.outputs), None)
            if maker is None:
                return value
            if maker.name not in ("look_up", "to"):
                break
            value = maker.inputs[0]
        return self.result  # which is no operand

    @property
    def are_kept(self) -> tuple[bool, ...]:
        """For each product, whether backward needs its result. It does not for the gradient of a sum."""

        def is_needed(value: Value) -> bool:
            users = (operator for operator in self.operators if value in operator.inputs)
            return any(user.name not in ("add", "to", "reshape") or is_needed(user.output) for user in users)

        return tuple(is_needed(each.output) for each in self.products)

    @property
    def feature_groups(self) -> int:
        """Into how many equal parts the hidden features can be cut."""
        return math.gcd(*(value.shape[dim] for value, dim in self.feature_dims.items()))

    def programs(self) -> tuple[str, str]:
        """From the operands to the prepared weights. And from the sorted tokens, their ids and those to the result."""
        operators = [self._for_any_slots(op) if op.name in ("reshape", "look_up") else op for op in self.operators]
        return (
            program.write(self.operands, self.preparation, self.prepared),
            program.write([self.rows, self.ids, *self.prepared], operators, [self.result]),
        )

    def _for_any_slots(self, operator: Operator) -> Operator:
        """And for any share of the hidden features."""
        output = operator.output
        shape = [-1 if self.feature_dims.get(output) == dim else size for dim, size in enumerate(output.shape)][1:]
        if operator.name == "reshape":
            return Operator(reshape_slots, {"rows": operator.inputs[0], "shape": shape}, operator.outputs)
        return Operator(look_up, {**operator.args, "shape": shape}, operator.outputs)


def _inputs(operators: Sequence[Operator], known: Collection[Value]) -> list[Value]:
    made = {value for operator in operators for value in operator.outputs}
    return list(dict.fromkeys(v for op in operators for v in op.inputs if v not in made and v not in known))


def _with_own_steps(
    operators: Sequence[Operator], replaced: dict[Value, Value], result: Value
) -> tuple[list[Operator], Value]:
    builder, ids = Builder(), set(replaced.values())
    for original in operators:
        operator = original.with_inputs(lambda value: replaced.get(value, value))
        inputs, output = operator.inputs, operator.output
        if not all(isinstance(size, int) for value in operator.outputs for size in value.shape[1:]):
            raise Unreadable
        if operator.is_a(Trait.GROUPED_PRODUCT):
            if output.dtype != inputs[0].dtype or len(inputs) != 3:
                raise Unreadable
            builder.add(Operator(product, {"rows": inputs[0], "stack": inputs[1]}, (output,)))
        elif operator.name in ("index", "index_select", "embedding") and inputs[1:] and inputs[1] in ids:
            if (
                output.shape[1:] != inputs[0].shape[1:]
                or len(inputs) != 2
                or operator.args.get("padding_idx", -1) != -1
            ):
                raise Unreadable
            builder.add(Operator(look_up, {"stack": inputs[0], "ids": inputs[1]}, (output,)))
        elif _takes_every_nth(operator):
            step = operator.args["step"]
            apart = builder.reshape(inputs[0], (*output.shape, step))
            replaced[output] = builder.emit(
                aten.select.int, output.shape, output.dtype, apart, -1, operator.args["start"] or 0
            )
        elif operator.name != "reshape" and (flat := _with_reshape_last(builder, operator)):
            replaced[output] = flat
        else:
            builder.add(operator)
    result = replaced.get(result, result)
    return list(Graph(tuple(builder.operators), {}, {}).ancestors([result])), result


def _takes_every_nth(operator: Operator) -> bool:
    """As `x[:, 1::2]` does. Written as a reshape, that can be split."""
    if operator.name != "slice" or operator.args["step"] == 1 or operator.output.ndim != 2:
        return False
    source, args = operator.inputs[0], operator.args
    is_even = source.shape[1] == operator.output.shape[1] * args["step"] and 0 <= (args["start"] or 0) < args["step"]
    return args["dim"] % 2 == 1 and is_even


def _with_reshape_last(builder: Builder, operator: Operator) -> Value | None:
    """A fused projection's halves lie group by group. To flatten each is a copy, and to flatten their product none."""
    sources = [builder.producers.source(value, "reshape") for value in operator.inputs]
    output, shapes = operator.output, {value.shape for value in sources}
    is_alike = len(shapes) == 1 and all(value.shape == output.shape for value in operator.inputs)
    if not is_alike or output.shape in shapes or len(operator.outputs) > 1 or not _is_elementwise(operator):
        return None
    remaining = iter(sources)
    moved = dataclasses.replace(
        operator.with_inputs(lambda _: next(remaining)), outputs=(Value(shapes.pop(), output.dtype),)
    )
    return builder.reshape(builder.add(moved)[0], output.shape)


def _is_elementwise(operator: Operator) -> bool:
    relations = relations_of(operator)
    named = tuple(all_but(operator.output.ndim))
    takes_dims = not {"dim", "dims"}.isdisjoint(operator.args)
    return bool(relations) and not takes_dims and {*relations[0].inputs, *relations[0].outputs} == {named}
