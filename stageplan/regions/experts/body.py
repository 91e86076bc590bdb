"""What the experts compute: the operators from the sorted tokens to their results, and those that prepare weights.

Their sharding rules say how the dimensions relate. That shows whether they treat the slots apart, which dimension of
each weight runs over the experts, and which over the hidden features that the model axis can split.
"""

import dataclasses
import functools
from collections.abc import Collection, Sequence

import sympy
import torch

from stageplan.ir import Builder, Graph, Operator, Trait, Value, aten
from stageplan.ir.operator import free_inputs
from stageplan.regions import routine
from stageplan.regions.routine import Unreadable
from stageplan.sharding.places import Place, Places, carry
from stageplan.sharding.relation import Relation, all_but, relate


def product(rows: Value, stack: Value) -> None:
    """Each slot times its expert's matrix. The kernel supplies this function, and the next two."""


def look_up(stack: Value, ids: Value, shape: list[int]) -> None:
    """Each slot's expert's entry."""


def reshape_slots(rows: Value, shape: list[int]) -> None:
    """Reshapes all but the first dimension."""


def _look_up_rule(operator: Operator) -> Relation:
    rest = all_but(operator.output.ndim)[1:]
    return relate(operator, stack=["e", *rest], ids="s", out=["s", *rest])


def _can_run(operator: Operator) -> bool:
    """In the region's kernel, where there is no autocast."""
    if operator.is_a("reshape") or operator.target in (product, look_up):
        return True
    return routine.is_writable(operator) and not (operator.autocast and operator.is_a(Trait.MATRIX_PRODUCT))


class Body:
    def __init__(
        self, graph: Graph, rows: Value, ids: Collection[Value], operators: Sequence[Operator], result: Value
    ) -> None:
        """`operators` lead from the sorted tokens `rows`, and from the sorted `ids`, to `result`."""
        self.rows, self.ids = rows, Value(rows.shape[:1], torch.long)
        self.operators, self.result = _with_own_operators(operators, dict.fromkeys(ids, self.ids), result)
        self.by_slot = {rows, self.ids, *(value for operator in self.operators for value in operator.outputs)}
        self.prepared = [value for value in free_inputs(self.operators) if value not in self.by_slot]
        """The weights as the operators take them."""
        self.products = [operator for operator in self.operators if operator.target is product]
        if not self.products or not all(map(_can_run, self.operators)) or not self._keeps_slots_apart():
            raise Unreadable
        stacks = [operator.args["stack"] for operator in self.operators if "stack" in operator.args]
        self.experts: int = stacks[0].shape[0]
        self.expert_dims = dict.fromkeys(stacks, 0)
        others = {value for operator in self.operators for name, value in operator.operands if name != "stack"}
        if any(stack in others or stack in self.by_slot or stack.shape[0] != self.experts for stack in stacks):
            raise Unreadable
        self.stacks = [self.prepared.index(each.args["stack"]) for each in self.products]
        self.are_kept = [self._is_needed_in_backward(each.output) for each in self.products]
        """Both have an entry for each product."""
        self.preparation = self._take_in_preparation(graph)
        self.operands = [v for v in free_inputs([*self.preparation, *self.operators]) if v not in self.by_slot]
        self.feature_groups, self.feature_dims = self._hidden_features()
        """Into how many equal parts the hidden features can be cut, and in which dimension each value has them."""
        self.added: Value | None = None
        """A bias that is added to their partial sum."""
        if not self._ends_in_partial_sum():
            self.feature_dims, self.added = {}, None

    def _keeps_slots_apart(self) -> bool:
        slots = Place(0, 1, self.rows.shape[0])
        if any(value.has_rows for value in self.prepared) or any(v.shape[:1] != self.ids.shape for v in self.by_slot):
            return False
        places = dict.fromkeys(self.by_slot, slots)
        found = [carry(operator, places) for operator in self.operators]
        return all(each is not None and each.keys() <= self.by_slot for each in found)

    def _take_in_preparation(self, graph: Graph) -> list[Operator]:
        """Operators that treat the experts apart, such as a transpose or adding an adapter, run on a rank's own."""
        taken, pending = list[Operator](), list(self.expert_dims)
        uses = [value for operator in self.operators for value in set(operator.inputs)]
        for value in pending:
            operator = graph.producers.get(value)
            if not operator or len(graph.users(value)) != uses.count(value) or value in graph.results:
                continue
            if operator in taken or not (dims := self._expert_dims_before(operator)):
                continue
            taken.insert(0, operator)
            self.expert_dims |= dims
            uses += set(operator.inputs)
            pending += dims
        return taken

    def _expert_dims_before(self, operator: Operator) -> dict[Value, int]:
        is_new = all(value not in self.expert_dims and value not in self.prepared for value in operator.inputs)
        states_shape = "size" in operator.args or operator.is_a("reshape")  # which would be that of all experts
        if not is_new or states_shape or len(operator.outputs) > 1 or not _can_run(operator):
            return {}
        if any(value.has_rows for value in operator.inputs):
            return {}
        places = carry(operator, {operator.output: Place(self.expert_dims[operator.output], 1, self.experts)}) or {}
        dims = {value: places[value].dim for value in operator.inputs if value in places}
        return dims if all(value.shape[dim] == self.experts for value, dim in dims.items()) else {}

    def _hidden_features(self) -> tuple[int, dict[Value, int]]:
        """They are the first product's columns, in as many groups as every operator treats apart."""
        hidden = self.products[0].output
        for groups in sympy.divisors(hidden.shape[1])[:0:-1]:
            places = _follow([*self.preparation, *self.operators], hidden, Place(1, 1, groups))
            if places and all(place.outer == 1 for place in places.values()):
                return groups, {value: place.dim for value, place in places.items()}
        return 1, {}

    def _ends_in_partial_sum(self) -> bool:
        """Whether a share of the hidden features gives a share of the result. Notes the bias, if one is `added`."""
        dims, partial, biases = self.feature_dims, set[Value](), list[Value]()
        for operator in (*self.preparation, *self.operators):
            if partial.isdisjoint(operator.inputs):
                if operator.output in dims or dims.keys().isdisjoint(operator.inputs):
                    continue
                if operator.target is not product:
                    return False
            elif operator.is_a("add") and len(operator.inputs) == 2:
                biases += [self._bias_behind(value) for value in operator.inputs if value not in partial]
            elif not operator.is_a("to"):
                return False
            partial.add(operator.output)
        self.added = next(iter(biases), None)
        return self.result in partial and self.rows not in dims and len(biases) < 2 and {*biases} <= {*self.operands}

    def _bias_behind(self, value: Value) -> Value:
        """The weight that it is a copy of, if nothing else uses that."""
        operators = [*self.preparation, *self.operators]
        while sum(value in operator.inputs for operator in operators) == 1:
            maker = next((operator for operator in operators if value in operator.outputs), None)
            if maker is None:
                return value
            if not maker.is_a("look_up", "to"):
                break
            value = maker.inputs[0]
        return self.result  # which is no operand

    def _is_needed_in_backward(self, value: Value) -> bool:
        """It is not for the gradient of a sum."""
        users = (operator for operator in self.operators if value in operator.inputs)
        return any(not user.is_a("add", Trait.COPY) or self._is_needed_in_backward(user.output) for user in users)

    def routines(self) -> tuple[str, str]:
        """From the operands to the prepared weights. And from the sorted tokens, their ids and those to the result."""
        operators = [self._for_any_slots(op) if op.is_a("reshape", "look_up") else op for op in self.operators]
        return (
            routine.write(self.operands, self.preparation, self.prepared),
            routine.write([self.rows, self.ids, *self.prepared], operators, [self.result]),
        )

    def _for_any_slots(self, operator: Operator) -> Operator:
        """And for any share of the hidden features."""
        output = operator.output
        shape = [-1 if self.feature_dims.get(output) == dim else size for dim, size in enumerate(output.shape)][1:]
        if operator.is_a("reshape"):
            return Operator(reshape_slots, {"rows": operator.inputs[0], "shape": shape}, operator.outputs)
        return Operator(look_up, {**operator.args, "shape": shape}, operator.outputs)


def _follow(operators: Sequence[Operator], start: Value, place: Place) -> Places | None:
    """Forwards and backwards from one value. None if an operator does not treat the factor's entries apart."""
    places, pending = {start: place}, [start]
    for value in pending:
        for operator in (each for each in operators if value in each.inputs or value in each.outputs):
            if (found := carry(operator, places)) is None:
                return None
            pending += [each for each in found if each not in places]
            places |= found
    return places


def _with_own_operators(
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
            rule = functools.partial(relate, rows="s k", stack="e k n", out="s n")
            builder.add(Operator(product, {"rows": inputs[0], "stack": inputs[1]}, (output,), rule=rule))
        elif operator.is_a("index", "index_select", "embedding") and inputs[1] in ids:
            takes_whole_entries = len(inputs) == 2 and output.shape[1:] == inputs[0].shape[1:]
            if not takes_whole_entries or operator.args.get("padding_idx", -1) != -1:
                raise Unreadable
            builder.add(Operator(look_up, {"stack": inputs[0], "ids": inputs[1]}, (output,), rule=_look_up_rule))
        elif _takes_every_nth(operator):
            step = operator.args["step"]
            apart = builder.reshape(inputs[0], (*output.shape, step))
            first = operator.args["start"] or 0
            replaced[output] = builder.emit(aten.select.int, output.shape, output.dtype, apart, -1, first)
        elif operator.is_a(Trait.ELEMENTWISE) and (flat := _with_reshape_last(builder, operator)):
            replaced[output] = flat
        else:
            builder.add(operator)
    result = replaced.get(result, result)
    return list(Graph(tuple(builder.operators), {}, {}).ancestors([result])), result


def _takes_every_nth(operator: Operator) -> bool:
    """As `x[:, 1::2]` does. Written as a reshape, that can be split."""
    if not operator.is_a("slice") or operator.args["step"] == 1 or operator.output.ndim != 2:
        return False
    source, args = operator.inputs[0], operator.args
    is_even = source.shape[1] == operator.output.shape[1] * args["step"] and 0 <= (args["start"] or 0) < args["step"]
    return args["dim"] % 2 == 1 and is_even


def _with_reshape_last(builder: Builder, operator: Operator) -> Value | None:
    """A fused projection's halves lie group by group. To flatten each is a copy, and to flatten their product none."""
    sources = [builder.producers.source(value, "reshape") for value in operator.inputs]
    output, shapes = operator.output, {value.shape for value in sources}
    is_alike = len(shapes) == 1 and all(value.shape == output.shape for value in operator.inputs)
    if not is_alike or output.shape in shapes or len(operator.outputs) > 1:
        return None
    remaining = iter(sources)
    moved = dataclasses.replace(
        operator.with_inputs(lambda _: next(remaining)), outputs=(Value(shapes.pop(), output.dtype),)
    )
    return builder.reshape(builder.add(moved)[0], output.shape)
