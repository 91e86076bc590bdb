"""Whether a given plan is for this model, this job and these options."""

from stageplan.cluster.cluster import Cluster
from stageplan.errors import PlanMismatch
from stageplan.plan.layout import Layout, one_or_each
from stageplan.plan.optimizers import OPTIMIZERS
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
    for option in ("master_weights", "compile"):
        if getattr(planned, option) != getattr(subject, option):
            return f"The plan is for {option}={getattr(planned, option)}, not {getattr(subject, option)}"
    if OPTIMIZERS[planned.optimizer].state_bytes(4) < OPTIMIZERS[subject.optimizer].state_bytes(4):
        return f"The plan leaves room for optimizer={planned.optimizer!r}, and {subject.optimizer!r} keeps more state"
    if planned.batch_dims != subject.batch_dims:
        return f"The plan's batch_dims are {planned.batch_dims}, not {subject.batch_dims}"
    if cluster is not None and (fields := _cluster_differences(plan, cluster)):
        return f"The plan is for a cluster that differs from the given one in {', '.join(fields)}"
    implied = {"cp": 1} if layout.dp or layout.tp else {}
    for name, pin in (implied | layout.pins()).items():
        chosen = getattr(plan.layout, name)
        if chosen != (one_or_each(pin) if name in ("dp", "tp") and isinstance(pin, list) else pin):
            return f"The plan has {name}={chosen!r}, but the layout pins {name}={pin!r}"
    return None


def _cluster_differences(plan: Plan, given: Cluster) -> list[str]:
    planned = plan.cluster
    if plan.is_for_preset and given == planned.as_preset():
        return []
    # A plan may leave memory to other models. And its experts run with whichever kernel the device turns out to have.
    usable_share = min(planned.device.usable_share, given.device.usable_share)
    given = given.with_device(usable_share=usable_share, has_grouped_kernel=planned.device.has_grouped_kernel)
    if not given.host or plan.host_bytes <= given.host.usable_bytes:
        given = given.model_copy(update={"host": planned.host})
    return [name for name in Cluster.model_fields if getattr(given, name) != getattr(planned, name)]
