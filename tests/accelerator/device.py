"""A pretend accelerator. Its tensors compute on the CPU, but obey CUDA's rules on devices, and it notes every wait.

Registering it cannot be undone, so only the process of the `accelerator` fixture does that.
"""

import contextlib
import functools
import traceback
import weakref
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils import _pytree as pytree
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

from stageplan.torch_internals import fake_backend, run_own_kernel

aten = torch.ops.aten

NAME = "pretend"
_CPU = torch.device("cpu")
_COPIES = (aten.copy_, aten._to_copy)
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
_NOT_CALLERS = (str(Path(torch.__file__).parent), __file__)
_listeners, _meters = [], []
_storages = weakref.WeakSet()


@contextlib.contextmanager
def host_waits():
    """Yields a list that gains a line each time that the host waits for the device."""
    _listeners.append(waits := [])
    try:
        yield waits
    finally:
        _listeners.pop()


@contextlib.contextmanager
def bytes_in_use():
    """Yields a list that gains the bytes of all the device's tensors whenever one is made."""
    _meters.append(readings := [])
    try:
        yield readings
    finally:
        _meters.pop()


def _wait(reason):
    for waits in _listeners:
        caller = next(f for f in reversed(traceback.extract_stack()) if not f.filename.startswith(_NOT_CALLERS))
        waits.append(f"{reason} at {caller.filename}:{caller.lineno}")


class OnDevice(torch.Tensor):
    """`contents` is the CPU tensor behind it, with the same strides. Views share memory through that."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, contents):
        layout = contents.shape, contents.stride(), contents.storage_offset()
        tensor = cls._make_wrapper_subclass(cls, *layout, dtype=contents.dtype, device=torch.device(NAME, 0))
        tensor.contents = contents
        _storages.add(contents.untyped_storage())
        for readings in _meters:
            readings.append(sum(storage.nbytes() for storage in _storages))
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return _run(operator, *args, **kwargs or {}) if types == (cls,) else NotImplemented

    def untyped_storage(self):
        return self.contents.untyped_storage()

    def data_ptr(self):
        return self.contents.data_ptr()

    def tolist(self):
        return self.cpu().tolist()

    def __repr__(self):
        return f"OnDevice({self.contents})"

    def _set_data(self, other):
        torch.Tensor.data.__set__(self, other)
        self.contents = other.contents

    data = property(torch.Tensor.data.__get__, _set_data)


def _run(operator, *args, **kwargs):
    if operator is aten.record_stream.default:
        return None
    if operator.namespace == "stageplan":
        return run_own_kernel(operator, *args, **kwargs)
    if operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
        return operator.decompose(*args, **kwargs)  # inside a region's kernel, autograd has not done so
    leaves, structure = pytree.tree_flatten((args, kwargs))
    _check_devices(operator, args, [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)])
    if reason := _reason_to_wait(operator, args, kwargs):
        _wait(reason)
    plain = [leaf.contents if isinstance(leaf, OnDevice) else _CPU if _is_ours(leaf) else leaf for leaf in leaves]
    plain_args, plain_kwargs = pytree.tree_unflatten(plain, structure)
    result = operator(*plain_args, **plain_kwargs)
    if kwargs.get("device") and not _is_ours(kwargs["device"]):
        return result
    given = {id(contents): leaf for contents, leaf in zip(plain, leaves) if isinstance(leaf, torch.Tensor)}
    return pytree.tree_map_only(
        torch.Tensor, lambda t: _in_step(given[id(t)]) if id(t) in given else OnDevice(t), result
    )


def _is_ours(leaf):
    return isinstance(leaf, torch.device) and leaf.type == NAME


def _in_step(tensor):
    """An operator in place may have changed the shape, as `arange` does to its `out`."""
    contents = getattr(tensor, "contents", tensor)
    if (tensor.shape, tensor.stride()) != (contents.shape, contents.stride()):
        tensor.data = OnDevice(contents)
    return tensor


def _check_devices(operator, args, tensors):
    """As in CUDA, a CPU tensor may be copied, may be an index, and may be read if it has no dimensions."""
    if operator.overloadpacket in _COPIES:
        return
    if operator.overloadpacket in _INDEXING and not args[0].is_cpu:
        tensors = [args[0], *args[2:3]]
    is_result_on_host = operator._schema.is_mutable and isinstance(args[0], torch.Tensor) and args[0].is_cpu
    if is_result_on_host or any(tensor.is_cpu and tensor.ndim for tensor in tensors):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {operator} got {NAME} and cpu.")


def _reason_to_wait(operator, args, kwargs):
    kind = operator.overloadpacket
    if kind in _COPIES:
        source, target = (args[1], args[0].device) if kind is aten.copy_ else (args[0], kwargs.get("device"))
        is_blocking = not (kwargs.get("non_blocking") or any(args[2:]))
        if target == _CPU:
            return "a copy to the host" if is_blocking else None
        return "a blocking copy to the device" if source.is_cpu and is_blocking else None
    if kind in _INDEXING:
        indices = [index for index in args[1] if index is not None]
        if any(index.is_cpu and index.ndim for index in indices):
            return "an index on the host"
        return "a mask as an index" if any(index.dtype == torch.bool for index in indices) else None
    reads_values = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.intersection(operator.tags)
    return str(operator) if reads_values and kwargs.get("output_size") is None else None


class Event:
    """All work is done at once, so there is never any to wait for."""

    def __init__(self, *args, **kwargs):
        pass

    def record(self, stream=None):
        pass

    def wait(self, stream=None):
        pass

    def query(self):
        return True

    def synchronize(self):
        _wait("synchronize")


class Stream(Event):
    stream_id = device_index = 0
    device_type = int(torch._C._autograd.DeviceType.PrivateUse1)

    def is_capturing(self):
        return False

    def wait_stream(self, stream):
        pass

    def wait_event(self, event):
        pass

    def record_event(self, event=None):
        return event or Event()


class _Module(_DummyBackendModule):
    """What `torch.get_device_module` gives."""

    Event, Stream = Event, Stream

    def __init__(self):
        self._stream = Stream()

    def current_stream(self, device=None):
        return self._stream

    def stream(self, stream):
        return contextlib.nullcontext()

    def device(self, device):
        return contextlib.nullcontext()

    def set_device(self, device):
        pass

    def synchronize(self, device=None):
        _wait("synchronize")

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]


@functools.cache
def register():
    """The kernels last as long as the result, which the cache keeps."""
    _setup_privateuseone_for_python_backend(NAME, module := _Module())
    # These do not ask a module that is written in Python.
    torch.accelerator.current_stream, torch.accelerator.synchronize = module.current_stream, module.synchronize
    kernels = torch.library.Library("aten", "IMPL")
    for factory in (aten.empty.memory_format, aten.empty_strided.default):  # every other factory begins with one
        kernels.impl(factory, functools.partial(_run, factory), "PrivateUse1")
    torch._C._set_only_lift_cpu_tensors(True)  # or `torch.tensor(..., device=)` would copy unseen
    torch.autograd.set_multithreading_enabled(False)  # the setting above holds for this thread only
    dist.Backend.backend_capability[fake_backend()].append(NAME)
    return kernels
