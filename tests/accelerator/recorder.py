"""Notes what one rank asks of its process groups, and refuses tensors that NCCL would not take."""

import contextlib
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from stageplan.torch_internals import run_own_kernel
from tests.accelerator.device import NAME, OnDevice
from tests.accelerator.replay import Collective, Group, Transfer

_HOST_BACKENDS = ("gloo", "fake")


class Recorder(TorchDispatchMode):
    """`calls` is what `replay` takes for one rank."""

    def __init__(self):
        super().__init__()
        self.calls = []
        everyone = tuple(range(dist.get_world_size()))
        self._groups = {dist.group.WORLD: Group(0, everyone)}
        self._store = Group(-1, everyone, is_host=True)
        """Where the ranks meet to create a group."""
        self._created, self._batch = 0, None

    @contextlib.contextmanager
    def recording(self):
        new_group, batch_isend_irecv = dist.new_group, dist.batch_isend_irecv
        with (
            mock.patch.object(dist, "new_group", lambda *args, **kwargs: self._new_group(new_group, *args, **kwargs)),
            mock.patch.object(dist, "batch_isend_irecv", lambda transfers: self._batched(batch_isend_irecv, transfers)),
            self,
        ):
            yield self.calls

    def _new_group(self, create, ranks=None, timeout=None, backend=None, **options):
        ranks = self._store.ranks if ranks is None else tuple(sorted(ranks))
        if backend not in (None, *_HOST_BACKENDS):  # a dry run's stand-in for the group that was just made
            return next(made for made, group in reversed(self._groups.items()) if group.ranks == ranks)
        self._created += 1
        group, made = Group(self._created, ranks, backend is not None), create(list(ranks), timeout, backend, **options)
        self.calls.append([Collective(self._store, "new_group", group)])
        if dist.get_rank() in ranks:
            self._groups[made] = group
        return made

    def _batched(self, start, transfers):
        self._batch = []
        try:
            return start(transfers)
        finally:
            self.calls.append(self._batch)
            self._batch = None

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # it comes back here with the local tensors
        if operator.namespace == "stageplan" and OnDevice in types:  # a region's kernel may communicate
            with self:
                return run_own_kernel(operator, *args, **kwargs or {})
        if operator.namespace in ("c10d", "_c10d_functional", "_dtensor"):
            named = dict(zip((argument.name for argument in operator._schema.arguments), args)) | (kwargs or {})
            if "process_group" in named or "group_name" in named:
                self._note(operator.overloadpacket.__name__, named)
        return operator(*args, **kwargs or {})

    def _note(self, kind, named):
        group = self._groups[_process_group(named)]
        tensors = [leaf for leaf in pytree.tree_leaves(named) if isinstance(leaf, torch.Tensor)]
        for tensor in tensors if kind != "barrier" else ():
            if tensor.device.type != ("cpu" if group.is_host else NAME):
                raise RuntimeError(f"{kind} on {group} got a tensor on {tensor.device}.")
            if not group.is_host and not tensor.is_contiguous():
                raise RuntimeError(f"{kind} on {group} got a tensor that is not contiguous.")
        details, own = tuple((tensor.numel(), str(tensor.dtype)) for tensor in tensors), dist.get_rank()
        if kind == "send":
            operation = Transfer(group, own, group.ranks[named["dst"]], details, self._batch is not None)
        elif kind == "recv_":
            operation = Transfer(group, group.ranks[named["src"]], own, details, self._batch is not None)
            for tensor in tensors:  # a yes where torch's pipelining asks a neighbour, and a valid index too
                tensor.detach().fill_(1)
        else:
            operation = Collective(group, kind, (*details, _reduction(named), named.get("root_rank")))
        if self._batch is None:
            self.calls.append([operation])
        else:
            self._batch.append(operation)


def _process_group(named):
    if "process_group" in named:
        return dist.ProcessGroup.unbox(named["process_group"])
    name = named["group_name"]
    return dist.distributed_c10d._resolve_process_group(name) if isinstance(name, str) else name


def _reduction(named):
    reduction = named.get("reduce_op")
    return reduction.op() if isinstance(reduction, torch.ScriptObject) else reduction
