"""The operator of a scan: how it is split, and how a rank calls its kernel."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from stageplan.integrations.kernels import KernelFunction
from stageplan.ir import Operator, Region, Size, Trait
from stageplan.ir.work import Site, Work
from stageplan.regions.positions import gather_positions, heads_for_positions, own_part, positions_for_heads
from stageplan.regions.scans import work
from stageplan.regions.scans.documents import cumulative_lengths, document_numbers, lengths_in
from stageplan.regions.scans.kinds import KINDS, Kind
from stageplan.sharding.collectives import Axis
from stageplan.sharding.relation import Relation, factors

Tensors = dict[str, torch.Tensor]

_ALIGNMENT = 8
"""The convolution's kernel takes channels innermost only in multiples of this, and documents only with them so."""


@dataclass(frozen=True)
class Scan(Region):
    """Takes the function's tensors by name, and the `starts` of packed documents if there may be any.

    With an `axis`, those of its tensors that have positions hold the rank's. The starts are always for whole rows.
    """

    kernel: KernelFunction
    settings: Mapping[str, Any] = field(hash=False)
    """The function's other arguments."""
    positional: tuple[str, ...]
    """Those that the model passes so. The kernel has other names for them than the reference."""
    dtype: torch.dtype
    lacks_kernel: bool = field(default=False, repr=False, compare=False)
    """Whether it was captured on an accelerator, and would run the reference there."""

    traits = (Trait.SCAN,)

    @property
    def __name__(self) -> str:  # type: ignore[override]
        return self.kernel.name

    @property
    def kind(self) -> Kind:
        return KINDS[self.kernel.name]

    def length(self, operator: Operator) -> Size:
        return operator.output.shape[self.kind.result_dims[1]]

    def relations(self, operator: Operator) -> Relation:
        patterns = {name: pattern.replace("l", "_") for name, pattern in self.kind.patterns.items()}
        inputs = tuple(factors(patterns.get(name, "b _"), value) for name, value in operator.operands)
        return Relation(inputs, (factors(patterns[self.kind.like], operator.output),))

    def saved(self, operator: Operator) -> Collection[int]:
        return range(len(operator.inputs))

    def flops(self, site: Site) -> tuple[float, float]:
        forward = math.prod(site.shapes[self.kind.like][:3]) * self.kind.counts(site.shapes, self.settings).flops
        return forward, 2 * forward if site.trained else 0

    def work(self, site: Site) -> Work:
        return work.of(site, self.kind, self.kind.counts(site.shapes, self.settings), site.on_cpu or self.lacks_kernel)

    @torch.compiler.disable
    def __call__(self, **args: Any) -> torch.Tensor:
        tensors = {name: args[name] for name in self.kind.patterns if name in args}
        starts = args["starts"].cpu() if "starts" in args else None
        if not (axis := args.get("axis")):
            return self._on_rows(tensors, starts)
        (heads, positions), length = self.kind.result_dims, args["length"]
        if tensors[self.kind.like].shape[heads] % axis.ranks:
            whole = {name: self._gathered(name, tensor, length, axis) for name, tensor in tensors.items()}
            return own_part(self._on_rows(whole, starts), positions, axis)
        own = {name: self._own_heads(name, tensor, length, axis) for name, tensor in tensors.items()}
        result = self._on_rows(own, starts).movedim((heads, positions), (1, 2))
        return positions_for_heads(result, axis).movedim((1, 2), (heads, positions))

    def _gathered(self, name: str, part: torch.Tensor, length: int, axis: Axis) -> torch.Tensor:
        return (
            part if (positions := self.kind.dim(name, "l")) is None else gather_positions(part, positions, length, axis)
        )

    def _own_heads(self, name: str, part: torch.Tensor, length: int, axis: Axis) -> torch.Tensor:
        """The rank's share of the heads, at all positions. A group that serves several ranks' heads is repeated."""
        heads, positions = self.kind.dim(name, "h"), self.kind.dim(name, "l")
        if heads is None or part.shape[heads] == 1:
            return self._gathered(name, part, length, axis)
        if (copies := axis.ranks // math.gcd(part.shape[heads], axis.ranks)) > 1:
            part = part.repeat_interleave(copies, heads)
        if positions is None:
            return part.chunk(axis.ranks, heads)[axis.rank]
        own = heads_for_positions(part.movedim((heads, positions), (1, 2)), length, axis)
        return own.movedim((1, 2), (heads, positions))

    def _on_rows(self, tensors: Tensors, starts: torch.Tensor | None) -> torch.Tensor:
        first = tensors[self.kind.like]
        known = self.kernel.kernel_parameters(first.device.type, self.settings) or frozenset()
        if known and self.kind.is_convolution:
            is_aligned = first.shape[1] % _ALIGNMENT == 0
            tensors = tensors | {self.kind.like: first.mT.contiguous().mT if is_aligned else first.contiguous()}
            known = known if is_aligned else frozenset()
        if starts is None or not starts[:, 1:].any():
            return self._call(tensors)
        if self.kind.borders not in known:
            rows = zip(self._cut(tensors, "b", [1] * len(starts)), starts)
            return torch.cat([self._on_each_document(row, lengths_in(own)) for row, own in rows])
        if self.kind.borders == "seq_idx":
            return self._call(tensors, seq_idx=document_numbers(starts).to(first.device, non_blocking=True))
        ends = cumulative_lengths(starts)
        one_row = {name: tensor.flatten(0, 1)[None] for name, tensor in tensors.items()}
        result = self._call(one_row, cu_seqlens=ends.to(first.device, non_blocking=True), cu_seqlens_cpu=ends)
        return result.reshape(first.shape)

    def _on_each_document(self, row: Tensors, lengths: list[int]) -> torch.Tensor:
        return torch.cat(list(map(self._call, self._cut(row, "l", lengths))), self.kind.result_dims[1])

    def _cut(self, tensors: Tensors, letter: str, sizes: list[int]) -> list[Tensors]:
        dims = {name: dim for name in tensors if (dim := self.kind.dim(name, letter)) is not None}
        pieces = zip(*(tensors[name].split(sizes, dim) for name, dim in dims.items()))
        return [tensors | dict(zip(dims, piece)) for piece in pieces]

    def _call(self, tensors: Tensors, **borders: torch.Tensor) -> torch.Tensor:
        named = {**self.settings, **tensors, **borders}
        result = self.kernel.function(*[named.pop(name) for name in self.positional], **named)
        return (result[0] if self.kind.returns_pair else result).to(self.dtype)
