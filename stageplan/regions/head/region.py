"""The operator of a head and its loss: how it is split, what it does on a rank, and how it is called there."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch.nn import functional

from stageplan.ir import Operator, Region, Sizes, Trait
from stageplan.ir.values import sum_dtype
from stageplan.ir.work import Site, Work
from stageplan.regions.head import work
from stageplan.regions.head.kernel import readings_of, statistics_in_tiles
from stageplan.regions.head.tiles import CLASSES
from stageplan.sharding.relation import Kernel, Relation, relate
from stageplan.sharding.rules.vocabulary import loss_from_statistics, own_statistics
from stageplan.sharding.types import ShardRange

CHUNKED, WIDE = "chunked", "chunked in wide tiles"
READINGS = ("logsumexp", "expected_logit", "argmax", "mean")
"""The operators over the classes whose results the region can give too."""
WITH_GRADIENTS = READINGS[:2]


@dataclass(frozen=True)
class HeadAndLoss(Region):
    """Gives a loss for each token, from its `input`, the head's `weight` and `bias`, and its `target`."""

    to_logits: tuple[tuple[str, Any], ...]
    """What leads from the product to the logits: `to` a dtype, `mul` or `div` by a number, and at most one `tanh`."""
    dtype: torch.dtype
    """Of the logits and the loss."""
    is_trained: bool = field(default=True, repr=False)
    trains_readings: bool = field(default=False, repr=False)
    """Then it runs only in chunks."""
    has_readings: ClassVar[bool] = False

    __name__ = "linear_cross_entropy"
    traits = (Trait.PRODUCT, Trait.LINEAR_LAYER, Trait.SAVES_INPUT)

    def relations(self, operator: Operator) -> Relation:
        out, count = ("t _", 2) if self.has_readings else ("t", 3)
        kernels = {"v": Kernel(self.statistics, self.finish, statistics=count)}
        return relate(
            operator, input="t _", weight="v _", bias="v", target="t", out=out, kernels=kernels, matrices=("weight",)
        )

    def variants(self, operator: Operator, sizes: Sizes, heads: int) -> Sequence[str]:
        """Logits that are no wider than the input take less memory whole. Without a backward, chunks cost nothing."""
        classes, width = sizes.shape(operator.args["weight"])
        chunked = (CHUNKED, WIDE) if classes > CLASSES else (CHUNKED,)
        if self.trains_readings:
            return chunked
        return ("",) if classes <= width else ("", *chunked) if self.is_trained else chunked

    def saved(self, operator: Operator) -> Collection[int]:
        return 0, 1

    def __call__(self, **args: Any) -> torch.Tensor:
        if args.get("variant") or self.has_readings:
            whole = ShardRange.of(args["weight"].shape[0], 1, 0)
            return self.finish(self.statistics(whole, **args).unsqueeze(0), whole, **args)
        logits, weights = self._logits(**args), args["class_weights"]
        return functional.cross_entropy(logits, args["target"], weights, reduction="none", **_options(args))

    def _logits(self, deferred: Any = None, **args: Any) -> torch.Tensor:
        logits = (deferred or functional).linear(args["input"], args["weight"], args["bias"])
        for name, argument in self.to_logits:
            logits = logits.tanh() if name == "tanh" else getattr(logits, name)(argument)
        return logits

    def statistics(self, part: ShardRange, **args: Any) -> torch.Tensor:
        target, weights = args["target"], args["class_weights"]
        if not args.get("variant") and not self.trains_readings:
            found = own_statistics(part, logits := self._logits(**args), target, weights, **_options(args))
            return torch.cat([found, readings_of(logits, found[0], part.start)]) if self.has_readings else found
        spread, wide = None, sum_dtype(args["input"].dtype)
        if args["label_smoothing"]:
            ones = torch.ones(part.size, dtype=wide, device=target.device)
            spread = ones if weights is None else weights[part.start : part.stop].to(wide)
        ids = (target - part.start).masked_fill(target == args["ignore_index"], -1)
        (scale, cap), first = self._scale_and_cap(), part.start if self.has_readings else None
        head = args["input"], args["weight"], args["bias"]
        (found,) = statistics_in_tiles(
            *head,
            ids,
            spread,
            scale,
            cap,
            first,
            self.trains_readings,
            args.get("variant") == WIDE,
            torch.compiler.is_compiling(),
        )
        # Whole logits would make torch refuse a label that is no class.
        is_wrong = ((target < 0) | (target >= part.extent)) & (target != args["ignore_index"])
        return found.masked_fill(is_wrong, torch.nan)

    def _scale_and_cap(self) -> tuple[float, float]:
        factors = [1.0]
        for name, argument in self.to_logits:
            if name == "tanh":
                factors.append(1.0)
            elif name != "to":
                factors[-1] *= argument if name == "mul" else 1 / argument
        return factors[0], factors[1] if len(factors) > 1 else 0.0

    def finish(self, statistics: torch.Tensor, part: ShardRange, **args: Any) -> torch.Tensor:
        losses = loss_from_statistics(statistics, part, args["target"], args["class_weights"], **_options(args))
        return losses.to(self.dtype)

    def flops(self, site: Site) -> tuple[float, float]:
        forward = work.flops(site)
        return forward, forward * len({"input", "weight"}.intersection(site.trained))

    def work(self, site: Site) -> Work:
        if site.variant:
            found = work.chunked(site, site.variant == WIDE, bool(self._scale_and_cap()[1]), self.has_readings)
        else:
            found = work.whole(site, self.to_logits, self.dtype, self.has_readings)
        return found if site.trained else Work(found.forward, temporary_bytes=found.temporary_bytes)


@dataclass(frozen=True)
class HeadWithReadings(HeadAndLoss):
    """Gives a row for each token: its loss, and then the `READINGS`. Those take four more statistics."""

    has_readings: ClassVar[bool] = True

    def finish(self, statistics: torch.Tensor, part: ShardRange, **args: Any) -> torch.Tensor:
        losses = super().finish(statistics, part, **args).to(statistics.dtype)
        normalisers, _, _, expected = (statistics if self.trains_readings else statistics.detach())[:, :4].unbind(1)
        greatest, classes, sums = statistics.detach()[:, 4:].unbind(1)  # each is (parts, tokens)
        top, expected = classes.gather(0, greatest.argmax(0, keepdim=True))[0], normalisers.softmax(0) * expected
        return torch.stack([losses, normalisers.logsumexp(0), expected.sum(0), top, sums.sum(0) / part.extent], 1)


def _options(args: dict[str, Any]) -> dict[str, Any]:
    return {name: args[name] for name in ("ignore_index", "label_smoothing")}
