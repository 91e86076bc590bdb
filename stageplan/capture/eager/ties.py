"""Ties a region's results to all its trained operands, whichever of them its Python uses.

Ranks may take different branches. Each must still give FSDP a gradient for every weight, send one to the stage before,
and join the collectives of the backward. So what is unused gets zeros, and a note is kept of what was used.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from stageplan.modules import copy_attributes

NoteUsed = Callable[[list[int]], object]
"""During backward, it is given the positions of the operands that have got a gradient."""


class Ties:
    def __init__(
        self, operands: Mapping[int, torch.Tensor], note_used: NoteUsed, earlier: torch.Tensor | None = None
    ) -> None:
        """The operands are by position. Backward goes on to an `earlier` token."""
        self.operands = dict(operands)
        """What the Python must be given in their place."""
        self.token: torch.Tensor | None = None
        """An empty tensor from which backward reaches them all, if there is a backward."""
        trained = [at for at, tensor in operands.items() if tensor.requires_grad]
        if torch.is_grad_enabled() and (trained or earlier is not None):
            earlier = operands[trained[0]].new_empty(0) if earlier is None else earlier
            self.token, *tied = _Enter.apply(trained, note_used, earlier, *map(operands.__getitem__, trained))
            for at, tensor in zip(trained, tied):
                copy_attributes(operands[at], tensor)
                self.operands[at] = tensor


def tied(result: torch.Tensor, token: torch.Tensor | None) -> torch.Tensor:
    can_have_gradient = result.is_floating_point() or result.is_complex()
    return _Leave.apply(result, token) if token is not None and can_have_gradient else result.detach()


class _Enter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, positions: list[int], note_used: Any, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """The first of the tensors is a token."""
        ctx.set_materialize_grads(False)
        ctx.positions, ctx.note_used = positions, note_used
        ctx.forms = [{"size": each.shape, "dtype": each.dtype, "device": each.device} for each in tensors]
        return tuple(tensor.detach() for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        ctx.note_used([at for at, gradient in zip(ctx.positions, gradients[1:]) if gradient is not None])
        return None, None, *(torch.zeros(**form) if g is None else g for form, g in zip(ctx.forms, gradients))


class _Leave(torch.autograd.Function):
    """It saves and reads the token. So a recomputed block runs the whole region again, first and on all ranks."""

    @staticmethod
    def forward(ctx: Any, result: torch.Tensor, token: torch.Tensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(token)
        return result.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, torch.Tensor]:
        return gradients[0], torch.zeros_like(ctx.saved_tensors[0])
