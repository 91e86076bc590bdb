"""Grouped products: runs of rows, each times its own expert's matrix.

torch has one kernel for them all in bfloat16 on NVIDIA's recent GPUs. Elsewhere it loops over the experts, after
waiting for their sizes, and refuses some dtypes and widths. So there the loop is ours, with sizes that the host has.
"""

import itertools
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import torch

from stageplan.fused_kernels import has_grouped_kernel
from stageplan.torch_internals import GROUPED_MM


def has_one_kernel(stack: torch.Tensor) -> bool:
    is_aligned = stack.shape[1] % 8 == stack.shape[2] % 8 == 0 and (stack.is_contiguous() or stack.mT.is_contiguous())
    return has_grouped_kernel(stack.device) and is_aligned and stack.dtype == torch.bfloat16


class Groups:
    """How many rows each of the rank's experts has."""

    def __init__(self, counts: torch.Tensor, device: torch.device) -> None:
        """`counts` are on the host if it knows them."""
        self._counts, self._device = counts, device

    @cached_property
    def on_device(self) -> torch.Tensor:
        return self._counts.to(self._device, non_blocking=True)

    @cached_property
    def _ends(self) -> torch.Tensor:
        return self.on_device.cumsum(0, dtype=torch.int32)

    @cached_property
    def _sizes(self) -> Sequence[int]:
        return self._counts.tolist()

    def _runs(self) -> Iterator[tuple[int, slice]]:
        ends = itertools.accumulate(self._sizes)
        return ((at, slice(end - size, end)) for at, (size, end) in enumerate(zip(self._sizes, ends)) if size)

    def times(self, rows: torch.Tensor, stack: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        if has_one_kernel(stack):
            made = GROUPED_MM(rows.contiguous(), stack, self._ends)
            return made if out is None else out.copy_(made)
        out = rows.new_empty(len(rows), stack.shape[2]) if out is None else out
        for expert, run in self._runs():
            torch.mm(rows[run], stack[expert], out=out[run])
        return out

    def stack_gradient(
        self, rows: torch.Tensor, given: torch.Tensor, stack: torch.Tensor, total: torch.Tensor | None
    ) -> torch.Tensor:
        """Adds to `total`. The first is laid out like the stack, so that a transposed weight gets a contiguous one."""
        if not stack.is_contiguous():
            stack, total = stack.mT, None if total is None else total.mT
            return self._stack_gradient(given, rows, stack, total).mT
        return self._stack_gradient(rows, given, stack, total)

    def _stack_gradient(self, left: torch.Tensor, right: torch.Tensor, stack: torch.Tensor, total: Any) -> torch.Tensor:
        if has_one_kernel(stack):
            made = GROUPED_MM(left.contiguous().T, right.contiguous(), self._ends)
            return made if total is None else total.add_(made)
        is_first, total = total is None, stack.new_empty(stack.shape) if total is None else total
        for expert, run in self._runs():
            total[expert].addmm_(left[run].T, right[run], beta=0 if is_first else 1)
        for expert in (at for at, size in enumerate(self._sizes) if is_first and not size):
            total[expert].zero_()
        return total


@torch.library.custom_op("stageplan::grouped_mm", mutates_args=())
def grouped_mm(rows: torch.Tensor, stack: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """Is traced in place of torch's, which runs in other dtypes than bfloat16 but cannot be traced in them."""
    return _between(ends).times(rows, stack, rows.new_zeros(len(rows), stack.shape[2]))


def _between(ends: torch.Tensor) -> Groups:
    return Groups(ends.diff(prepend=ends.new_zeros(1)), ends.device)


@torch.library.custom_op("stageplan::grouped_mm_backward", mutates_args=())
def _stack_gradient(rows: torch.Tensor, given: torch.Tensor, stack: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    return _between(ends).stack_gradient(rows, given, stack, None).contiguous()


def _differentiate(ctx: Any, given: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, None]:
    rows, stack, ends = ctx.saved_tensors
    return grouped_mm(given, stack.mT, ends), _stack_gradient(rows, given, stack, ends), None


grouped_mm.register_fake(lambda rows, stack, ends: rows.new_empty(rows.shape[0], stack.shape[2]))
grouped_mm.register_autograd(_differentiate, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
_stack_gradient.register_fake(lambda rows, given, stack, ends: stack.new_empty(stack.shape))
