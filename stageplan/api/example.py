"""A task captured on its example batch: what planning and running both start from."""

import contextlib
import functools
import math
import os
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import torch
from torch.distributed.fsdp import MixedPrecisionPolicy

from stageplan.api.arguments import check_task, require, require_count
from stageplan.capture.batch import Batch, BatchDims
from stageplan.capture.capture import Capture, capture
from stageplan.capture.packed import ReadsPacked
from stageplan.capture.state.variables import paths_in
from stageplan.capture.task import MethodLoss, Mode, Task
from stageplan.cluster.cluster import Cluster
from stageplan.cost.parameters import ElementBytes
from stageplan.errors import CaptureError, InputError
from stageplan.garbage import collecting_seldom
from stageplan.integrations.quantised import Quantisation, packings_of
from stageplan.ir.indices import check_positions
from stageplan.modules import named_tensors, restoring_modes, start_training
from stageplan.passes.fused_projections import FusedOrder
from stageplan.plan.cache import CacheEntry
from stageplan.plan.layout import Layout
from stageplan.plan.optimizers import OPTIMIZERS
from stageplan.plan.plan import Plan, Precision, Subject
from stageplan.runtime.calls.generation import generation_of
from stageplan.runtime.calls.opening import kind_of_call
from stageplan.runtime.calls.turns import capture_call
from stageplan.runtime.distributed.hosts import Hosts
from stageplan.runtime.programs import ProgramCache
from stageplan.runtime.read_tracker import ReadTracker
from stageplan.runtime.state.sharing import check_unshared
from stageplan.search.adapt import adapt
from stageplan.search.context import SearchContext
from stageplan.search.outer.candidates import least_stages
from stageplan.search.outer.search import search, shortlist
from stageplan.search.pins import named_dims
from stageplan.search.shared import SearchRequest


class Example:
    @classmethod
    def of(
        cls,
        task: Task,
        inputs: object,
        target: object,
        batch_dims: BatchDims | None,
        device: torch.device,
        compile: bool | None,
        quantisation: Quantisation,
    ) -> "Example":
        """From the user's arguments, once the `quantisation` has packed the model's layers."""
        check_task(task)
        require("batch_dims", batch_dims, Mapping | None)
        require("compile", compile, bool | None)
        batch = Batch.of(inputs, None if task.called else target, batch_dims, model=task.model)
        batch.check_names(batch_dims or ())
        if batch.rows == 0:
            raise InputError("The example batch is empty.")
        task.numbers.update(batch.numbers)
        tracker, captured = _sparing_what_is_read(task, batch, device, quantisation)
        check_positions(captured.graph, captured.sizes)
        return cls(tracker, batch, captured, batch_dims or {}, bool(compile))

    def __init__(
        self, tracker: ReadTracker, batch: Batch, captured: Capture, batch_dims: BatchDims, compile: bool
    ) -> None:
        self.tracker, task, self.keyword_order = tracker, tracker.task, batch.keyword_order
        self.capture, self.form, self.mode = captured, batch.form, _first_mode(task)
        self._batch, self._by_orders = batch.on_meta(), {frozenset(captured.fused_orders): captured}
        parameters = dict(task.model.named_parameters())
        first_names = {parameter: name for name, parameter in parameters.items()}
        self._aliases = {name: first_names[p] for name, p in task.model.named_parameters(remove_duplicate=False)}
        self.element_bytes = {name: _element_bytes(task, parameter) for name, parameter in parameters.items()}
        self.subject = Subject(
            model=type(task.model).__name__,
            parameter_shapes={name: list(parameter.shape) for name, parameter in parameters.items()},
            frozen=[name for name, parameter in parameters.items() if not parameter.requires_grad],
            quantised={name: math.prod(packing.shape) for name, packing in packings_of(task.model).items()},
            input_shapes={name: list(shape) for name, shape in batch.shapes.items()},
            batch_dims=dict(batch_dims),
            batch_rows=batch.rows,
            precision=precision_of(task.mp_policy),
            compile=compile,
            exact_loss=task.exact_loss,
            averages_inside=task.averages_inside,
            master_weights=task.master_weights,
            optimizer=task.optimizer,
            called=bool(task.called),
            generation=generation_of(task) if task.called and hasattr(task.model, "generate") else None,
            graph_fingerprint=self.capture.fingerprint,
        )

    def check_unshared(self) -> None:
        paths = (path for source in self.capture.sources.values() for path in paths_in(source))
        plain = {path: self.tracker.reads.entries[path].item for path in paths}
        check_unshared(named_tensors(self.tracker.task.model) | plain)

    def context(self, cluster: Cluster, layout: Layout) -> SearchContext:
        blocks = self.capture.blocks(layout.cuts or (), at_least=least_stages(layout))
        dims = named_dims(self.capture.graph, layout, self._aliases)
        subject, steps = self.subject, self.tracker.task.steps_per_update
        generation_bytes = subject.generation.least_bytes if subject.generation else 0
        request = SearchRequest(
            cluster, layout, lambda tp: dims, self.element_bytes, subject.compile, steps, generation_bytes
        )
        return SearchContext.of(request, self.capture, blocks)

    def search(
        self,
        cluster: Cluster,
        layout: Layout | None,
        cache: str | os.PathLike[str] | None,
        time_limit: float | None = None,
        counts_nodes: bool = True,
    ) -> Plan:
        _check_search(cluster, layout, time_limit)
        entry = self.cache_entry(cache, cluster, layout)
        if plan := entry.read():
            return plan
        plan = search(self.context(cluster, layout or Layout()), self.subject, time_limit, counts_nodes=counts_nodes)
        entry.write(plan)
        return plan

    def shortlist(
        self, cluster: Cluster, layout: Layout | None, count: int, time_limit: float | None = None
    ) -> list[Plan]:
        _check_search(cluster, layout, time_limit)
        require_count("count", count, least=1)
        return shortlist(self.context(cluster, layout or Layout()), self.subject, count, time_limit)

    def cache_entry(
        self, cache: str | os.PathLike[str] | None, cluster: Cluster, layout: Layout | None, trials: int = 0
    ) -> CacheEntry:
        require("cache", cache, str | os.PathLike | None)
        priced = self.element_bytes, self.tracker.task.steps_per_update, self.capture.picture_bytes
        return CacheEntry(cache, self.subject, cluster, layout or Layout(), priced, trials)

    def first_programs(self, hosts: Hosts, plan: Plan) -> ProgramCache:
        """A fused projection keeps the model's order in a stage without a model axis, where no other is of use."""
        split = {name for stage in plan.stages if stage.tp > 1 for name in stage.parameters}
        orders = {name: order for name, order in self.capture.fused_orders.items() if name in split}
        if (names := frozenset(orders)) not in self._by_orders:
            with _in_first_mode(self.tracker.task):
                self.tracker.has_changed()
                again = functools.partial(_first_capture, self.tracker, self._batch, hosts.device, orders)
                self._by_orders[names] = hosts.together(again)
        task, keywords = self.tracker.task, tuple(hosts.gather(self.keyword_order))
        kind: Hashable = self.mode, self.form, keywords
        if task.called:
            kind = kind_of_call(task.called.entry, not _has_gradients(task, self._batch), self._batch, keywords)
        return self.programs(hosts, plan, self._by_orders[names], kind)

    def programs(self, hosts: Hosts, plan: Plan, first: Capture, kind: Hashable) -> ProgramCache:
        """`kind` is that of the example's own call."""
        adapted = functools.partial(adapt, element_bytes=self.element_bytes, first=first)
        return ProgramCache(hosts, plan, adapted, self.tracker, first, kind)


@contextlib.contextmanager
def _in_first_mode(task: Task) -> Iterator[None]:
    with restoring_modes(task.model), collecting_seldom():
        if _is_trained(task):
            start_training(task.model)
        yield


def _sparing_what_is_read(
    task: Task, batch: Batch, device: torch.device, quantisation: Quantisation
) -> tuple[ReadTracker, Capture]:
    """The first capture. A layer whose weight the model uses directly is left unquantised."""
    while True:
        try:
            with _in_first_mode(task):
                return (tracker := ReadTracker(task)), _first_capture(tracker, batch, device)
        except CaptureError as error:
            if not (isinstance(read := error.__cause__, ReadsPacked) and quantisation.spare(read.weight)):
                raise


def _first_capture(
    tracker: ReadTracker, batch: Batch, device: torch.device, fused_orders: Mapping[str, FusedOrder] | None = None
) -> Capture:
    like, mode = batch.on_meta(), _first_mode(tracker.task)
    given: dict[str, Any] = {"batch": like, "rows": like.rows, "device": device, "fused_orders": fused_orders}
    if called := tracker.task.called:
        given |= {"entry": called.entry, "is_under_no_grad": not _has_gradients(tracker.task, like)}
        return tracker.capture(functools.partial(capture_call, **given))
    return tracker.capture(functools.partial(capture, mode=mode, **given))


def _element_bytes(task: Task, parameter: torch.Tensor) -> ElementBytes:
    stored, compute, summed = (
        each(parameter).itemsize for each in (task.stored_dtype, task.compute_dtype, task.gradient_dtype)
    )
    return ElementBytes(stored, compute, summed, OPTIMIZERS[task.optimizer])


def _is_trained(task: Task) -> bool:
    return any(parameter.requires_grad for parameter in task.model.parameters())


def _has_gradients(task: Task, batch: Batch) -> bool:
    return _is_trained(task) or any(tensor.requires_grad for tensor in batch.tensors.values())


def _first_mode(task: Task) -> Mode:
    """The call that the plan is made for."""
    if task.called or _is_trained(task):
        return "call" if task.called else "train"
    return "predict" if task.loss_fn is None or isinstance(task.loss_fn, MethodLoss) else "evaluate"


def _check_search(cluster: object, layout: object, time_limit: object) -> None:
    require("cluster", cluster, Cluster)
    require("layout", layout, Layout | None)
    require("time_limit", time_limit, int | float | None)


def precision_of(policy: MixedPrecisionPolicy | None) -> Precision | None:
    if policy is None:
        return None
    dtypes: dict[str, Any] = {name: getattr(policy, name) for name in ("param_dtype", "reduce_dtype", "output_dtype")}
    names: dict[str, Any] = {name: dtype and str(dtype).removeprefix("torch.") for name, dtype in dtypes.items()}
    return Precision(**names, cast_forward_inputs=policy.cast_forward_inputs)


def policy_of(precision: Precision | None) -> MixedPrecisionPolicy | None:
    if precision is None:
        return None
    fields = precision.model_dump()
    return MixedPrecisionPolicy(**{name: getattr(torch, v) if isinstance(v, str) else v for name, v in fields.items()})
