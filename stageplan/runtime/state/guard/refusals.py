"""The operations on shards that would silently have another effect than in one process.

None of them is repaired with a collective. The user's code may run on one rank only, as logging does, and would hang.
"""

import sys
import traceback
import warnings
from collections.abc import Collection

import torch
from torch.distributed.tensor import DTensor
from torch.nn.utils import clip_grad
from torch.optim import Optimizer

from stageplan.errors import InputError
from stageplan.runtime.state.guard.call import TorchCall, dtensors_in
from stageplan.runtime.state.guard.lineage import is_partial, is_split, is_split_twice, lineage_of
from stageplan.torch_internals import local, storage_id

_TO_NUMBERS = ("item", "tolist", "__float__", "__int__", "__complex__", "__index__")
_TO_TRUTH = ("__bool__", "is_nonzero")
_TAKEN_AS_NUMBERS = ("alpha", "value", "fill_value")
_AROUND_A_STEP = Optimizer.profile_hook_step(id).__code__
"""torch runs every optimizer's `step` in this. A flag from its hooks would stay set after a step that raises."""
_WHOLE_NORM = "parallel.clip_grad_norm_ clips by the whole model's norm, and returns it. To only read it, pass inf."


class Refusals:
    def __init__(self, trained: Collection[str], ranks: int, is_pipeline: bool) -> None:
        self._ranks, self._is_pipeline = ranks, is_pipeline
        self._unread = set(trained) if len(trained) > 1 else set()
        """The parameters of which no number has been read yet."""
        self._has_warned = False

    def before(self, call: TorchCall) -> None:
        _check_writes(call)
        numbers = dtensors_in([call.kwargs.get(key) for key in _TAKEN_AS_NUMBERS]) if call.kwargs else []
        if any(map(is_partial, call.tensors if call.name in (*_TO_NUMBERS, *_TO_TRUTH) else numbers)):
            raise InputError(
                "A sum, norm or test of a sharded parameter or gradient is that of this rank's shard alone, so it "
                "cannot become a Python value. Call .full_tensor() on it first, on every rank."
            )
        if self._ranks > 1 and call.is_random:
            raise InputError(
                f"{call.name} would give every shard of a parameter the same random numbers, or its copies other ones. "
                "Draw a whole plain tensor, from one seed on every rank, and use that: "
                "`p.data.copy_(DTensor.from_local(whole, p.device_mesh))`."
            )
        if call.name == "__reduce_ex__":
            self._check_saved(call.tensors[0])
        if self._is_pipeline and "norm" in call.name and _is_called_from(clip_grad.__file__):
            raise InputError(
                f"torch's clip_grad_norm_ and get_total_norm see only this rank's pipeline stage. {_WHOLE_NORM}"
            )
        if call.name in _TO_NUMBERS:
            self.on_read(call.tensors[0])

    def _check_saved(self, tensor: DTensor) -> None:
        if is_split(tensor) or is_partial(tensor) or lineage_of(tensor).order or (self._is_pipeline and tensor.ndim):
            raise InputError(
                "torch.save and pickle would keep only this rank's part of the parameters, their gradients or the "
                "optimizer's state. Call parallel.save_checkpoint(folder, optimizer, extra={...}) on every rank, "
                "with any shards of your own in extra, in a dict by their parameters' names."
            )

    def on_read(self, tensor: DTensor) -> None:
        """What Python then does with the number cannot be seen. One for each parameter looks like a total."""
        if self._is_pipeline and self._unread and tensor.ndim == 0 and tensor.is_floating_point():
            self._unread -= lineage_of(tensor).parameters
            if not self._unread:
                self._warn_of_total()

    def on_result(self, tensor: DTensor) -> None:
        if self._is_pipeline and tensor.ndim == 0 and len(lineage_of(tensor).parameters) > 1:
            if is_updating():
                raise InputError(
                    "This optimizer computes a number from several parameters, and would see only this rank's "
                    f"pipeline stage. Pin Layout(pp=1), or turn that off. {_WHOLE_NORM}"
                )
            self._warn_of_total()

    def _warn_of_total(self) -> None:
        """It may be meant, as when the user's code goes on to add up the stages' totals."""
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                "A total over parallel.parameters(), such as a norm added up by hand, covers only this rank's pipeline "
                f"stage. {_WHOLE_NORM}",
                stacklevel=5,
            )


def _check_writes(call: TorchCall) -> None:
    if call.name == "data=" and not (isinstance(call.args[1], DTensor) and shares_memory(*call.args)):
        raise InputError(
            "Assigning to .data has no effect on a DTensor, which parameters and their gradients are. Write into it "
            "instead: `tensor.data.copy_(...)`."
        )
    for tensor in call.written:
        is_across_shards = call.name == "__setitem__" and is_split(tensor) and not _is_writable(tensor, call.args[1])
        if is_across_shards or lineage_of(tensor).is_gathered_copy:
            raise InputError(
                "A slice across the shards of a parameter or gradient is a copy, so writing to it would have no "
                "effect. Use mul_ or masked_fill_ on the whole tensor, with "
                "`DTensor.from_local(mask, tensor.device_mesh)`."
            )


def _is_writable(tensor: DTensor, index: object) -> bool:
    is_basic = not any(
        isinstance(each, torch.Tensor | list) for each in (index if isinstance(index, tuple) else [index])
    )
    try:
        return is_basic and shares_memory(tensor.detach()[index], tensor)  # type: ignore[index,arg-type]
    except ValueError:
        if is_split_twice(tensor):
            return False
        raise


def shares_memory(one: DTensor, other: DTensor) -> bool:
    return storage_id(local(one)) == storage_id(local(other))


def is_updating() -> bool:
    """Whether this runs within an optimizer's step, as a signal handler may."""
    return any(frame.f_code is _AROUND_A_STEP for frame, _ in traceback.walk_stack(sys._getframe()))


def _is_called_from(filename: str) -> bool:
    return any(frame.f_code.co_filename == filename for frame, _ in traceback.walk_stack(sys._getframe()))
