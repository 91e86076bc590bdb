"""From a task and one batch to the graph that the search and the lowering both read."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from stageplan.capture.batch import Batch
from stageplan.capture.documents import keeping_documents_apart
from stageplan.capture.eager.call import without_unused_results
from stageplan.capture.eager.callees import Choices, Untraceable
from stageplan.capture.guards import Domain
from stageplan.capture.probe import RowProbe
from stageplan.capture.state.caches import Cache, without_caches
from stageplan.capture.state.reads import Reads, checksum, restoring
from stageplan.capture.state.variables import At, NoVariables, Source, paths_in
from stageplan.capture.state.writes import Write
from stageplan.capture.task import Mode, Task
from stageplan.capture.to_ir import FIX_THE_SHAPE, Converted, convert
from stageplan.capture.tracing.export import OutputForm, Request, Trace, trace
from stageplan.capture.tracing.repeated_layers import TraceEveryLayer
from stageplan.capture.tracing.watcher import TooLarge, check_size
from stageplan.errors import CaptureError, LayoutError
from stageplan.integrations.tracing import asks_for_flash
from stageplan.ir import Block, Graph, Operator, Output, Role, Sizes, Trait, Value
from stageplan.ir.blocks import BlockStarts, describe_call, digest
from stageplan.limits import MOST_MODULES
from stageplan.modules import layers_of
from stageplan.passes.batch.row_sums import spell_out_row_sums
from stageplan.passes.batch.rows import Probed
from stageplan.passes.batch.whole_batch import WholeBatch, for_whole_batch
from stageplan.passes.canonicalize import canonicalize, without_detaches
from stageplan.passes.context_parallel import SplitPositions, split_positions
from stageplan.passes.functionalize import functionalize
from stageplan.passes.fused_projections import FusedOrder, group_fused_projections
from stageplan.passes.hoisting import hoist_row_sums, move_penalties
from stageplan.passes.loop_order import order_loops
from stageplan.passes.scan_heads import expose_heads
from stageplan.passes.selections import fix_selections
from stageplan.regions.attention.match import match_attention
from stageplan.regions.attention.spans import pattern_of
from stageplan.regions.experts.match import match_experts
from stageplan.regions.head.match import match_heads
from stageplan.regions.quantised import match_quantised
from stageplan.sharding.custom import with_rules
from stageplan.sharding.places import Place


@dataclass(frozen=True, eq=False)
class Capture:
    whole_batch: WholeBatch
    sizes: Sizes
    """The sizes to plan for, with the whole batch's rows."""
    domain: Domain
    dropped_masks: Mapping[Graph, str]
    """The spans of the masks that attention does without, and the pattern that they must have."""
    fused_orders: Mapping[str, FusedOrder]
    module_classes: Mapping[str, str]
    metrics: Sequence[Output]
    """In the user's order."""
    output_form: OutputForm | None
    sources: Mapping[Value, Source]
    """Of the constants that are read again at each call."""
    fixed_tensors: frozenset[str]
    """The paths of those whose values the graph depends on."""
    conditions: Sequence[Source]
    """The comparisons of variables that it depends on."""
    caches: Sequence[Cache]
    writes: Sequence[Write]
    """What each call changes in Python's objects."""
    picture_bytes: int = 0
    """Of the example's fullest row."""
    made_from: "Capture | None" = None
    """If its positions are split."""

    @property
    def unsplit(self) -> "Capture":
        return self.made_from or self

    @property
    def graph(self) -> Graph:
        return self.whole_batch.graph

    @cached_property
    def buffers_read(self) -> list[str]:
        used = {*self.graph.consumers, *self.graph.outputs.values(), *self.whole_batch.totals.consumers}
        used.update(self.whole_batch.tail.consumers if self.whole_batch.tail else ())
        return [name for name, value in self.graph.buffers.items() if value in used]

    @cached_property
    def eager_calls(self) -> list[Operator]:
        graphs = filter(None, [self.graph, self.whole_batch.tail])
        return [operator for graph in graphs for operator in graph.operators if operator.is_a(Trait.EAGER)]

    @cached_property
    def deals_pictures(self) -> bool:
        """Whether a piece of the batch needs only its own rows'."""
        calls = (call for call in self.eager_calls if call.target.invocation.pictures)
        return all(call in self.graph.positions and call.args["tensors"][-1].has_rows for call in calls)

    @cached_property
    def block_starts(self) -> BlockStarts:
        return BlockStarts(self.graph)

    @cached_property
    def fingerprint(self) -> str:
        """Changes with anything in the graph: an operator, a constant, a shape, a dtype, a name or what is frozen."""
        own, tail = _fingerprint(self.graph), self.whole_batch.tail
        return digest(own, _fingerprint(tail)) if tail else own

    def essence(self) -> object:
        """Equal for captures that compute the same from the same state."""
        constants = [self.sources.get(value) or checksum(tensor) for value, tensor in self.graph.constants.items()]
        return self.fingerprint, constants

    def sizes_for(self, batch: Batch, rows: int) -> Sizes | None:
        """The symbols' numbers for a whole batch of `rows` rows like `batch`'s, or None if it needs another capture."""
        sizes = self.domain.sizes(batch.shapes, rows)
        if not sizes or any(pattern_of(mask, sizes) != pattern for mask, pattern in self.dropped_masks.items()):
            return None
        return sizes.with_ranks(self.sizes.context_ranks, self.sizes.expert_ranks)

    @cached_property
    def split_positions(self) -> SplitPositions:
        return split_positions(self.graph, self.sizes)

    def with_ranks(self, context: int, expert: int) -> "Capture":
        """For so many ranks that share each row, and so many that divide the experts."""
        if context == 1:
            return self if expert == self.sizes.expert_ranks else self.at(self.sizes.with_ranks(1, expert))
        whole_batch = dataclasses.replace(self.whole_batch, graph=self.split_positions.graph)
        sizes = self.sizes.with_ranks(context, expert)
        return dataclasses.replace(self, whole_batch=whole_batch, sizes=sizes, made_from=self)

    def at(self, sizes: Sizes) -> "Capture":
        return dataclasses.replace(self, sizes=sizes)

    def with_split_outputs(self, dims: Mapping[Value, int]) -> "Capture":
        graph = dataclasses.replace(self.graph, split_outputs=dims)
        return dataclasses.replace(self, whole_batch=dataclasses.replace(self.whole_batch, graph=graph))

    def blocks(self, cuts: Iterable[str] = (), at_least: int = 1) -> list[Block]:
        """The graph's natural blocks, divided further so that each of `cuts` begins one."""
        for name in cuts:
            if name not in self.block_starts.starts:
                raise LayoutError(f"cuts names {name!r}, which is not a module that runs on the way to the loss.")
        return self.block_starts.blocks(
            [*self.block_starts.natural_starts(self.module_classes, self.sizes, at_least), *cuts]
        )


def _fingerprint(graph: Graph) -> str:
    named = dict([*graph.inputs.items(), *graph.buffers.items(), *graph.parameters.items()])
    values = [*named.values(), *graph.constants, *graph.producers]
    numbers = {value: number for number, value in enumerate(values)}
    # Only blocks depend on scopes. Elsewhere the numbers of a module's calls may follow the order of a set.
    calls = [(describe_call(op, numbers), op.scope if op.output in graph.staged else ()) for op in graph.operators]
    ends = (*graph.outputs.items(), *graph.updates.items())
    results = [(name, numbers[value]) for name, value in ends]
    leaves = sorted(graph.trainable) + sorted(map(repr, graph.gradient_inputs))
    return digest(list(named), [(v.shape, v.dtype) for v in values], calls, results, leaves)


@torch.inference_mode(False)  # the caller's is not the model's own
def capture(
    task: Task,
    batch: Batch,
    rows: int,
    mode: Mode,
    device: torch.device,
    fused_orders: Mapping[str, FusedOrder] | None = None,
    every_layer: bool = False,
    reads: Reads | None = None,
) -> Capture:
    """Capture for whole batches of `rows` rows.

    `fused_orders` are those of the parameters, once they are held. `reads` are the task's, if the caller has them.
    """
    check_size(len(list(task.model.modules())), "modules", MOST_MODULES)
    eager = Choices(task, bool(batch.pictures))
    request = Request(task, batch.on_meta(), rows, mode, device, reads or Reads(task), eager)
    while True:
        try:
            return _capture(request, fused_orders, every_layer)
        except Untraceable as error:
            if not request.eager.learns_from(error):
                raise request.eager.refusal(error) from error


def _capture(request: Request, fused_orders: Mapping[str, FusedOrder] | None, every_layer: bool) -> Capture:
    task, batch, rows, mode = request.task, request.batch, request.rows, request.mode
    traced, converted = _traced(request, every_layer)
    writes, caches = without_caches(traced, converted)
    sizes = converted.domain.sizes(batch.shapes, rows)
    if sizes is None:
        raise CaptureError(f"The model does not accept a batch of {rows} rows and these shapes: {batch.shapes}.")
    constants = converted.graph.constants
    sources = {value: source for value, tensor in constants.items() if (source := _source_of(tensor, traced))}
    names = {value: sources.get(value) or checksum(tensor) for value, tensor in constants.items()}  # in any process
    graph = order_loops(functionalize(converted.graph, converted.aliases), names, task.stages)
    if mode in ("evaluate", "predict"):
        graph = without_detaches(dataclasses.replace(graph, trainable=frozenset()))
    graph = match_quantised(without_unused_results(canonicalize(graph)))
    remedy = f"{FIX_THE_SHAPE} The first is {traced.watcher.first_read_of_contents}"
    try:
        graph = fix_selections(graph, converted.counts, remedy)
    except CaptureError as error:
        raise Untraceable(str(error), traced.watcher.first_reader, "A size depends on a tensor's contents.") from None
    graph, dropped_masks = match_attention(graph, sizes)
    graph, fused_orders = group_fused_projections(match_heads(expose_heads(graph)), fused_orders)
    graph = with_rules(move_penalties(hoist_row_sums(spell_out_row_sums(match_experts(graph)))), task.rules)
    graph = keeping_documents_apart(graph, batch, sizes, asks_for_flash(task.model))
    whole_batch = _for_whole_batch(graph, sizes, traced.request)
    if mode == "train" and not whole_batch.graph.differentiable:
        raise CaptureError("The loss depends on no trainable parameter. Unfreeze one, or look for a stray detach().")
    if not any(operator.output in graph.staged for operator in graph.operators):
        raise CaptureError("The model's output depends on none of its parameters.")
    fixed = _fixed_tensors(traced, converted.graph, sources, dropped_masks)
    # A constant that is kept nowhere, such as one that the forward pass made from numbers, becomes the graph's own.
    constants.update({value: t.detach() if value in sources else t.detach().clone() for value, t in constants.items()})
    return Capture(
        whole_batch=whole_batch,
        sizes=sizes,
        domain=converted.domain,
        dropped_masks=dropped_masks,
        fused_orders=fused_orders,
        module_classes=converted.classes,
        metrics=[output for output in traced.outputs if output.role is Role.METRIC],
        output_form=traced.output_form,
        sources=sources,
        fixed_tensors=fixed,
        conditions=tuple(traced.stand_ins.conditions),
        writes=writes,
        caches=caches,
        picture_bytes=batch.sample.picture_bytes if batch.sample else 0,
    )


def _traced(request: Request, every_layer: bool) -> tuple[Trace, Converted]:
    try:
        traced = trace(request, every_layer)
        return traced, convert(traced)
    except (CaptureError, TraceEveryLayer) as error:
        # A shortcut may be at fault, and would blur the message if it is not.
        is_certain = isinstance(error, TooLarge | NoVariables) or (isinstance(error, Untraceable) and error.is_certain)
        if every_layer or not layers_of(request.task.model) or is_certain:
            raise
        return _traced(request, every_layer=True)


def _for_whole_batch(graph: Graph, sizes: Sizes, request: Request) -> WholeBatch:
    """A probe runs the user's kernels, whose writes are undone. Most graphs have nothing to probe."""
    row_probe = RowProbe(graph, sizes, request.device, request.batch.sample)
    with contextlib.ExitStack() as stack:
        take_snapshot = functools.cache(lambda: stack.enter_context(restoring(request.reads)))

        def probe(operator: Operator, places: Mapping[Value, Place]) -> Probed | None:
            take_snapshot()
            return row_probe.on_made_up_values(operator, places)

        return for_whole_batch(graph, sizes, request.task.exactness, probe)


def _source_of(tensor: torch.Tensor, traced: Trace) -> Source | None:
    path = traced.request.reads.path_of(tensor)
    return At(path) if path else traced.stand_ins.sources.get(tensor)


def _fixed_tensors(
    traced: Trace, graph: Graph, sources: Mapping[Value, Source], dropped_masks: Iterable[Graph]
) -> frozenset[str]:
    """The paths of the constants whose values have gone into the graph."""
    users = {tensor: len(graph.consumers.get(value, ())) for value, tensor in graph.constants.items()}
    taken = [_source_of(number, traced) for number in traced.watcher.plain_tensors.taken_as_numbers(users)]
    taken += [sources.get(value) for mask in dropped_masks for value in mask.consumers]
    views = [tensor for value, tensor in graph.constants.items() if value not in sources]
    shared = [path for tensor in views for path in traced.request.reads.sharing_memory(tensor)]
    return frozenset([*shared, *(path for source in taken for path in paths_in(source))])
