"""Lets ranks, and later cases, read a capture that one rank has made. Tracing takes most of a case's time.

A capture is filed under a hash of all that it is given, the model's code and attributes included. That cannot see what
a forward pass reads from elsewhere, such as the rank, nor repeat its side effects. Tests that depend on either are
marked `own_captures`.
"""

import contextlib
import fcntl
import functools
import hashlib
import io
import operator
import pickle
from unittest import mock

import cloudpickle
import torch

from stageplan.capture.capture import capture
from stageplan.errors import CaptureError
from stageplan.torch_internals import OpOverload

_USERS = ("api.example", "api.auto_parallel.signature", "runtime.runtime", "runtime.calls.turns")
_UNSHARED = b"each rank makes its own"


class _Describer(cloudpickle.Pickler):
    """Writes a model without the values of its parameters and buffers, which no trace sees."""

    def __init__(self, file, model):
        super().__init__(file)
        self._numbers = {id(tensor): at for at, tensor in enumerate([*model.parameters(), *model.buffers()])}

    def persistent_id(self, item):
        if not isinstance(item, torch.Tensor):
            return None
        contents = self._numbers[id(item)] if id(item) in self._numbers else item.tolist()
        return id(item) in self._numbers, contents, item.shape, item.dtype, item.is_meta, item.requires_grad, vars(item)


class _Writer(pickle.Pickler):
    def persistent_id(self, item):
        return str(item) if isinstance(item, OpOverload) else None


class _Reader(pickle.Unpickler):
    def persistent_load(self, name):
        return operator.attrgetter(name)(torch.ops)


def key_of(task, batch, *arguments, **options):
    flags = [(tensor.requires_grad, tensor.is_meta) for tensor in batch.tensors.values()]
    _Describer(file := io.BytesIO(), task.model).dump((task, batch.structure, batch.shapes, flags, arguments, options))
    return hashlib.sha256(file.getvalue()).hexdigest()


def _shared_capture(folder, *arguments, reads, **options):
    try:
        path = folder / key_of(*arguments, **options)
    except (pickle.PicklingError, TypeError, RuntimeError, CaptureError):  # the last for a tensor without values
        return capture(*arguments, reads=reads, **options)
    with path.open("a+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(0)
        if (stored := file.read()) == _UNSHARED:
            fcntl.flock(file, fcntl.LOCK_UN)
            return capture(*arguments, reads=reads, **options)
        if stored:
            return _Reader(io.BytesIO(stored)).load()
        found, contents = capture(*arguments, reads=reads, **options), io.BytesIO(_UNSHARED)
        if not found.eager_calls:  # they run this rank's own model
            with contextlib.suppress(pickle.PicklingError, AttributeError):  # it holds a class that only this rank has
                _Writer(written := io.BytesIO()).dump(found)
                contents = written
        file.write(contents.getvalue())
        return found


@contextlib.contextmanager
def sharing_captures(folder):
    with contextlib.ExitStack() as stack:
        for module in _USERS if folder else ():
            stack.enter_context(mock.patch(f"stageplan.{module}.capture", functools.partial(_shared_capture, folder)))
        if folder:  # a capture that is read takes no time, so the backstop would be due at some call or other
            stack.enter_context(mock.patch("stageplan.runtime.checks.staleness.PATIENCE", 0))
        yield
