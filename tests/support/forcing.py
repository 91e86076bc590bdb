"""Plans that take a choice wherever it is offered, whatever it costs. They run anywhere, since a plan is plain data."""

import contextlib
import dataclasses
from unittest import mock

import stageplan as sp
from stageplan.plan.table import Table
from stageplan.search import shared
from stageplan.search.inner.stage import StageProblem
from stageplan.sharding.strategies import offered_strategies, strategies
from tests.support.models import fast_links


def _only_regathering(*arguments):
    found = offered_strategies(*arguments)
    replaced = {each.name.replace("G", "R") for each in found if "G" in each.inputs}
    return [each for each in found if each.name not in replaced]


def regathering(planner, ranks, cluster=fast_links, **pins):
    """Every product with a split weight gathers its input again in backward."""
    with mock.patch.object(shared, "offered_strategies", _only_regathering):
        plan = planner.search(cluster(ranks), sp.Layout(split_weights=True, **pins))
    names = [name for stage in plan.stages for each in stage.shardings for name in each.strategies]
    assert any("G" in name for name in names)
    return plan


def whole_for_a_step(planner, ranks, **pins):
    """Every weight rests split, and is gathered once for the step."""
    allowed = StageProblem._allowed

    def only_whole(problem, value):
        options, types = allowed(problem, value), problem._costs.port_types(value)
        return [at for at in options if types[at] == "W"] or options

    with mock.patch.object(StageProblem, "_allowed", only_whole):
        plan = planner.search(fast_links(ranks), sp.Layout(**pins))
    assert any("W" in each.inputs for stage in plan.stages for each in stage.shardings)
    return plan


@contextlib.contextmanager
def taking(*names):
    """Every region takes the first of these variants that it has."""

    def only(*arguments):
        found = offered_strategies(*arguments)
        return next(filter(None, ([each for each in found if each.variant == name] for name in names)), found)

    with mock.patch.object(shared, "offered_strategies", only):
        yield


def variant(name, planner, cluster, **pins):
    """Every region that has this variant takes it. The cluster may be a number of ranks."""
    with taking(name):
        plan = planner.search(fast_links(cluster) if isinstance(cluster, int) else cluster, sp.Layout(**pins))
    assert not name or any(name in each for stage in plan.stages for own in stage.shardings for each in own.strategies)
    return plan


def hidden_links(ranks):
    """A cluster on which the model axis's traffic is worth hiding."""
    cluster = fast_links(ranks).with_device(overlap=1.0)
    return cluster.model_copy(update={"intra_node": cluster.intra_node.model_copy(update={"gbytes_per_second": 0.1})})


def overlapped(planner, ranks, regathers=False, **pins):
    """Conversions run beside the linear layers."""
    if regathers:
        plan = regathering(planner, ranks, hidden_links, **pins)
    else:
        with mock.patch.object(shared, "offered_strategies", strategies):  # none of these gathers again
            plan = planner.search(hidden_links(ranks), sp.Layout(split_weights=True, **pins))
    found = {each.target[0] for stage in plan.stages for own in stage.shardings for each in own.overlapped}
    assert found >= {"S", "G" if regathers else "R"}
    return plan


def in_nodes(nodes, ranks):
    return fast_links(ranks // nodes).resized(nodes=nodes)


def random_order(draw, stages, microbatches, splits):
    """Any in which each pass follows what it needs."""
    done, deferred, order = [0] * (2 * stages), [[] for _ in range(stages)], []
    while ready := [
        *(at for at, count in enumerate(done) if count < (done[at - 1] if at else microbatches)),
        *(2 * stages + stage for stage in range(stages) if deferred[stage]),
    ]:
        if (at := draw.choice(ready)) >= 2 * stages:
            order.append((at - 2 * stages, "W", deferred[at - 2 * stages].pop(0)))
            continue
        stage, kind = (at, "F") if at < stages else (2 * stages - 1 - at, draw.choice("BII" if splits else "B"))
        order.append((stage, kind, done[at]))
        deferred[stage] += [done[at]] * (kind == "I")
        done[at] += 1
    return order


def with_a_random_table(plan, draw):
    schedule = plan.schedule
    table = Table.of(
        random_order(draw, schedule.stages, schedule.microbatches, draw.random() < 0.7), schedule.is_v_shaped
    )
    return sp.Plan(**dict(plan) | {"layout": dataclasses.replace(plan.layout, schedule="custom"), "table": table})
