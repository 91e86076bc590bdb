"""The gradient sums that are made once a step.

FSDP sums over the ranks that share a copy. The rest is done here: over the copies on the data axis, over the model axis
for replicated parameters with partial gradients, and between the submeshes that share a parameter. Gradients of earlier
steps are already summed, so a step begins by dropping them on all ranks of each sum but the first.

A replicated parameter with a whole gradient takes that of the model axis's first rank. CUDA's kernels do not repeat bit
for bit, so its copies would otherwise drift apart (pytorch#160169).

While `Parameters.defers_sums` is set, those over the data axis wait for a later step, as under DDP's `no_sync`.
"""

import functools
from collections import deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist
from torch.utils.hooks import RemovableHandle

from stageplan.runtime.distributed.mesh import Mesh
from stageplan.runtime.state.parameters import Parameters
from stageplan.runtime.state.sharded import ShardedParameter
from stageplan.torch_internals import local

_NEGLIGIBLE_SHARE = 1 / 32
"""Of an FSDP unit's gradients. If fewer have moved to buckets, copying the rest would free too little."""
_BUCKET_BYTES, _LEAST_BUCKET_BYTES = 2**22, 2**19
_EARLY_BUCKETS = 4  # at least, so that a small model's sums do not all wait for the end of its backward


@dataclass(frozen=True)
class _Sum:
    group: dist.ProcessGroup | None
    is_first: bool
    names: Sequence[str]
    of_equals: bool = False
    """Whether each rank has the whole, and the first rank's stands for all."""


class GradientSums:
    """From before a step's backward passes to `finish`: adds the whole batch's gradients to `.grad`."""

    def __init__(self, parameters: Parameters, mesh: Mesh, trained: Collection[str], partial: Collection[str]) -> None:
        self._parameters, self._mesh, self._trained = parameters, mesh, trained
        unsummed = parameters.unsummed
        self._held = held = {
            name: item for name, item in parameters.held.items() if name in trained or name in unsummed
        }
        self._over_data, over_replicas = _sums_over_data(held, mesh)
        self._others = _sums_over_model_and_ties(held, mesh, partial)
        plain = [name for name in held if not held[name].unit]
        self._earlier: dict[str, torch.Tensor] = {}
        """Gradients of earlier steps that wait aside, since the dtype of the sums would round them."""
        for name in {*plain, *(name for each in (*over_replicas, *self._others) for name in each.names)}:
            parameter = held[name].parameter
            if parameter.grad is not None and held[name].gradient_dtype.itemsize < parameter.dtype.itemsize:
                self._earlier[name], parameter.grad = parameter.grad, None

        self._over_data += over_replicas
        dropped = {name for each in self._over_data if not each.is_first for name in each.names} - unsummed
        for name in dropped.union(*(each.names for each in self._others if not each.is_first)):
            held[name].parameter.grad = None
        if parameters.defers_sums and not parameters.has_narrow_sums:
            parameters.unsummed, self._over_data = {name for each in self._over_data for name in each.names}, []
        else:
            parameters.unsummed = set()

        self._totals = {name: _Total(held[name].gradient_dtype, parameters.working[name]) for name in plain}
        for name, total in self._totals.items():
            total.add(_take_gradient(held[name]))
        self._of_whole = {name: _Total(held[name].gradient_dtype, whole) for name, whole in parameters.whole.items()}
        self._gradients: dict[str, torch.Tensor] = {}
        self._has_begun_early = False
        self._running: list[dist.Work] = []
        self._hooks: list[RemovableHandle] = []

    def begin_early(self) -> None:
        """The first stage's last backward has begun: sum each of its own gradients as soon as that is complete."""
        if self._has_begun_early:
            return
        self._has_begun_early = True
        stages = [self._mesh.plan.stages[at].parameters for at in self._mesh.stages]
        own = [name for name in stages[0] if not any(name in other for other in stages[1:])]
        self._parameters.reduce_from_now(set(own))
        # Replicas may go through an eager region's layers unequally often.
        own = [name for name in own if name in self._trained and not self._parameters.is_lent(name)]
        for each in () if self._mesh.offloads_state else self._over_data:
            summed = set(each.names).difference(self._of_whole)
            self._start_when_complete([name for name in reversed(own) if name in summed], each)

    def _start_when_complete(self, names: Sequence[str], over: _Sum) -> None:
        """`names` are in the order in which the running backward is expected to complete them."""
        share = sum(map(self._bytes, names)) // _EARLY_BUCKETS
        buckets, complete = deque(self._buckets(names, min(max(share, _LEAST_BUCKET_BYTES), _BUCKET_BYTES))), set()

        def on_completion(name: str, tensor: torch.Tensor) -> None:
            # FSDP calls this on the stream that reduces. An earlier step may have allocated the gradient on another.
            if tensor.grad is not None and tensor.is_cuda:
                local(tensor.grad).record_stream(torch.cuda.current_stream())
            complete.add(name)
            while buckets and complete.issuperset(buckets[0]):
                self._start(buckets.popleft(), over)

        for name in names:
            tensor = self._parameters.working[name] if name in self._totals else self._held[name].parameter
            self._hooks.append(tensor.register_post_accumulate_grad_hook(functools.partial(on_completion, name)))

    def _take_back_incomplete(self, over: _Sum) -> None:
        """Another graph than the plan's may call a unit twice, which then has a gradient after its sum has begun."""
        for name in over.names:
            if name in self._gradients and (later := self._held[name].parameter.grad) is not None:
                self._wait()
                summed = self._gradients.pop(name)
                if over.is_first:
                    local(later).add_(summed)

    def _wait(self) -> None:
        while self._running:
            self._running.pop().wait()

    def finish(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._parameters.reduce_from_now(self._parameters.held)
        self._parameters.collect_gradients()
        for name in self._of_whole:
            self._scatter(name)
        for each in self._over_data:
            self._take_back_incomplete(each)
        left = [replace(each, names=[n for n in each.names if n not in self._gradients]) for each in self._over_data]
        for each in (*left, *self._others):
            for bucket in self._buckets(each.names):
                self._start(bucket, each)
            self._wait()
        self._leave_flat_buffers()
        for name in (*self._totals, *(name for name in self._gradients if name not in self._totals)):
            gradient, held, earlier = self._take(name), self._held[name], self._earlier.pop(name, None)
            if gradient is not None:
                summed = held.like(gradient.to(held.parameter.dtype))
                held.parameter.grad = summed if earlier is None else earlier.add_(summed)
            elif earlier is not None:
                held.parameter.grad = earlier

    def _leave_flat_buffers(self) -> None:
        """A unit's gradients share a buffer of FSDP's. If many have moved to buckets, the rest must not keep it."""
        for unit in dict.fromkeys(unit for name in self._gradients if (unit := self._held[name].unit)):
            own = {name: self._held[name] for name in unit.attributes if name in self._held}
            sizes = {name: local(held.parameter).numel() for name, held in own.items()}
            if sum(sizes[name] for name in own if name in self._gradients) < _NEGLIGIBLE_SHARE * sum(sizes.values()):
                continue
            for held in own.values():
                if held.parameter.grad is not None:
                    held.parameter.grad = held.like(local(held.parameter.grad).clone())

    def _scatter(self, name: str) -> None:
        """Add to the gradient of a parameter's shard that of its whole copy."""
        held, whole = self._held[name], self._of_whole[name].take()
        if whole is None:
            whole = torch.zeros_like(self._parameters.whole[name], dtype=held.gradient_dtype)
        shard = held.scattered(whole)
        if name in self._totals:
            self._totals[name].add(shard)
        else:
            earlier, shard = _take_gradient(held), shard.to(held.parameter.dtype)
            held.parameter.grad = held.like(shard if earlier is None else earlier.add_(shard))

    def _take(self, name: str) -> torch.Tensor | None:
        """The gradient so far, which nothing else then holds."""
        if name in self._gradients:
            return self._gradients.pop(name)
        if name in self._totals:
            return self._totals[name].take()
        return _take_gradient(self._held[name])

    def _bytes(self, name: str) -> int:
        """Of the whole gradient, which is the same on every rank."""
        return self._held[name].parameter.numel() * self._held[name].gradient_dtype.itemsize

    def _buckets(self, names: Iterable[str], bucket_bytes: int = _BUCKET_BYTES) -> list[list[str]]:
        """Small gradients travel together."""
        buckets: list[list[str]] = []
        free_bytes, kind = 0, None
        for name in names:
            held, size = self._held[name], self._bytes(name)
            if (own := (held.gradient_dtype, local(held.parameter).device)) != kind or size > free_bytes:
                buckets.append([])
                free_bytes, kind = bucket_bytes, own
            buckets[-1].append(name)
            free_bytes -= size
        return buckets

    def _start(self, bucket: Sequence[str], over: _Sum) -> None:
        """Start one collective. The gradients become views of its buffer."""
        gradients = []
        for name in bucket:
            gradient, held = self._take(name), self._held[name]
            if gradient is None:  # another rank may have one
                gradient = torch.zeros_like(local(held.parameter))
            gradients.append(gradient.to(held.gradient_dtype))
        parts = [gradient.reshape(-1) for gradient in gradients]
        flat = torch.cat(parts) if len(parts) > 1 else parts[0].contiguous()
        sent = flat.to(self._parameters.device)
        if over.of_equals:
            self._running.append(dist.broadcast(sent, group=over.group, group_src=0, async_op=True))
        else:
            self._running.append(dist.all_reduce(sent, group=over.group, async_op=True))
        if sent is not flat:  # offloaded gradients visit the device one bucket at a time
            self._wait()
            flat.copy_(sent)
        for name, gradient, part in zip(bucket, gradients, flat.split([len(part) for part in parts])):
            self._gradients[name] = part.view(gradient.shape)


def _sums_over_data(held: Mapping[str, ShardedParameter], mesh: Mesh) -> tuple[list[_Sum], list[_Sum]]:
    """Those of the parameters outside FSDP, and those over HSDP's replicas."""
    plain, over_replicas = list[_Sum](), list[_Sum]()
    for each in mesh.parameter_meshes:
        own, summed, replicas = [name for name in held if mesh.of(name) is each], each.summed, each.replicas
        if summed.ranks > 1:
            plain.append(_Sum(summed.group, summed.rank == 0, [name for name in own if not held[name].unit]))
        if replicas.ranks > 1:
            over_replicas.append(_Sum(replicas.group, replicas.rank == 0, [name for name in own if held[name].unit]))
    return plain, over_replicas


def _sums_over_model_and_ties(names: Collection[str], mesh: Mesh, partial: Collection[str]) -> list[_Sum]:
    replicated = [name for name in names if mesh.model.ranks > 1 and mesh.placements[name] is None]
    sums = [
        _Sum(mesh.model.group, mesh.model.rank == 0, [name for name in names if name in partial]),
        _Sum(mesh.model.group, True, [name for name in replicated if name not in partial], of_equals=True),
    ]
    for tie, group in mesh.tie_groups.items():
        sums.append(_Sum(group, mesh.submesh == tie[0], [name for name in names if mesh.holders[name] == tie]))
    return sums


def _take_gradient(held: ShardedParameter) -> torch.Tensor | None:
    gradient, held.parameter.grad = held.parameter.grad, None
    return None if gradient is None else local(gradient).detach()


class _Total:
    """Adds up the microbatches' gradients of a tensor outside FSDP."""

    def __init__(self, dtype: torch.dtype, working: torch.Tensor) -> None:
        self._dtype = dtype
        self._total: torch.Tensor | None = None
        self._hook = working.requires_grad_().register_post_accumulate_grad_hook(self._after_backward)

    def add(self, gradient: torch.Tensor | None) -> None:
        if gradient is not None:
            self._total = gradient.to(self._dtype) if self._total is None else self._total.add_(gradient)

    def _after_backward(self, working: torch.Tensor) -> None:
        gradient, working.grad = working.grad, None
        self.add(gradient)

    def take(self) -> torch.Tensor | None:
        self._hook.remove()
        total, self._total = self._total, None
        return total
