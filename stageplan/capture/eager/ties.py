"""Ties a region's results to all its trained operands, whichever of them its Python uses.

Ranks may take different branches. Each must still give FSDP a gradient for every weight, send one to the stage before,
and join the collectives of the backward. So what is unused gets zeros, and a note is kept of what was used.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from stageplan.modules import copy_attributes


class Ties:
    def __init__(self, operands: Sequence[torch.Tensor], note_used: Callable[[list[int]], object]) -> None:
        """During backward, `note_used` is given the positions of the operands that have got a gradient."""
        self.operands, self._token = list(operands), None
        """What the Python must be given in their place."""
        trained = [at for at, tensor in enumerate(operands) if tensor.requires_grad and torch.is_grad_enabled()]
        if trained:
            self._token, *tied = _Enter.apply(trained, note_used, *map(operands.__getitem__, trained))
            for at, tensor in zip(trained, tied):
                copy_attributes(operands[at], tensor)
                self.operands[at] = tensor

    def tied(self, result: torch.Tensor) -> torch.Tensor:
        can_have_gradient = result.is_floating_point() or result.is_complex()
        return _Leave.apply(result, self._token) if self._token is not None and can_have_gradient else result


class _Enter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, positions: list[int], note_used: Any, *operands: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.positions, ctx.note_used = positions, note_used
        ctx.forms = [{"size": each.shape, "dtype": each.dtype, "device": each.device} for each in operands]
        return operands[0].new_empty(0), *(operand.detach() for operand in operands)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        _, *gradients = gradients  # type: ignore[assignment]
        ctx.note_used([at for at, gradient in zip(ctx.positions, gradients) if gradient is not None])
        return None, None, *(torch.zeros(**form) if g is None else g for form, g in zip(ctx.forms, gradients))


class _Leave(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: torch.Tensor, token: torch.Tensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        return result.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, None]:
        return gradients[0], None
