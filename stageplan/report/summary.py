"""The words and groupings that the text and the page share."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from stageplan.cluster.cluster import NETWORK_SHORTFALL, PARTS, Cluster
from stageplan.plan.layout import Layout
from stageplan.plan.offload import offloads_activations, offloads_state
from stageplan.plan.plan import EagerRegion, Plan
from stageplan.plan.stage import Sharding, Stage
from stageplan.report.units import format_bytes, format_count, format_seconds

USES = {
    "computation": "computation",
    "recomputation": "recomputation",
    "model_axis": "model-axis traffic",
    "data_axis": "data-axis traffic",
    "context_axis": "context-axis traffic",
    "expert_axis": "traffic to the experts",
    "offloading": "traffic to the host",
    "first_pass": "the extra forward pass",
    "optimizer": "optimizer",
    "idle": "idle time",
}

_VARIANTS = {
    "recomputed layers": "an eager region recomputes its layers one at a time",
    "chunked": "the loss is computed in chunks, without whole logits",
    "chunked in wide tiles": "the loss is computed in large chunks, without whole logits",
    "gathered keys": "attention gathers keys and values over the context axis",
    "split heads": "attention trades positions for heads over the context axis (Ulysses)",
    "gathered keys in waves": "attention gathers the next heads' keys and values while it attends to the last",
    "overlapped dispatch": "tokens go to their experts in 2 waves, so that one travels while the other is computed",
    "dispatch in 4 waves": "tokens go to their experts in 4 waves, so that one travels while another is computed",
    "dispatch by node": "a token crosses to each node of its experts once",
    **{
        f"dispatch by node in {n} waves": f"a token crosses to each node of its experts once, in one of {n} waves"
        for n in (2, 4, 8)
    },
}


@dataclass(frozen=True)
class Blocks:
    """Blocks that are sharded alike."""

    names: list[str]
    tp: int
    sharding: Sharding
    parameters: dict[str, int | None]
    """Those of the first, with the dimension that is split."""

    def collectives(self, phase: str) -> dict[str, tuple[int, int]]:
        """The count and the bytes of each kind."""
        own = [each for each in self.sharding.collectives if each.phase == phase]
        counts = Counter(each.kind for each in own)
        return {kind: (counts[kind], sum(each.bytes for each in own if each.kind == kind)) for kind in sorted(counts)}


def distinct_blocks(plan: Plan) -> list[Blocks]:
    found: dict[object, Blocks] = {}
    for stage in plan.stages:
        keys = [sharding.model_dump_json() for sharding in stage.shardings]
        for block, following in zip(stage.blocks, [*stage.blocks[1:], None]):
            if (key := (stage.tp, keys[block.sharding])) not in found:
                own = _parameters_between(stage, block.name, following.name if following else None)
                found[key] = Blocks([], stage.tp, stage.shardings[block.sharding], own)
            found[key].names.append(block.name)
    return list(found.values())


def _parameters_between(stage: Stage, first: str, following: str | None) -> dict[str, int | None]:
    """A stage lists its parameters in the order of their first use."""
    names = list(stage.parameters)

    def start(block: str) -> int | None:
        return next((at for at, name in enumerate(names) if f"{name}.".startswith(f"{block}.")), None)

    begin = 0 if first == stage.blocks[0].name else start(first)
    end = start(following) if following else len(names)
    if begin is None or end is None:  # a block that begins at a module without parameters, or at a second call
        return {name: dim for name, dim in stage.parameters.items() if f"{name}.".startswith(f"{first}.")}
    return {name: stage.parameters[name] for name in names[begin:end]}


def kernels(plan: Plan) -> list[str]:
    """What the plan's regions and its loss do other than the plain way."""
    said = [_VARIANTS.get(each, each) for each in plan.variants]
    if any(sharding.overlapped for stage in plan.stages for sharding in stage.shardings):
        said.append("the model axis gathers and scatters in chunks, beside the linear layers")
    if plan.host_bytes:
        parts = ["the weights, their gradients and the optimizer"] * offloads_state(plan.layout.offload)
        parts += ["what backward needs"] * offloads_activations(plan.layout.offload)
        said.append(f"{format_bytes(plan.host_bytes)} of each host's memory hold {', and '.join(parts)}")
    if seconds := plan.first_pass_seconds:
        twice = f"every microbatch runs forward twice, which adds {format_seconds(seconds)}"
        said.append(
            f"a call returns before its backward begins, so {twice}"
            if plan.subject.called
            else f"the loss's rows interact, so {twice}; exact_loss=False averages the loss over microbatches instead"
        )
    return said


def figures(cluster: Cluster) -> str:
    """Which of those that the plan relies on were measured."""
    names = PARTS | {"inter_node": f"the network ({cluster.inter_node.gbit_per_node:g} Gbit/s a node)"}
    others = "assumed" if cluster.measured or cluster.as_preset() else "as given"
    said = {
        how: [names[part] for part in cluster.parts if (part in cluster.measured) == (how == "measured")]
        for how in ("measured", others)
    }
    return "; ".join(f"{how}: {', '.join(parts)}" for how, parts in said.items() if parts)


def other_predictions(plan: Plan) -> list[str]:
    said = []
    if slowed := plan.slow_network_step_seconds:
        gbit = plan.cluster.with_slower_network().inter_node.gbit_per_node
        said.append(
            f"a step takes from {format_seconds(plan.step_seconds)} to {format_seconds(slowed)}, "
            f"if the network is up to {NETWORK_SHORTFALL} times slower ({gbit:.0f} Gbit/s a node)"
        )
    if (compiled := plan.compiled_step_seconds) and (gain := 1 - compiled / plan.step_seconds) >= 0.01:
        said.append(f"with compile=True a step would take {format_seconds(compiled)}, which is {gain:.0%} less")
    layout, subject = plan.layout, plan.subject
    is_at_hand = (layout.pp, layout.tp, layout.ep, layout.zero, subject.precision) == (1, 1, 1, 0, None)
    is_at_hand &= not offloads_state(layout.offload)
    if (needs := None if is_at_hand else subject.generation) and plan.has_room_to_generate(needs.whole_bytes):
        said.append(f"generate has room for a whole copy of the weights, {format_bytes(needs.whole_bytes)}")
    elif needs:
        said.append(
            "generate gathers a layer at a time, which is slow. To decode on a whole copy, it needs "
            f"{format_bytes(2 * needs.whole_bytes)} beside the shards and the optimizer"
        )
    return said


def eager_regions(plan: Plan) -> list[tuple[str, str, str]]:
    """Each kind's names, its share of the step, and why it is eager."""
    kinds: dict[tuple[str, str], list[EagerRegion]] = {}
    for region in plan.eager:
        kinds.setdefault((re.sub(r"\d+", "*", region.name), region.reason), []).append(region)
    rows = []
    for (_, reason), (first, *others) in kinds.items():
        names = span([each.name for each in (first, *others)], " … ")
        names += f", up to {first.traced_child}" if first.traced_child else ""
        reason += ". It runs on the whole batch, on each rank of its stage" if first.on_whole_batch else ""
        rows.append((names, f"{sum(each.share for each in (first, *others)):.0%}", f"{reason}."))
    return rows


def split_parameters(plan: Plan) -> Counter[tuple[str, str]]:
    """How many parameters of each pattern are split on each dimension, or divided by expert."""
    split = [(name, str(dim)) for stage in plan.stages for name, dim in stage.parameters.items() if dim is not None]
    split += [(name, "by expert") for name in plan.divided]
    return Counter((re.sub(r"\.\d+\.", ".*.", name), how) for name, how in split)


def parameter_count(plan: Plan) -> str:
    counts = {name: math.prod(shape) for name, shape in plan.subject.parameter_shapes.items()}
    return format_count(sum((counts | plan.subject.quantised).values()))


def batch(plan: Plan) -> str:
    subject = plan.subject
    shape = " × ".join(map(str, max(subject.input_shapes.values(), key=math.prod, default=[])))
    precision = f", {subject.precision.param_dtype}" if subject.precision and subject.precision.param_dtype else ""
    quantised = ", a base of 4 bits" if subject.quantised else ""
    optimizer = "" if subject.optimizer == "adamw" else f", {subject.optimizer}"
    return f"batch {shape}{precision}{', compiled' if subject.compile else ''}{optimizer}{quantised}"


def layout_line(layout: Layout) -> str:
    mesh = f"pp {layout.pp} × {submesh(layout)}"
    count = f"{layout.microbatches} microbatch{'' if layout.microbatches == 1 else 'es'}"
    group = f" in groups of {layout.shard_group}" if _is_hybrid(layout) else ""
    chunks = f" with {layout.chunks} chunks" if (layout.chunks or 1) > 1 else ""
    schedule = f" under {layout.schedule}{chunks}" if layout.pp != 1 or chunks else ""
    return f"{mesh}, ZeRO-{layout.zero}{group}{_offload(layout)}, {count}{schedule}"


def _offload(layout: Layout) -> str:
    return "" if layout.offload in (None, "none") else f", offload {layout.offload}"


def submesh(shape: Layout | Stage) -> str:
    context = f" × cp {shape.cp}" if (shape.cp or 1) > 1 else ""
    return f"dp {_widths(shape.dp)}{context} × tp {_widths(shape.tp)}{_if_wide('ep', shape.ep)}"


def widths(shape: Layout | Stage) -> str:
    """For a column headed dp × tp."""
    return f"{_widths(shape.dp)} × {_widths(shape.tp)}{_if_wide('cp', shape.cp)}{_if_wide('ep', shape.ep)}"


def _if_wide(axis: str, ranks: int | None) -> str:
    return f", {axis} {ranks}" if (ranks or 1) > 1 else ""


def _is_hybrid(layout: Layout) -> bool:
    whole = layout.dp * (layout.cp or 1) if isinstance(layout.dp, int) else None
    return bool(layout.zero) and layout.shard_group not in (None, whole)


def _widths(widths: int | Sequence[int] | None) -> str:
    if not isinstance(widths, Sequence):
        return str(widths)
    return "/".join(map(str, widths if len(widths) <= 4 else [*widths[:2], "…", widths[-1]]))


def recomputed(stage: Stage) -> str:
    counts = Counter(block.level for block in stage.blocks if block.level != "none")
    return ", ".join(f"{count} {level}" for level, count in counts.items()) or "none"


def columns(layout: Layout) -> list[str]:
    """The mesh, the ZeRO level with any shard group, the microbatches, and the schedule with any chunks."""
    group = f"/{layout.shard_group}" if _is_hybrid(layout) else ""
    chunks = f" ×{layout.chunks}" if (layout.chunks or 1) > 1 else ""
    return [
        f"{layout.pp} × {widths(layout)}",
        f"{layout.zero}{group}{_offload(layout)}",
        str(layout.microbatches),
        f"{layout.schedule}{chunks}" if layout.pp != 1 or chunks else "",
    ]


def span(items: Sequence[object], between: str = "–") -> str:
    return between.join(map(str, dict.fromkeys([*items[:1], *items[-1:]])))


def rate(plan: Plan) -> tuple[str, str]:
    """The predicted amount, and what it is of."""
    return format_rate(per_second(plan)), "tokens a second" if plan.work.length else "rows a second"


def per_second(plan: Plan) -> float:
    return plan.subject.batch_rows * (plan.work.length or 1) / plan.step_seconds


def format_rate(amount: float) -> str:
    return format_count(round(amount)) if amount >= 100 else f"{amount:.3g}"


def microbatch_size(plan: Plan) -> tuple[int, str]:
    """Its rows over the whole data axis, and on one device of each submesh."""
    rows = plan.microbatch_rows(plan.subject.batch_rows)
    return rows, "/".join(dict.fromkeys(str(rows // stage.dp) for stage in plan.stages))
