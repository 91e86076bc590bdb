"""What the experts' kernel does on a rank, as plain numbers."""

import math
from collections.abc import Iterable

from stageplan.ir.graph import Operator, Value
from stageplan.ir.operators import MATRIX_PRODUCTS
from stageplan.ir.region import Exchange, Kernels, Site, Step, Wait, Work
from stageplan.regions.experts.body import Body, product
from stageplan.regions.experts.dispatch import capacity

OVERLAPPED = "overlapped dispatch"
_UNEVENNESS = 0.05
"""For each doubling of the ranks, the busiest is taken to get this share more slots than the mean."""
_HALF_A_TILE = 64  # rows that a GPU computes in vain at the end of each expert's
_ROUTING_LAUNCHES = 16
_INDEX_BYTES = 64  # for each slot, in all the orders


def flops(site: Site, body: Body) -> tuple[float, float]:
    call = _Call(site, body)
    each = [2 * math.prod(site.shapes["ids"]) * call.width(p.inputs[0]) * call.width(p.output) for p in body.products]
    return sum(each), sum(amount * sum(call.needs(p)) for amount, p in zip(each, body.products))


def of(site: Site, body: Body) -> Work:
    return _Call(site, body).work()


class _Call:
    def __init__(self, site: Site, body: Body) -> None:
        self._site, self._body, self._ranks = site, body, site.sizes.expert_ranks
        named = dict(zip(body.operands, list(site.shapes)[3:]))
        features = (site.shapes[named[v]][dim] / v.shape[dim] for v, dim in body.feature_dims.items() if v in named)
        self._feature_share, self._experts = next(features, 1.0), body.experts // self._ranks
        self._trained = {value for value, name in named.items() if name in site.trained}
        self._trained.update([body.rows] * ("tokens" in site.trained))
        for operator in (*body.preparation, *body.operators):
            self._trained.update(operator.outputs if not self._trained.isdisjoint(operator.inputs) else ())
        self._slots = math.prod(site.shapes["ids"])
        self._waves = 2 if site.variant == OVERLAPPED else 1
        self._busiest = self._slots * (1 + _UNEVENNESS * math.log2(self._ranks))

    def width(self, value: Value) -> float:
        """The elements for one slot, or for one expert."""
        count = (
            math.prod(value.shape[1:]) if value in self._body.by_slot else math.prod(value.shape) / self._body.experts
        )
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
        is_one_kernel = self._site.has_grouped_kernel and stack.dtype.itemsize == 2
        launches = self._waves if is_one_kernel else max(experts, self._waves)
        count = max(round(padded / launches), 1)
        shapes = (count, outer), (count, inner), (inner * (experts if is_one_kernel else 1), outer)
        return [Kernels(launches, 2 * padded * inner * outer, moved_bytes, shape) for shape in shapes]

    def _preparation(self) -> list[Kernels]:
        def kernels(operator: Operator) -> Kernels:
            arithmetic = (
                2 * self.width(operator.output) * operator.inputs[-1].shape[-2] * (operator.name in MATRIX_PRODUCTS)
            )
            return Kernels(
                1, self._experts * arithmetic, self._experts * self._bytes([*operator.inputs, operator.output])
            )

        return [kernels(operator) for operator in self._body.preparation if not operator.is_view]

    def _exchange(self, value: Value) -> list[Exchange]:
        """With two waves, the second's way there and the first's way back run beside the products."""
        whole_bytes = round(self._ranks * self._busiest * self._bytes([value]) / self._waves)
        return [Exchange("all-to-all", whole_bytes, True, at > 0) for at in range(self._waves) if self._ranks > 1]

    def work(self) -> Work:
        body, site, slots, is_alone = self._body, self._site, self._slots, self._ranks == 1
        light = [op for op in body.operators if op.target is not product and op.name != "look_up" and not op.is_view]
        made = [op.output for op in body.operators if op in light or op.name == "look_up"]
        light_bytes = self._bytes([*made, *(v for op in light for v in op.inputs)]) * self._busiest
        kept = [each.output for each, is_kept in zip(body.products, body.are_kept) if is_kept]
        token, result, products = (
            self._bytes([body.rows]),
            self._bytes([body.result]),
            [*map(self._products, body.products)],
        )
        # Rows are gathered and added up where they belong, and sorted by expert and back where they are computed.
        sorting = 0 if is_alone else self._busiest * 2 * (token + result * (self._experts > 1))
        moves = Kernels(
            _ROUTING_LAUNCHES * (1 if is_alone else 1 + self._waves), 0, slots * (2 * token + result) + sorting
        )
        copies = 2 * self._busiest * self._bytes(kept) * (site.has_grouped_kernel and not is_alone)
        waits = [Wait()] if not is_alone or not (site.has_grouped_kernel and body.rows.dtype.itemsize == 2) else []
        forward: list[Step] = [
            *self._preparation(),
            *waits,
            moves,
            *(each[0] for each in products),
        ]
        forward += [Kernels(self._waves * len(made) or 1, 0, light_bytes + copies)]
        forward += [Exchange("all-gather", 8 * self._ranks * body.experts, True)] * (not is_alone)
        forward += [*self._exchange(body.rows), *self._exchange(body.result)]

        room, every_value = capacity(slots, self._ranks), self._bytes(made) + self._bytes(kept)
        prepared_bytes = self._experts * self._bytes(op.output for op in body.preparation if not op.is_view)
        in_a_round = room / self._waves * (every_value + (token + result) * (1 if is_alone else 1 + self._waves))
        temporary_bytes = slots * (_INDEX_BYTES + (0 if is_alone else token)) + in_a_round + prepared_bytes
        if not site.trained:
            return Work(forward, temporary_bytes=temporary_bytes + slots * result)

        stacks = [each.args["stack"] for each in body.products if each.args["stack"] in self._trained]
        stack_bytes = self._experts * self._bytes(stacks)
        adding = 3 * stack_bytes * (self._waves - 1) * site.has_grouped_kernel
        backward: list[Step] = [*self._preparation() * 3, moves, Kernels(2, 0, 4 * slots * result)]
        backward += [Kernels(3 * self._waves * len(made) or 1, 0, 3.5 * light_bytes + adding)]
        backward += [
            k for p, each in zip(body.products, products) for k, needed in zip(each[1:], self.needs(p)) if needed
        ]
        backward += [*self._exchange(body.result), *(self._exchange(body.rows) if "tokens" in site.trained else [])]
        saved_bytes = slots * result + room * (self._bytes(kept) + (0 if is_alone else token))
        temporary_bytes += room / self._waves * (2 * self._bytes(kept[:1]) if not is_alone else self._bytes(kept[:1]))
        temporary_bytes += (prepared_bytes and stack_bytes) + (0 if is_alone else slots * result)
        if site.has_grouped_kernel and not is_alone:  # a later round's gradient is made before it is added
            temporary_bytes += self._experts * max((self._bytes([each]) for each in stacks), default=0)
        kept_bytes = saved_bytes + site.shapes["tokens"][0] * result
        return Work(
            forward,
            backward,
            saved_bytes=saved_bytes,
            kept_bytes=kept_bytes,
            temporary_bytes=temporary_bytes,
            is_kept_whole=True,
        )
