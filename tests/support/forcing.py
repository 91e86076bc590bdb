"""Plans that take a choice wherever it is offered, whatever it costs. They run anywhere, since a plan is plain data."""

from unittest import mock

import stageplan as sp
from stageplan.search import shared
from stageplan.search.inner.stage import StageProblem
from stageplan.sharding.strategies import offered_strategies
from tests.support.models import fast_links


def _only_regathering(*arguments):
    found = offered_strategies(*arguments)
    replaced = {each.name.replace("G", "R") for each in found if "G" in each.inputs}
    return [each for each in found if each.name not in replaced]


def regathering(planner, ranks, **pins):
    """Every product with a split weight gathers its input again in backward."""
    with mock.patch.object(shared, "offered_strategies", _only_regathering):
        plan = planner.search(fast_links(ranks), sp.Layout(split_weights=True, **pins))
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


def variant(name, planner, cluster, **pins):
    """Every region that has this variant takes it. The cluster may be a number of ranks."""

    def only(*arguments):
        found = offered_strategies(*arguments)
        return [each for each in found if each.variant == name] or found

    with mock.patch.object(shared, "offered_strategies", only):
        plan = planner.search(fast_links(cluster) if isinstance(cluster, int) else cluster, sp.Layout(**pins))
    assert not name or any(name in each for stage in plan.stages for own in stage.shardings for each in own.strategies)
    return plan
