"""Keeps what the blocks save for backward in the host's memory.

A block's tensors leave while the next block runs, and come back during that one's backward. The copies have a stream
of their own, and the host waits for none of them.
"""

import contextlib
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from stageplan.torch_internals import storage_id


class _Memory:
    """All of one storage, whose views may be saved several times. It lives as long as autograd holds any of them."""

    def __init__(self, tensor: torch.Tensor) -> None:
        length = tensor.untyped_storage().nbytes() // tensor.element_size()
        self.on_device: torch.Tensor | None = tensor.detach().as_strided((length,), (1,), 0)
        self.on_host: torch.Tensor | None = None


class _Block:
    def __init__(self, before: "_Block | None") -> None:
        self.before, self.is_wanted, self.is_coming = before, False, False
        self.memories = weakref.WeakValueDictionary[object, _Memory]()
        self.copied: Any = None
        """The event after its latest copies."""


class _Saved(NamedTuple):
    block: _Block
    memory: _Memory
    view: tuple[torch.Size, tuple[int, ...], int]


class Offloader:
    """For all of a rank's stages."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._module = device, torch.get_device_module(device)
        self._stream = self._module.Stream()
        self._latest: _Block | None = None
        """Its tensors are on their way to the host, and still on the device."""

    @contextlib.contextmanager
    def saving(self, staying: Iterable[torch.Tensor], follows: bool) -> Iterator[None]:
        """Around a block. Unless it is a stage's first, it `follows` the latest. Weights are among the `staying`."""
        block, stay = _Block(self._latest if follows else None), set(map(storage_id, staying))

        def pack(tensor: torch.Tensor) -> torch.Tensor | _Saved:
            is_plain = tensor.layout == torch.strided and not (tensor.is_conj() or tensor.is_neg())
            if not is_plain or tensor.device != self._device or not tensor.numel() or storage_id(tensor) in stay:
                return tensor.detach()
            memory = block.memories.setdefault((storage_id(tensor), tensor.dtype), _Memory(tensor))
            return _Saved(block, memory, (tensor.shape, tensor.stride(), int(tensor.storage_offset())))

        with torch.autograd.graph.saved_tensors_hooks(pack, self._unpack):
            yield
        self._free_latest()
        with self._copying(block):
            for memory in block.memories.values():
                # FSDP has freed the weights that an eager region had on loan, and will gather them there again.
                if (flat := memory.on_device) is not None and flat.untyped_storage().nbytes():
                    memory.on_host = torch.empty(len(flat), dtype=flat.dtype, device="cpu", pin_memory=flat.is_cuda)
                    self._copy(flat, memory.on_host)
        self._latest = block

    def _free_latest(self) -> None:
        if (block := self._latest) and not block.is_wanted:
            self._module.current_stream().wait_event(block.copied)
            for memory in block.memories.values():
                memory.on_device = memory.on_device if memory.on_host is None else None

    def _fetch(self, block: _Block) -> None:
        block.is_wanted = True
        pairs = []
        for memory in block.memories.values():
            if memory.on_device is None and (flat := memory.on_host) is not None:
                memory.on_device, memory.on_host = torch.empty_like(flat, device=self._device), None
                pairs.append((flat, memory.on_device))
        if pairs:
            with self._copying(block):
                for pair in pairs:
                    self._copy(*pair)
            block.is_coming = True

    def _unpack(self, saved: torch.Tensor | _Saved) -> torch.Tensor:
        if not isinstance(saved, _Saved):
            return saved
        block = saved.block
        if not block.is_wanted:
            self._fetch(block)
        if block.is_coming:
            self._module.current_stream().wait_event(block.copied)
            block.is_coming = False
        if block.before and not block.before.is_wanted:
            self._free_latest()
            self._fetch(block.before)
        assert saved.memory.on_device is not None
        return saved.memory.on_device.as_strided(*saved.view)

    @contextlib.contextmanager
    def _copying(self, block: _Block) -> Iterator[None]:
        self._stream.wait_stream(self._module.current_stream())
        with self._module.stream(self._stream):
            yield
        block.copied = self._stream.record_event()

    def _copy(self, source: torch.Tensor, target: torch.Tensor) -> None:
        target.copy_(source, non_blocking=True)
        for tensor in (source, target):
            if tensor.is_cuda:  # autograd may drop it before the copy has run
                tensor.record_stream(self._stream)
