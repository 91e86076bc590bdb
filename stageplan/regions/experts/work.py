"""What the experts' kernel does on a rank, as plain numbers."""

import itertools
import math
from collections.abc import Iterable, Sequence

from stageplan.ir import Operator, Trait, Value
from stageplan.ir.work import AxisName, Exchange, Kernels, Site, Wait, Work, WorkItem
from stageplan.regions.experts.body import Body, product
from stageplan.regions.experts.dispatch.by_node import proxy_capacity
from stageplan.regions.experts.dispatch.interface import capacity
from stageplan.regions.experts.dispatch.kinds import VARIANTS

_UNEVENNESS = 0.05
"""For each doubling of the ranks, the busiest is assumed to get this share more slots than the mean. Published steps
were 4% to 24% slower under real routing than under even routing."""
_HALF_A_TILE = 64  # rows that a GPU computes in vain at the end of each expert's
_ROUTING_LAUNCHES = 16
_WEIGHT_BYTES = 4
_INDEX_BYTES = 64  # for each slot, in all the orders


class LocalExperts:
    def __init__(self, site: Site, body: Body) -> None:
        self._site, self._body, self._ranks = site, body, site.sizes.expert_ranks
        named = dict(zip(body.operands, list(site.shapes)[3:]))
        features = (site.shapes[named[v]][dim] / v.shape[dim] for v, dim in body.feature_dims.items() if v in named)
        self._feature_share, self._experts = next(features, 1.0), body.experts // self._ranks
        self._trained = {value for value, name in named.items() if name in site.trained}
        if "tokens" in site.trained:
            self._trained.add(body.rows)
        for operator in (*body.preparation, *body.operators):
            if not self._trained.isdisjoint(operator.inputs):
                self._trained.update(operator.outputs)
        self._slots = math.prod(site.shapes["ids"])
        self._waves, self._is_by_node = VARIANTS[site.variant]
        self._tokens, choices = site.shapes["ids"]
        self._nodes = nodes = site.expert_nodes
        elsewhere = body.experts - body.experts // nodes
        misses = math.prod(max(elsewhere - at, 0) / max(body.experts - at, 1) for at in range(choices))
        self._crossing = self._tokens * nodes * (1 - misses) if self._is_by_node else 0
        """The tokens that a proxy gets, if each chooses its experts at random."""
        self._at_the_proxy = proxy_capacity(self._tokens, choices, nodes) if self._is_by_node else 0
        self._routing_bytes = 8 * choices
        self._busiest = self._slots * (1 + _UNEVENNESS * math.log2(self._ranks))
        self._capacity = capacity(self._slots) + self._waves if self._ranks > 1 else self._slots
        self._is_one_kernel = site.has_grouped_kernel and body.rows.dtype.itemsize == 2
        self._token, self._result = self._bytes([body.rows]), self._bytes([body.result])
        """The bytes of a slot on its way to its expert, and back."""
        self._kept = list(itertools.compress((each.output for each in body.products), body.are_kept))
        stacks = (each.args["stack"] for each in body.products)
        self._stack_bytes = [self._experts * self._bytes([stack]) for stack in stacks if stack in self._trained]

    def flops(self) -> tuple[float, float]:
        products = self._body.products
        each = [2 * self._slots * self.width(p.inputs[0]) * self.width(p.output) for p in products]
        return sum(each), sum(amount * sum(self.needs(p)) for amount, p in zip(each, products))

    def width(self, value: Value) -> float:
        """The elements for one slot, or for one expert."""
        body = self._body
        count = math.prod(value.shape[1:]) if value in body.by_slot else math.prod(value.shape) / body.experts
        return count * (self._feature_share if value in self._body.feature_dims else 1)

    def _bytes(self, values: Iterable[Value]) -> float:
        return sum(self.width(value) * value.dtype.itemsize for value in values)

    def needs(self, multiplying: Operator) -> list[bool]:
        """Whether each factor gets a gradient."""
        return [value in self._trained for value in multiplying.inputs]

    def _products(self, multiplying: Operator) -> list[Kernels]:
        """Those that give the result, the rows' gradient, and the stack's."""
        rows, stack = multiplying.inputs
        inner, outer, experts = round(self.width(rows)), round(self.width(multiplying.output)), self._experts
        padded = self._busiest + (0 if self._site.on_cpu else _HALF_A_TILE * experts)
        moved_bytes = self._busiest * self._bytes([rows, multiplying.output]) + experts * self._bytes([stack])
        passes = self._waves if self._is_by_node else 1  # over each expert's weights
        padded += 0 if self._site.on_cpu else _HALF_A_TILE * experts * (passes - 1)
        moved_bytes += (passes - 1) * experts * self._bytes([stack])
        launches = self._waves if self._is_one_kernel else max(experts * passes, self._waves)
        count = max(round(padded / launches), 1)
        shapes = (count, outer), (count, inner), (inner * (experts if self._is_one_kernel else 1), outer)
        return [Kernels(launches, 2 * padded * inner * outer, moved_bytes, shape) for shape in shapes]

    def _preparation(self) -> list[Kernels]:
        def kernels(operator: Operator) -> Kernels:
            summed = operator.inputs[-1].shape[-2] if operator.is_a(Trait.MATRIX_PRODUCT) else 0
            moved_bytes = self._experts * self._bytes([*operator.inputs, operator.output])
            return Kernels(1, 2 * self._experts * self.width(operator.output) * summed, moved_bytes)

        return [kernels(operator) for operator in self._body.preparation if not operator.is_view]

    def _in_waves(self, axis: AxisName, ranks: int, rows: float, sizes: Sequence[float], paused: int) -> list[WorkItem]:
        """All-to-alls of so many rows of each size. All but the first there and the last back can hide.

        Of those two, the one with the size at `paused` can hide behind shared experts.
        """
        hides = axis != "expert, within a node"
        return [
            Exchange("all-to-all", whole_bytes, axis, hides and wave > 0, hides and not wave and at == paused)
            for at, size in enumerate(sizes)
            if ranks > 1 and (whole_bytes := round(ranks * rows * size / self._waves))
            for wave in range(self._waves)
        ]

    def _exchanges(
        self, by_slot: Sequence[float], in_the_node: Sequence[float], by_token: Sequence[float], paused: int
    ) -> list[WorkItem]:
        """The bytes of each row that travels either way. The last two are for a dispatch by node."""
        if not self._is_by_node:
            return self._in_waves("expert", self._ranks, self._busiest, by_slot, paused)
        crossing = self._crossing * (1 + _UNEVENNESS * math.log2(self._nodes))
        return [
            *self._in_waves("expert, within a node", self._ranks // self._nodes, self._busiest, in_the_node, paused),
            *self._in_waves("expert, across nodes", self._nodes, crossing, by_token, paused),
        ]

    def _leaves_the_fusion(self, value: Value) -> bool:
        users = [operator for operator in self._body.operators if value in operator.inputs]
        views = (user for user in users if user.is_view)
        is_taken = value is self._body.result or any(user.target is product for user in users)
        return is_taken or any(self._leaves_the_fusion(view.output) for view in views)

    def _light(self) -> tuple[list[Value], float]:
        """What the operators between the products make, and the bytes that they move in a forward pass."""
        body = self._body
        light = [op for op in body.operators if op.target is not product and not op.is_view]
        made = [op.output for op in light]
        read = [value for op in light if op.name != "look_up" for value in op.inputs]
        if self._site.is_compiled:
            made = list(filter(self._leaves_the_fusion, made))
            read = [each.output for each in body.products if each.output is not body.result]
        return made, self._busiest * self._bytes([*made, *read])

    def _moves(self) -> Kernels:
        """Rows are gathered and added up where they belong, and sorted by expert and back where they are computed."""
        moved_bytes = self._slots * (2 * self._token + self._result)
        if self._ranks == 1:
            return Kernels(_ROUTING_LAUNCHES, 0, moved_bytes)
        moved_bytes += 2 * self._busiest * (self._token + self._result * (self._experts > 1))
        moved_bytes += self._crossing * (4 * self._token + 2 * self._result)
        moved_bytes += 0 if self._is_by_node else 3 * (self._waves - 1) * self._tokens * self._result
        return Kernels(_ROUTING_LAUNCHES * (1 + self._waves * (1 + self._is_by_node)), 0, moved_bytes)

    def _forward(self) -> list[WorkItem]:
        body, (made, light_bytes) = self._body, self._light()
        items: list[WorkItem] = [*self._preparation(), self._moves(), *(self._products(p)[0] for p in body.products)]
        if self._ranks > 1:
            items += [Exchange("all-gather", 8 * self._ranks * body.experts, "expert")]
            rows = [self._token, self._result]
            items += self._exchanges(rows, rows, [*rows, self._routing_bytes], paused=0)
            if self._is_one_kernel:  # a copy, to keep it
                light_bytes += 2 * self._busiest * self._bytes(self._kept)
        if self._ranks > 1 or not self._is_one_kernel:
            items.append(Wait())
        return [*items, Kernels(self._waves * len(made) or 1, 0, light_bytes)]

    def _backward(self) -> tuple[list[WorkItem], list[Kernels]]:
        """And what of it can be deferred."""
        body, (made, light_bytes) = self._body, self._light()
        items: list[WorkItem] = [*self._preparation() * 3, self._moves(), Kernels(2, 0, 4 * self._slots * self._result)]
        items.append(Kernels(3 * self._waves * len(made) or 1, 0, 3.5 * light_bytes))  # with their forward
        items += [self._products(each)[1] for each in body.products if self.needs(each)[0]]
        rows = [self._result, self._token * (body.rows in self._trained)]
        by_slot = [*rows, _WEIGHT_BYTES, _WEIGHT_BYTES]  # each weight, and its gradient
        items += self._exchanges(by_slot, [*by_slot, self._token], [*rows, self._routing_bytes / 2], paused=1)
        deferred = [self._products(each)[2] for each in body.products if self.needs(each)[1]]
        if self._waves > 1 and deferred and (self._is_one_kernel or self._is_by_node):
            deferred.append(Kernels(self._waves - 1, 0, 3 * sum(self._stack_bytes) * (self._waves - 1)))
        return items, deferred

    def _prepared_bytes(self) -> float:
        return self._experts * self._bytes(op.output for op in self._body.preparation if not op.is_view)

    def _temporary_bytes(self) -> float:
        """In the fullest round, of which nothing may have been kept."""
        token, result, first = self._token, self._result, self._bytes(self._kept[:1])
        prepared_bytes = self._prepared_bytes()
        for_a_slot = self._bytes([*self._light()[0], *self._kept]) + token + result
        own_bytes = self._slots * _INDEX_BYTES + prepared_bytes
        if self._is_by_node:
            for_a_slot += 3 * (token + result)
            own_bytes += self._at_the_proxy * (token + result) * min(3 / self._waves, 2)
            own_bytes += self._tokens * result  # the waves' sums, which are joined only once the rest is freed
        elif self._ranks > 1:
            for_a_slot += min(self._waves, 2) * (token + result)
            own_bytes += self._slots * (token + result) + self._tokens * result
        if self._site.trained:
            for_a_slot += first * (2 if self._ranks > 1 else 1)
            own_bytes += sum(self._stack_bytes) if prepared_bytes else 0
            if self._is_one_kernel and self._ranks > 1:  # a later round's gradient is made before it is added
                own_bytes += max(self._stack_bytes, default=0)
        return own_bytes + self._capacity / self._waves * for_a_slot

    def work(self) -> Work:
        if not self._site.trained:
            return Work(self._forward(), temporary_bytes=self._temporary_bytes() + self._slots * self._result)
        saved_bytes = self._capacity * (self._result + self._bytes(self._kept))
        saved_bytes += self._capacity * self._token if self._ranks > 1 and not self._is_by_node else 0
        saved_bytes += self._at_the_proxy * (self._token + self._routing_bytes)
        factors = [
            value for each in self._body.products if self.needs(each)[1] for value in (each.inputs[0], each.output)
        ]
        return Work(
            self._forward(),
            *self._backward(),
            deferred_bytes=self._capacity * self._bytes(factors) + self._prepared_bytes(),
            saved_bytes=saved_bytes,
            kept_bytes=saved_bytes + self._site.shapes["tokens"][0] * self._result,
            temporary_bytes=self._temporary_bytes(),
            is_kept_whole=True,
        )
