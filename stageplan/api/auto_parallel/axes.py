"""The user's device mesh, seen as a data axis and a model axis."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from stageplan.errors import LayoutError
from stageplan.regions.rows import OwnRows
from stageplan.runtime.checks.opening import exchange
from stageplan.runtime.distributed.hosts import SLOW_WORK_TIMEOUT, Hosts, host_backend
from stageplan.sharding.collectives import Axis, Conversion
from stageplan.sharding.types import INVARIANT, REPLICATED, Move, ShardRange, ShardType, SplitDim, split_dim
from stageplan.torch_internals import unbound_default_group

Placements = tuple[Placement, ...]


def checked(placements: Any, mesh: DeviceMesh, ndim: int, what: str) -> Placements:
    """The user's placements for a tensor of `ndim` dimensions, with none counted from the end."""
    is_valid = isinstance(placements, list | tuple) and all(
        type(each) in (Shard, Replicate) or each == Partial() for each in placements
    )
    if not is_valid or len(placements) != mesh.ndim:
        raise LayoutError(
            f"{what} needs a Shard, Replicate or Partial for each of the mesh's {mesh.ndim} dimensions, "
            f"not {placements!r}."
        )
    if any(isinstance(each, Shard) and not -ndim <= each.dim < ndim for each in placements):
        raise LayoutError(f"{what} has {ndim} dimensions, so it cannot be placed as {placements!r}.")
    return tuple(Shard(each.dim % ndim) if isinstance(each, Shard) else each for each in placements)


class Axes:
    def __init__(self, mesh: DeviceMesh, inputs: Sequence[Placements]) -> None:
        self.mesh = mesh
        self.data_dims = [dim for dim in range(mesh.ndim) if any(each[dim] == Shard(0) for each in inputs)]
        self.model_dims = [dim for dim in range(mesh.ndim) if dim not in self.data_dims]
        ranks = mesh.mesh.flatten().tolist()
        gpu = mesh.device_type == "cuda"
        device = torch.device("cuda", torch.cuda.current_device()) if gpu else torch.device(mesh.device_type)
        # A group for a part of the job can be made only if its ranks have made equally many before.
        is_part = mesh.ndim == 1 and len(ranks) < dist.get_world_size()
        hosts = mesh.get_group() if is_part else _group_of(ranks, backend=host_backend(), timeout=SLOW_WORK_TIMEOUT)
        self.hosts = Hosts(hosts, device, is_on_device=is_part)
        self.coordinates = [divmod(ranks.index(rank), mesh.size(mesh.ndim - 1))[-mesh.ndim :] for rank in sorted(ranks)]
        """Of each rank of `hosts`."""
        self.own, self.last = self.coordinates[self.hosts.rank], [size - 1 for size in mesh.shape]
        place = functools.reduce(lambda place, dim: place * mesh.size(dim) + self.own[dim], self.data_dims, 0)
        self.data = Axis(math.prod(map(mesh.size, self.data_dims)), place)
        self.data_groups = [mesh.get_group(dim) for dim in self.data_dims]
        """A sum over the data axis is one over each of these in turn."""
        self.model = Axis()
        if self.model_dims:
            group = mesh.get_group(self.model_dims[0]) if len(self.model_dims) == 1 else _group_of(ranks)
            self.model = Axis(dist.get_world_size(group), dist.get_rank(group), group)
        self._is_in_order = len(self.model_dims) < 2 or ranks == sorted(ranks)

    def placements(self, data: Placement, model: Placement) -> Placements:
        return tuple(data if dim in self.data_dims else model for dim in range(self.mesh.ndim))

    def local_shape(self, shape: Sequence[int], placements: Placements, at: Sequence[int] = ()) -> tuple[int, ...]:
        """On the rank with the coordinate `at`. The default is the first, whose shard is the largest."""
        sizes = list(shape)
        for ranks, placement, place in itertools.zip_longest(self.mesh.shape, placements, at, fillvalue=0):
            if isinstance(placement, Shard):
                sizes[placement.dim] = ShardRange.of(sizes[placement.dim], ranks, place).size
        return tuple(sizes)

    def whole_shape(self, shapes: Sequence[Sequence[int]], placements: Placements) -> tuple[int, ...]:
        """From the local shape on each rank of `hosts`."""

        def size(dim: int) -> int:
            others = [at for at, placement in enumerate(placements) if placement != Shard(dim)]
            return sum(shape[dim] for shape, at in zip(shapes, self.coordinates) if not any(at[n] for n in others))

        return tuple(map(size, range(len(shapes[0]))))

    def spread(self, local: torch.Tensor, placements: Placements, shape: Sequence[int]) -> DTensor:
        stride = torch.empty(tuple(shape), device="meta").stride()
        return DTensor.from_local(local.contiguous(), self.mesh, placements, shape=torch.Size(shape), stride=stride)

    def lines_up(self, size: int) -> bool:
        """Whether the model axis splits a dimension as a DTensor does, which goes one mesh dimension at a time."""
        return len(self.model_dims) < 2 or (self._is_in_order and size % self.model.ranks == 0)

    def for_block(
        self, tensor: DTensor, has_rows: bool, shard_type: ShardType = INVARIANT, **dtypes: Any
    ) -> torch.Tensor:
        """The plain tensor that a block takes. If every rank of the data axis gets all of it, gradients are summed."""
        dim = split_dim(shard_type)
        if dim is not None and not self.lines_up(tensor.shape[dim]):
            to_part = Conversion.of(
                (Move.SLICE, Move.ALL_GATHER), self.model, None, SplitDim(dim, 1, tensor.shape[dim])
            )
            return to_part(self.for_block(tensor, has_rows, **dtypes))
        model = Replicate() if dim is None else Shard(dim)
        gradient = self.placements(
            Shard(0) if has_rows else Partial(), Partial() if shard_type == REPLICATED else model
        )
        wanted = self.placements(Shard(0) if has_rows else Replicate(), model)
        return tensor.redistribute(self.mesh, wanted, **dtypes).to_local(grad_placements=gradient)

    def rows_at(self, rows: int, at: Sequence[int]) -> int:
        return self.local_shape([rows], self.placements(Shard(0), Replicate()), at)[0]

    def own_rows(self, batch_rows: int) -> OwnRows:
        start, count, axes = 0, batch_rows, []
        for dim, group in zip(self.data_dims, self.data_groups):
            part = ShardRange.of(count, self.mesh.size(dim), self.own[dim])
            start, count = start + part.start, part.size
            axes += [Axis(self.mesh.size(dim), self.own[dim], group)] if self.mesh.size(dim) > 1 else []
        return OwnRows(start, count, count, batch_rows, tuple(axes))

    def draw_seed(self) -> int:
        """From torch's own stream, and the same on every rank."""
        return max(exchange(self.hosts, int(torch.randint(2**62, (), device="cpu"))))

    def sum_over_data(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor.clone(memory_format=torch.contiguous_format)
        for group in self.data_groups:
            dist.all_reduce(tensor, group=group)
        return tensor


def _group_of(ranks: list[int], **options: Any) -> dist.ProcessGroup:
    """The mesh may be a part of the job, whose other ranks do not make this call."""
    with unbound_default_group():  # pytorch#129965
        return dist.new_group(ranks, use_local_synchronization=len(ranks) < dist.get_world_size(), **options)
