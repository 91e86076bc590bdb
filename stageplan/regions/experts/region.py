"""The experts' operator: how it is split, and how it is called on a rank."""

import itertools
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn import functional

from stageplan.ir import Graph, Operator, Region, Sizes, Trait, Value
from stageplan.ir.work import Site, Work
from stageplan.regions.experts.body import Body
from stageplan.regions.experts.dispatch.kinds import VARIANTS
from stageplan.regions.experts.kernel import RunExperts, run_experts
from stageplan.regions.experts.work import LocalExperts
from stageplan.sharding.relation import Kernel, Relation, factors
from stageplan.sharding.strategies import Strategy
from stageplan.sharding.types import DIVIDED, INVARIANT, PARTIAL, REPLICATED, ShardRange, can_split, extent, split

_BY_TOKEN = ("tokens", "ids", "weights")


@dataclass(frozen=True)
class Operand:
    name: str
    expert_dim: int | None
    feature_dim: int | None
    is_divided: bool
    """Whether it is a parameter of which a rank holds only its own experts. Of any other, the rank takes its part."""


@dataclass(frozen=True)
class Experts(Region):
    """Takes `tokens`, the `ids` of each one's experts, their `weights`, and the experts' own `operands` by name."""

    operands: tuple[Operand, ...]
    preparation: str
    routine: str
    """Both are the body's."""
    experts: int
    body: Body = field(repr=False, compare=False)

    __name__ = "experts"
    traits = (Trait.PRODUCT, Trait.ROUTED)
    makes_new_gradients = True

    @classmethod
    def of(cls, graph: Graph, body: Body) -> "Experts":
        operands = tuple(
            Operand(f"operand{at}", dim, body.feature_dims.get(value), dim == 0 and value in graph.parameter_names)
            for at, value in enumerate(body.operands)
            for dim in [body.expert_dims.get(value)]
        )
        return cls(operands, *body.routines(), body.experts, body)

    def divided(self, operator: Operator) -> list[Value]:
        return [operator.args[each.name] for each in self.operands if each.is_divided]

    def relations(self, operator: Operator) -> list[Relation]:
        """The tokens can be split, and often the experts' hidden features, as in Megatron's MLP."""
        by_token = tuple(factors("t _", value) for value in operator.inputs[:3])
        own = list(zip(self.operands, operator.inputs[3:]))
        whole = tuple(factors(None, value) for _, value in own)
        matrices = tuple(each.name for each, value in own if value.ndim == 3)
        found = [Relation((*by_token, *whole), (factors("t _", operator.output),), matrices=matrices)]
        if sizes := [value.shape[each.feature_dim] for each, value in own if each.feature_dim is not None]:
            split_ones = (tuple("f" if dim == each.feature_dim else None for dim in range(v.ndim)) for each, v in own)
            added = self.operands[self.body.operands.index(self.body.added)].name if self.body.added else None
            multiple = math.gcd(*sizes) // self.body.feature_groups
            found.append(Relation((*[(None, None)] * 3, *split_ones), ((None, None),), added, multiple=multiple))
        return found

    def strategies(self, operator: Operator, ranks: int, sizes: Sizes) -> list[Strategy] | None:
        """Where the experts are divided, each rank of the model axis sends its own share of the tokens."""
        if sizes.expert_ranks == 1:
            return None
        own = tuple(DIVIDED if each.is_divided else REPLICATED if ranks > 1 else INVARIANT for each in self.operands)
        if ranks == 1:
            return [Strategy((*[INVARIANT] * 3, *own), (INVARIANT,))]
        if can_split(count := operator.output.shape[0], ranks, sizes):
            return [Strategy((*[split(0)] * 3, *own), (split(0),), extent(count))]
        return [Strategy((*[REPLICATED] * 3, *own), (PARTIAL,), ranks, Kernel(self.for_own_tokens))]

    def variants(self, operator: Operator, sizes: Sizes, heads: int) -> Sequence[str]:
        return list(VARIANTS) if sizes.expert_ranks > 1 else ("",)

    def saved(self, operator: Operator) -> Collection[int]:
        return range(len(operator.inputs))

    def flops(self, site: Site) -> tuple[float, float]:
        return LocalExperts(site, self.body).flops()

    def work(self, site: Site) -> Work:
        return LocalExperts(site, self.body).work()

    def __call__(self, **args: Any) -> torch.Tensor:
        return self.begin(pauses=False, **args)()

    def begin(self, pauses: bool = True, **args: Any) -> Callable[[], torch.Tensor]:
        """Gives the rest of the call. If it `pauses`, the first tokens travel until then."""
        axis, operands = args["axis"], [args[each.name] for each in self.operands]
        count = self.experts // axis.ranks
        for at, each in enumerate(self.operands):
            if axis.ranks > 1 and each.expert_dim is not None and not each.is_divided:
                operands[at] = operands[at].narrow(each.expert_dim, axis.rank * count, count)
        tokens, ids, weights = (args[name] for name in _BY_TOKEN)
        are_trained = [torch.is_grad_enabled() and each.requires_grad for each in operands]
        settings = {
            "group": axis.name,
            "across": axis.across.name,
            "within": axis.within.name,
            "ranks": axis.ranks,
            "nodes": axis.across.ranks,
            "variant": args.get("variant", ""),
            "experts": self.experts,
            "width": self.body.result.shape[1],
            "dtype": self.body.result.dtype,
            "preparation": self.preparation,
            "body": self.routine,
            "stacks": self.body.stacks,
            "are_kept": self.body.are_kept,
            "are_trained": are_trained,
            "is_trained": torch.is_grad_enabled() and any(each.requires_grad for each in (tokens, weights, *operands)),
            "is_compiled": torch.compiler.is_compiling(),
        }
        defer = None
        if args.get("deferred") and any(are_trained):
            defer = args["deferred"].of(list(itertools.compress(operands, are_trained)))
            operands = [each.detach() for each in operands]
        # A recomputation stops after the last that backward needs, which must not leave tokens on their way.
        elif not pauses or (torch.is_grad_enabled() and not settings["is_trained"]):
            total = run_experts(tokens, weights, operands, ids, args["tally"], **settings)[0]
            return lambda: total
        rest = RunExperts(tokens, weights, operands, ids, args["tally"], **settings).directly(defer)
        return lambda: rest()[0]

    def for_own_tokens(self, part: ShardRange, **args: Any) -> torch.Tensor:
        """For tokens that are whole rows, which the model axis does not split. The other ranks' results are zero."""
        own = ShardRange.of(len(args["tokens"]), part.extent, part.start)
        result = self(**args | {name: args[name][own.start : own.stop] for name in _BY_TOKEN})
        return functional.pad(result, [0, 0, own.start, own.extent - own.stop])
