"""Catches the uses of a DTensor that silently do something else than they would with a plain tensor.

While the user's loop runs, the rank's parameters are of a subclass that looks at each call, and so is all that comes of
them: their gradients, views and copies. During stageplan's own calls and torch's optimizers they are plain DTensors.
"""

import contextlib
import sys
import traceback
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch.distributed.tensor import DTensor
from torch.nn.utils import clip_grad

from stageplan.errors import InputError
from stageplan.torch_internals import accepted_by_foreach, is_view_of, pytree, shard_storage_id, unobserved

_TO_NUMBERS = ("item", "tolist", "__float__", "__int__", "__bool__", "__index__")
_IN_PLACE_OPERATORS = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__", "__ipow__")
_IS_GATHERED_COPY = "is_gathered_copy"


class Guard:
    def __init__(self, parameters: Collection[DTensor], is_pipeline: bool) -> None:
        self._parameters, self._is_on = parameters, False
        self._others: Mapping[DTensor, type[DTensor]] = {}
        self._kind = type("DTensor", (_Guarded,), {"__slots__": (), "is_pipeline": is_pipeline, "warned_of": set()})
        self._accepted = contextlib.ExitStack()
        self._accepted.enter_context(accepted_by_foreach(self._kind))

    def switch(self, is_on: bool, others: Mapping[DTensor, type[DTensor]] | None = None) -> None:
        """A gradient is guarded when it is read from its parameter. The `others` get a class of their own."""
        earlier, self._is_on, self._others = self._others, is_on, others or {}
        for parameter in self._parameters:
            parameter.__class__ = DTensor
            if (earlier or not is_on) and isinstance(gradient := parameter.grad, DTensor):
                gradient.__class__ = DTensor
            parameter.__class__ = self._others.get(parameter, self._kind if is_on else DTensor)

    @contextlib.contextmanager
    def lifted(self) -> Iterator[None]:
        before = self._is_on, self._others
        self.switch(False)
        try:
            yield
        finally:
            self.switch(*before)

    def close(self) -> None:
        self.switch(False)
        self._accepted.close()


class _Guarded(DTensor):
    __slots__ = ()
    is_pipeline: ClassVar[bool]
    warned_of: ClassVar[set[str]]

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("__get__", "__set__") and (attribute := getattr(func, "__self__").__name__) == "grad":  # noqa: B009
            with unobserved():  # `zero_grad` comes here twice for each parameter, so this way is short
                gradient = func(*args)
            if type(gradient) is DTensor:
                gradient.__class__ = cls
            return gradient
        first: Any = args[0] if args and isinstance(args[0], DTensor) else None
        with as_plain_dtensors((args, kwargs), _Guarded) as given:
            if first is not None:
                _check_write(f"{attribute}=" if name == "__set__" else name, first, args[1:])
            cls._check_read(name, first)
            result = func(*args, **(kwargs or {}))
            for made in pytree.tree_leaves(result):
                if type(made) is DTensor and made not in given:
                    if first is not None and _is_gathered_copy(made, first):
                        vars(made)[_IS_GATHERED_COPY] = True
                    made.__class__ = cls
            return result

    @classmethod
    def _check_read(cls, name: str, tensor: DTensor | None) -> None:
        if name in _TO_NUMBERS and tensor is not None and _has_placement(tensor, lambda each: each.is_partial()):
            cls._warn_once(
                "A sum, norm or test of a sharded parameter or gradient was turned into a Python value, which is that "
                "of this rank's shard alone. Call .full_tensor() on it first, on every rank."
            )
        if cls.is_pipeline and "norm" in name and _is_called_from(clip_grad.__file__):
            cls._warn_once(
                "torch's clip_grad_norm_ sees only this rank's pipeline stage, so each stage is clipped by another "
                "norm than the model's. Use parallel.clip_grad_norm_(max_norm)."
            )

    @classmethod
    def _warn_once(cls, message: str) -> None:
        if message not in cls.warned_of:
            cls.warned_of.add(message)
            warnings.warn(message, stacklevel=4)


@contextlib.contextmanager
def as_plain_dtensors(arguments: object, subclass: type[DTensor]) -> Iterator[Collection[DTensor]]:
    """For a while, the arguments of that subclass are plain DTensors. Yields them."""
    kinds = {leaf: type(leaf) for leaf in pytree.tree_leaves(arguments) if isinstance(leaf, subclass)}
    for tensor in kinds:
        tensor.__class__ = DTensor
    try:
        yield kinds
    finally:
        for tensor, kind in kinds.items():
            tensor.__class__ = kind


def _check_write(name: str, tensor: DTensor, others: Sequence[Any]) -> None:
    if name == "data=" and not (isinstance(others[0], DTensor) and _shares_memory(others[0], tensor)):
        raise InputError(
            "Assigning to .data has no effect on a DTensor, which parameters and their gradients are. Write into it "
            "instead: `tensor.data.copy_(...)`."
        )
    is_in_place = name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith(("__", "requires_grad_")))
    is_lost = is_in_place and _IS_GATHERED_COPY in vars(tensor)
    if is_lost or (name == "__setitem__" and is_split(tensor) and not _is_writable(tensor, others[0])):
        raise InputError(
            "A slice across the shards of a parameter or gradient is a copy, so writing to it would have no effect. "
            "Use mul_ or masked_fill_ on the whole tensor, with `DTensor.from_local(mask, tensor.device_mesh)`."
        )


def _is_writable(tensor: DTensor, index: object) -> bool:
    is_basic = not any(
        isinstance(each, torch.Tensor | list) for each in (index if isinstance(index, tuple) else [index])
    )
    return is_basic and _shares_memory(tensor.detach()[index], tensor)  # type: ignore[index,arg-type]


def _is_gathered_copy(made: DTensor, source: DTensor) -> bool:
    """It looks like a view of the user's tensor, but DTensor had to gather that first."""
    return _IS_GATHERED_COPY in vars(source) if _shares_memory(made, source) else is_view_of(made, source)


def _shares_memory(one: DTensor, other: DTensor) -> bool:
    return shard_storage_id(one) == shard_storage_id(other)


def is_split(tensor: DTensor) -> bool:
    return _has_placement(tensor, lambda each: not each.is_replicate() and not each.is_partial())


def _has_placement(tensor: DTensor, is_wanted: Callable[[Any], bool]) -> bool:
    return any(is_wanted(each) and ranks > 1 for each, ranks in zip(tensor.placements, tensor.device_mesh.shape))


def _is_called_from(filename: str) -> bool:
    return any(frame.f_code.co_filename == filename for frame, _ in traceback.walk_stack(sys._getframe()))
