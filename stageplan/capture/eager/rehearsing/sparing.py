"""Runs a region's Python on made-up values without the time and memory that it would take, and counts its work.

Small tensors are real, so that the Python can read them. A large one is *hollow*: one number, expanded to its shape.
The result of a large product is drawn at random. What follows from the batch alone is computed, unless it is huge.
"""

import itertools
import math
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

from stageplan.capture.eager.callees import Unfit
from stageplan.ir import aten
from stageplan.ir.work import Kernels
from stageplan.limits import MOST_REHEARSED_CALLS
from stageplan.torch_internals import (
    CPU_FLASH,
    CPU_FLASH_BACKWARD,
    FakeTensor,
    TorchDispatchMode,
    pytree,
    schema_of,
    storage_id,
)

_LARGE, _HUGE = 2**19, 2**26
"""In elements."""
_MOST_FLOPS = 2**27
_PRODUCTS_IN_ATTENTION = {CPU_FLASH: 2, CPU_FLASH_BACKWARD: 5}
"""torch has no formula for these."""


def made_up(shape: Sequence[int], dtype: torch.dtype, is_weight: bool = False, may_be_hollow: bool = False) -> Any:
    """On the CPU, and the same in every process. Integers are 0, and a weight keeps its product's entries near 1."""
    if may_be_hollow and math.prod(shape) > _LARGE:
        return torch.full((), 0.01, device="cpu").to(dtype).expand(shape)
    if not (dtype.is_floating_point or dtype.is_complex):
        return torch.zeros(shape, dtype=dtype, device="cpu")
    generator = torch.Generator().manual_seed(math.prod(shape))
    uniform = torch.rand(shape, generator=generator, device="cpu", dtype=torch.float32)
    if len(shape) < 2:  # a scale, a variance or a bias
        return (uniform + 0.5).to(dtype)
    return ((4 * uniform - 2) / (math.prod(shape[1:]) ** 0.5 if is_weight else 1)).to(dtype)


class Sparing(TorchDispatchMode):
    def __init__(self, originals: Iterable[torch.Tensor], plain: Mapping[str, torch.Tensor]) -> None:
        """The Python must not reach the model's `originals` of its parameters, nor write to its `plain` tensors."""
        super().__init__()
        self._originals, self._plain = set(originals), {storage_id(tensor): path for path, tensor in plain.items()}
        self.unreal: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        """Those that follow from made-up values."""
        self.read: set[int] = set()
        self.written: set[int] = set()
        """These two have storages' ids."""
        self._calls = itertools.count(1)
        self.has_batch_norm = False
        self.start_counting()

    def start_counting(self) -> None:
        self.read, self.written = set(), set()
        self.operands: set[int] = set()
        """The ids of the tensors themselves."""
        self.dispatches = 0
        """With the views."""
        self._kernels: dict[tuple[bool, bool], Kernels] = {}

    @property
    def kernels(self) -> list[Kernels]:
        """Attention, other products and the rest stand apart, since each is bound by something else."""
        return list(self._kernels.values()) or [Kernels()]

    def made_up(self, shape: Sequence[int], dtype: torch.dtype, is_weight: bool = False) -> torch.Tensor:
        tensor = made_up(shape, dtype, is_weight, may_be_hollow=True)
        self.unreal.add(tensor.untyped_storage())
        return tensor

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = _tensors((args, kwargs))
        if next(self._calls) > MOST_REHEARSED_CALLS:
            raise Unfit(f"it runs over {MOST_REHEARSED_CALLS:,} operators, which is stageplan's limit.")
        if any(isinstance(tensor, FakeTensor) or tensor in self._originals for tensor in given):
            raise Unfit("it reaches a weight or a result of the model other than through its arguments.")
        if schema_of(func).is_mutable and given and (path := self._plain.get(storage_id(given[0]))):
            raise Unfit(f"it changes {path} in place. Register that tensor as a buffer of the model.")
        self.read.update(map(storage_id, given))
        self.operands.update(map(id, given))
        self.dispatches += 1
        if func is aten.as_strided.default and is_hollow(args[0]):
            return args[0][(0,) * args[0].ndim].expand(args[1])
        if func.is_view:
            return func(*args, **(kwargs or {}))

        args, kwargs = pytree.tree_map_only(torch.Tensor, lambda t: t.cpu() if t.is_cuda else t, (args, kwargs or {}))
        is_unreal = any(tensor.untyped_storage() in self.unreal for tensor in given)
        result = self._result(func, args, kwargs, is_unreal)
        results = _tensors(result)
        if is_unreal:
            self.unreal.update(tensor.untyped_storage() for tensor in results)
        if schema_of(func).is_mutable:
            self.written.update(map(storage_id, results))
        self.has_batch_norm |= func is aten.native_batch_norm.default and args[5] and args[0].shape[0] > 1
        moved_bytes = sum(tensor.nbytes for tensor in (*given, *results))
        flops, is_attention = _flops(func, args, kwargs, result), func in _PRODUCTS_IN_ATTENTION
        so_far = self._kernels.get(kind := (flops > 0, is_attention), Kernels(0))
        self._kernels[kind] = Kernels(
            so_far.launches + 1,
            so_far.flops + flops,
            so_far.moved_bytes + moved_bytes,
            attention="masked" if is_attention else None,
        )
        return result

    def _result(self, func: Any, args: Any, kwargs: Any, is_unreal: bool) -> Any:
        given = _tensors((args, kwargs))
        if given and math.prod(tensor.numel() for tensor in given) <= _LARGE:
            return func(*args, **kwargs)
        try:
            on_meta = pytree.tree_map_only(torch.Tensor, lambda t: torch.empty_like(t, device="meta"), (args, kwargs))
            forms = func(*on_meta[0], **on_meta[1] | ({"device": "meta"} if "device" in kwargs else {}))
        except Exception:  # it needs the values, or it fails and will say why
            return func(*args, **kwargs)

        if schema_of(func).is_mutable:
            written = kwargs.get("out", args[0])
            return written if isinstance(written, torch.Tensor) and is_hollow(written) else func(*args, **kwargs)
        largest = max((form.numel() for form in _tensors(forms)), default=0)
        has_floats = any(form.is_floating_point() for form in _tensors(forms))
        is_dear = is_unreal and has_floats and (largest > _LARGE or _flops(func, args, kwargs, forms) > _MOST_FLOPS)
        if is_dear or (largest and max([largest, *(tensor.numel() for tensor in given)]) > _HUGE):
            return pytree.tree_map_only(torch.Tensor, self._like, forms)
        return func(*args, **kwargs)

    def _like(self, form: torch.Tensor) -> torch.Tensor:
        tensor = self.made_up(form.shape, form.dtype)
        if is_hollow(tensor):
            return tensor
        self.unreal.add((strided := torch.empty_like(form, device="cpu")).untyped_storage())
        return strided.copy_(tensor)


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def is_hollow(tensor: torch.Tensor) -> bool:
    return tensor.numel() > 1 and not any(stride for stride, size in zip(tensor.stride(), tensor.shape) if size > 1)


def _flops(func: Any, args: Any, kwargs: Any, result: Any) -> float:
    if func in _PRODUCTS_IN_ATTENTION:
        query, key = args[:2] if func is CPU_FLASH else args[1:3]
        return 2 * _PRODUCTS_IN_ATTENTION[func] * query.numel() * key.shape[-2]
    formula = flop_registry.get(func.overloadpacket)
    return formula(*args, **kwargs, out_val=result) if formula else 0
