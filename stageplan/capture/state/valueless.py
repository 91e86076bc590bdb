"""What stands in the place of a tensor that a forward pass has stored."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from stageplan.errors import CaptureError
from stageplan.torch_internals import name_of_call, pytree, storageless_tensor, unobserved

_READS_OF_KIND = frozenset(
    {"dtype", "device", "is_cpu", "is_cuda", "is_meta", "layout", "ndim", "dim", "requires_grad"}
)
_READS_OF_SHAPE = frozenset({"shape", "size", "numel", "__len__"})


class Valueless(torch.Tensor):
    """A step does not hand back its values, so any use of them raises."""

    __slots__ = ("is_static", "path", "was_used", "why")
    path: str
    why: str | None
    """It has no values, unless that is because it was stored."""
    was_used: bool
    """The user's code may have caught the error."""
    is_static: bool
    """Whether its shape is the same for every batch."""

    @classmethod
    def like(cls, tensor: torch.Tensor | None, path: str, why: str | None = None) -> "Valueless":
        shape = tensor.shape if tensor is not None else ()
        is_static = tensor is not None and all(type(size) is int for size in shape)
        kind = {} if tensor is None else {"dtype": tensor.dtype, "device": tensor.device}
        made: Any = storageless_tensor(cls, False, tuple(shape) if is_static else (0,) * len(shape), **kind)
        made.path, made.is_static, made.why, made.was_used = path, is_static, why, False
        return made

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        own = next(leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, Valueless))
        name = name_of_call(func)
        if name == "detach":
            return own
        if name not in _READS_OF_KIND and not (own.is_static and name in _READS_OF_SHAPE):
            own.refuse()
        with unobserved():
            return func(*args, **(kwargs or {}))

    __torch_dispatch__ = __torch_function__  # type: ignore[assignment]

    def refuse(self) -> NoReturn:
        self.was_used = True
        if self.why:
            raise CaptureError(f"{self.path} has no value, since {self.why}")
        raise CaptureError(
            f"The forward pass has stored a tensor in {self.path}, and such a tensor keeps no values after its call. "
            "To log it, return it from loss_fn as a metric, or from the model for predict(). To use it in the next "
            "call, copy it to a buffer."
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<the tensor without values in {self.path}>"

    def __deepcopy__(self, copies: object) -> "Valueless":
        return self
