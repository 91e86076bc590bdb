"""Whether a given plan is for this model, this job and these options."""

from stageplan.cluster.cluster import Cluster, preset_names
from stageplan.errors import PlanMismatch
from stageplan.plan.layout import Layout, one_or_each
from stageplan.plan.plan import Plan, Subject


def check_match(plan: Plan, subject: Subject, ranks: int, layout: Layout | None, cluster: Cluster | None) -> None:
    """Other input sizes, or other code around the same parameters, are no mismatch: the plan is adapted to them."""
    if difference := _difference(plan, subject, ranks, layout or Layout(), cluster):
        raise PlanMismatch(f"{difference}. Search again, or pass what the plan was made for.")


def _difference(plan: Plan, subject: Subject, ranks: int, layout: Layout, cluster: Cluster | None) -> str | None:
    planned = plan.subject
    if plan.cluster.devices != ranks:
        return f"The plan is for {plan.cluster.devices} devices, but the job has {ranks}"
    for name in {**planned.parameter_shapes, **subject.parameter_shapes}:
        before, now = planned.parameter_shapes.get(name), subject.parameter_shapes.get(name)
        if before is None or now is None:
            return f"Only the {'model' if before is None else 'plan'} has a parameter {name}"
        if before != now:
            return f"The plan is for a {name} of shape {tuple(before)}, but the model's is {tuple(now)}"
    for name in sorted(set(planned.frozen) ^ set(subject.frozen)):
        return f"The plan is for a model in which {name} is {'frozen' if name in planned.frozen else 'trainable'}"
    if planned.precision != subject.precision:
        return f"The plan's mp_policy is ({planned.precision}), not ({subject.precision})"
    if planned.master_weights != subject.master_weights:
        return f"The plan is for master_weights={planned.master_weights}, not {subject.master_weights}"
    if planned.compile != subject.compile:
        return f"The plan is for compile={planned.compile}, not {subject.compile}"
    if planned.batch_dims != subject.batch_dims:
        return f"The plan's batch_dims are {planned.batch_dims}, not {subject.batch_dims}"
    if cluster is not None and _as_planned(cluster, plan) != plan.cluster and cluster != _with_retuned_preset(plan):
        fields = [name for name in Cluster.model_fields if getattr(cluster, name) != getattr(plan.cluster, name)]
        return f"The plan is for a cluster that differs from the given one in {', '.join(fields)}"
    for name, pin in (({"cp": 1} if layout.dp or layout.tp else {}) | layout.pins()).items():
        chosen = getattr(plan.layout, name)
        if chosen != (one_or_each(pin) if name in ("dp", "tp") and isinstance(pin, list) else pin):
            return f"The plan has {name}={chosen!r}, but the layout pins {name}={pin!r}"
    return None


def _as_planned(cluster: Cluster, plan: Plan) -> Cluster:
    """Plans before format 5 do not say whether the device has the grouped kernel. A second model has less memory."""
    planned = plan.cluster.device
    share = min(planned.usable_share, cluster.device.usable_share)
    device = cluster.device.model_copy(update={"has_grouped_kernel": planned.has_grouped_kernel, "usable_share": share})
    return cluster.model_copy(update={"device": device})


def _with_retuned_preset(plan: Plan) -> Cluster | None:
    """The presets had other speeds before plan format 3."""
    if plan.work or (cluster := plan.cluster).name not in preset_names():
        return None
    sizes = cluster.nodes, cluster.devices_per_node, cluster.device.memory_gib, cluster.inter_node.gbit_per_node
    return Cluster.preset(cluster.name, *sizes)
