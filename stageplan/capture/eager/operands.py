"""What one run of a region is given, and how its results are joined to that for backward."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from stageplan.capture.eager.layers.calls import Arguments, Around
from stageplan.capture.eager.layers.lending import Laps, LentLayer, Loan, Ungathered, converted
from stageplan.capture.eager.state import OwnState
from stageplan.capture.eager.ties import NoteUsed, Ties, tied
from stageplan.capture.eager.weights import Slots, in_their_slots
from stageplan.capture.state.trees import filled, leaves_of
from stageplan.modules import copy_attributes
from stageplan.sharding.collectives import Axis, Conversion
from stageplan.sharding.types import Move
from stageplan.torch_internals import storage_id


class Operands:
    """From the operator's arguments, of which `weights` may have a `Loan` in the place of a tensor.

    With an `axis`, whose ranks each have a part of the results' gradients, the backward gets their sum.
    If the caller gives `laps` for the loans, it finishes them too, and there is no backward.
    """

    def __init__(
        self, args: Mapping[str, Any], slots: Sequence[Slots], layers: Sequence[LentLayer], note_used: NoteUsed
    ) -> None:
        self._axis = args["axis"] if isinstance(args.get("axis"), Axis) else None
        self._slots, self._count, self._laps = slots, len(args["tensors"]), args.get("laps")
        on_one_rank = functools.partial(self._on_axis, Move.KEEP_ON_ONE_RANK)
        given = [converted(on_one_rank, each) if self._axis else each for each in (*args["tensors"], *args["weights"])]
        loans = {at: each for at, each in enumerate(given) if isinstance(each, Loan)}
        self._has_own_laps = bool(loans) and not self._laps

        trained = [loan for loan in loans.values() if loan.shard.requires_grad and self._has_own_laps]
        start = torch.empty(0, device=trained[0].lender.device, requires_grad=True) if trained else None
        self._ties = Ties({at: each for at, each in enumerate(given) if at not in loans}, note_used, start)
        if self._has_own_laps:
            self._laps = Laps(layers, loans, self._ties.token, note_used)
        own = [Ungathered.of(loans[at]) if at in loans else self._ties.operands[at] for at in range(len(given))]
        self.tensors, self.weights = own[: self._count], list(zip(slots, own[self._count :]))
        self.device = own[0].device if own else torch.device("cpu")

    def gathering(self, state: OwnState) -> list[Around]:
        """What must come around the layers' calls."""
        return [functools.partial(self._with_gathered, self._laps, state)] if self._laps else []

    def _with_gathered(
        self, laps: Laps, state: OwnState, layer: nn.Module, function: Callable[..., Any], arguments: Arguments
    ) -> Any:
        def with_weights(weights: Mapping[int, torch.Tensor]) -> Any:
            slotted = [(self._slots[at - self._count], weight) for at, weight in weights.items()]
            with state.using([*weights.values()]), in_their_slots(slotted, lambda held: type(held) is Ungathered):
                return _outliving(function(*arguments[0], **arguments[1]), weights.values())

        return laps.call(layer, with_weights) if laps.gathers(layer) else function(*arguments[0], **arguments[1])

    def finish(self) -> None:
        """After the run."""
        if self._laps and self._has_own_laps:
            self._laps.finish()

    def tied(self, result: torch.Tensor) -> torch.Tensor:
        return self._on_axis(Move.ALL_REDUCE, tied(result, (self._laps or self._ties).token))

    def _on_axis(self, backward: Move, tensor: torch.Tensor) -> torch.Tensor:
        if self._axis is None or not tensor.requires_grad:
            return tensor
        copy_attributes(tensor, result := Conversion.of((Move.NOTHING, backward), self._axis, None, None)(tensor))
        return result


def _outliving(result: Any, weights: Iterable[torch.Tensor]) -> Any:
    """With copies of any views of the weights, which are about to be freed."""
    freed = set(map(storage_id, weights))
    tensors = ((path, leaf) for path, leaf in leaves_of(result).items() if type(leaf) in (torch.Tensor, nn.Parameter))
    views = {path: tensor for path, tensor in tensors if storage_id(tensor) in freed}
    return filled(result, {path: view.clone() for path, view in views.items()}) if views else result
