"""Under ZeRO-3, gathers the weights of a region's layers one layer at a time, as FSDP would if it wrapped each.

The ranks that share the weights must gather in one order, but their Python may skip a layer or call it again. So they
go in *laps* over the layers, and a rank joins the gathers of those that it does not call. After a lap they ask each
other whether any needs another. A token passes through all the gathers, so that backward meets them again in reverse.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, Protocol

import torch
from torch import nn

from stageplan.capture.eager.callees import Unfit
from stageplan.capture.eager.ties import NoteUsed, Ties
from stageplan.modules import copy_attributes
from stageplan.sharding.collectives import Transform
from stageplan.torch_internals import storageless_tensor

WithWeights = Callable[[Mapping[int, torch.Tensor]], Any]
"""It is given one layer's, by their positions among the region's operands."""


class Lender(Protocol):
    device: torch.device

    def with_gathered(self, names: Sequence[str], body: Any, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]: ...

    def any_sharer(self, wants: bool) -> bool:
        """Whether any of the ranks that share the weights does. Each must ask."""


@dataclass(frozen=True)
class Loan:
    """What a region is given in the place of a weight that it gathers itself."""

    lender: Lender
    name: str
    shard: torch.Tensor
    dtype: torch.dtype
    """To compute in."""
    conversions: tuple[Transform, ...] = ()

    def converted(self, weight: torch.Tensor) -> torch.Tensor:
        for conversion in self.conversions:
            weight = conversion(weight)
        return weight


@torch.compiler.disable
def converted(conversion: Transform, operand: torch.Tensor | Loan) -> Any:
    if isinstance(operand, Loan):
        return dataclasses.replace(operand, conversions=(*operand.conversions, conversion))
    return conversion(operand)


class Ungathered(torch.Tensor):
    """What a layer holds between its calls. It tells its form, and has no values."""

    loan: Loan

    @classmethod
    def of(cls, loan: Loan) -> "Ungathered":
        shard = loan.shard
        made: Any = storageless_tensor(
            cls, shard.requires_grad, shard.shape, dtype=loan.dtype, device=loan.lender.device
        )
        made.loan = loan
        copy_attributes(shard, made)
        return made

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> NoReturn:
        raise _too_late("it uses a layer's weight outside that layer's call")


def _too_late(what: str) -> Unfit:
    return Unfit(f"{what}, which it did not when the model was captured. Plan with Layout(zero=2), which allows that.")


class LentLayer(NamedTuple):
    module: nn.Module
    positions: Sequence[int]
    """Of its weights, among the region's operands."""


class Laps:
    """From before a region's Python to `finish`. Backward gathers again only if there is a `token` to start from."""

    def __init__(
        self, layers: Sequence[LentLayer], loans: Mapping[int, Loan], token: torch.Tensor | None, note_used: NoteUsed
    ) -> None:
        lent = ((layer.module, {at: loans[at] for at in layer.positions if at in loans}) for layer in layers)
        self._loans = {module: own for module, own in lent if own}
        self._layers, self._lender = list(self._loans), next(iter(loans.values())).lender
        self.token, self._note_used = token, note_used
        self._next = 0
        self._gathered: nn.Module | None = None

    def gathers(self, layer: nn.Module) -> bool:
        """Whether a call of it needs a gather."""
        return layer in self._loans and layer is not self._gathered

    def call(self, layer: nn.Module, function: WithWeights) -> Any:
        if self._gathered is not None:
            raise _too_late("one of its layers calls another")
        if (place := self._layers.index(layer)) < self._next:
            self._end_lap(wants_another=True)
        self._skip_to(place)
        return self._visit(function)

    def finish(self) -> None:
        while self._end_lap(wants_another=False):
            pass

    def _end_lap(self, wants_another: bool) -> bool:
        self._skip_to(len(self._layers))
        self._next = 0
        return self._lender.any_sharer(wants_another)

    def _skip_to(self, place: int) -> None:
        while self._next < place:
            self._visit(lambda _: None)

    @torch.compiler.disable
    def _visit(self, function: WithWeights) -> Any:
        """Gathers the next layer's weights. The function runs in the caller's modes, and the gather in the region's."""
        layer = self._layers[self._next]
        is_inference, has_gradients = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
        loans, results, errors = self._loans[layer], [], []

        def body(gathered: Mapping[str, torch.Tensor], *tokens: torch.Tensor) -> tuple[torch.Tensor, ...]:
            weights = {at: loan.converted(gathered[loan.name]) for at, loan in loans.items()}
            ties = Ties(weights, self._note_used, *tokens)
            try:
                with torch.inference_mode(is_inference), torch.set_grad_enabled(has_gradients):
                    results.append(function(ties.operands))
            except Exception as error:  # the region may catch it and go on, so FSDP must end its call first
                errors.append(error)
            # Autograd runs the newest node first, so this one has FSDP gather before the layer's backward.
            return () if ties.token is None else (ties.token.clone(),)

        self._gathered, self._next = layer, self._next + 1
        tokens: Sequence[torch.Tensor] = () if self.token is None else (self.token,)
        with torch.inference_mode(False), torch.set_grad_enabled(bool(tokens)):
            tokens = self._lender.with_gathered([loan.name for loan in loans.values()], body, *tokens)
        self._gathered, self.token = None, next(iter(tokens), None)
        if errors:
            raise errors.pop()
        return results.pop()
