"""The repeated layers inside an eager region are gathered, and can be recomputed, one at a time."""

import contextlib

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import stageplan as sp
from stageplan.runtime.peak_memory import PeakMemory
from tests.support import eager, forcing
from tests.support.compare import Pair, assert_near, whole_gradients
from tests.support.eager import Part, mse, rows
from tests.support.marks import few_by_default, long
from tests.support.models import Calling, Layer, fast_links, randn, roughened

ZERO_3 = {"dp": 2, "zero": 3, "microbatches": 1, "recompute": "none"}


def lent(parallel):
    """The weights that a layer gathers for itself."""
    parameters = parallel._runtime.parameters
    return set(parameters.loans(list(parameters.held)))


def in_layers(model):
    return {name for name, _ in model.named_parameters() if "layers." in name}


def between_traced(stack):
    def forward(m, x, counts):
        return m.last(m.stack(m.first(x), counts))

    return roughened(Calling(forward, first=Layer(), stack=stack, last=nn.Sequential(Layer(), Layer())))


def with_one_frozen():
    model = eager.Repeating()
    model.layers[1].requires_grad_(False)
    return model


BRANCHING = {
    "recomputed": (eager.Repeating, {"microbatches": 2, "recompute": "full"}),
    "plain": (eager.Repeating, {}),
    "frozen layer": (with_one_frozen, {"recompute": "selective"}),
    "frozen": (lambda: between_traced(eager.Repeating().requires_grad_(False)), {}),
    "cp": (lambda: between_traced(eager.Repeating()), {"dp": 1, "cp": 2}),
    "dp cp": (lambda: between_traced(eager.Repeating()), {"cp": 2}),
    "tp": (lambda: between_traced(eager.Repeating()), {"tp": 2, "shard": {"stack.layers.*.up.weight": 0}}),
    "hsdp": (eager.Repeating, {"dp": 4, "shard_group": 2}),
    "1f1b": (lambda: between_traced(eager.Repeating()), {"pp": 2, "microbatches": 2, "schedule": "1f1b"}),
    "zbv": (lambda: between_traced(eager.Repeating()), {"pp": 2, "microbatches": 2, "schedule": "zbv"}),
}


def with_own_branches(case, **options):
    (build, pins), (x, y), once = BRANCHING[case], rows(), torch.ones(8, 3, dtype=torch.long)
    cluster = fast_links(torch.distributed.get_world_size())
    pair = Pair(build, (x, once), sp.Layout(**ZERO_3 | pins), target=y, loss_fn=mse, cluster=cluster, **options)
    uneven = torch.tensor([[0, 0, 0]] * 4 + [[0, 1, 0], [3, 0, 0], [0, 2, 0], [1, 1, 0]])
    pair.step((x, uneven), y)  # the probe sees it too, and nothing uses the last layer
    pair.step((x, once), y)
    pair.evaluate((x, uneven.flip(0)), y)
    assert lent(pair.parallel) == {
        name for name in in_layers(pair.model) if name in pair.parallel._runtime.parameters.held
    }


@pytest.mark.parametrize("case", few_by_default(BRANCHING, "recomputed"))
def test_ranks_may_skip_a_layer_or_call_it_again(ranks, case):
    pins = ZERO_3 | BRANCHING[case][1]
    ranks(pins["dp"] * pins.get("cp", 1) * pins.get("tp", 1) * pins.get("pp", 1)).run(with_own_branches, case)


@pytest.mark.long
@pytest.mark.own_captures
def test_they_may_in_a_compiled_model_too(ranks):
    def run():
        with torch.compiler.set_stance(force_backend="aot_eager"):
            with_own_branches("recomputed", compile=True)
            with_own_branches("cp", compile=True)

    ranks(2).run(run)


def stack_of(step, layer=Layer):
    """`step(layers, number, x)` runs one layer."""

    def forward(m, x):
        for number in range(len(m.layers)):
            x = step(m.layers, number, x if x.isfinite().all() else x.nan_to_num())
        return x

    return lambda: roughened(Calling(forward, layers=nn.ModuleList(layer() for _ in range(3))))


def catching(layers, at, x):
    if at == 1 and x.abs().max() > 50:
        with contextlib.suppress(RuntimeError):
            layers[at](x[..., :3])
    return layers[at](x)


def without_gradient(mode):
    def step(layers, at, x):
        with mode(at == 0):
            x = layers[at](x)
        return x.clone()

    return step


def asking(layers, at, x):
    weight = layers[at].up.weight
    with torch.set_grad_enabled(weight.requires_grad):
        return layers[at](x.type_as(weight).to(weight.device)) / len(weight)


def recurrent():
    return Calling(lambda m, x: m.gru(x)[0], gru=nn.GRU(8, 8, batch_first=True))


def giving_its_bias():
    return Part(lambda part, x: (part.linear(x), part.linear.bias[None]))


def warming_up(part, x):
    part.calls += 1
    return x + part.linear(x) * part.calls / 4


def substituting(layers, at, x):
    return torch.func.functional_call(layers[at], {"up.bias": torch.ones(16)}, x)


def keeping_a_view(part, x):
    part.linear.last = part.linear.bias[None]
    return part.linear(x)


def with_a_frozen_bias():
    part = Part(lambda part, x: (part.linear(x), part.linear.bias))
    part.linear.bias.requires_grad_(False)
    return part


def if_large(usual, rare):
    return lambda layers, at, x: (rare if x.abs().max() > 50 else usual)(layers[at], x)


def scaled():
    return Calling(lambda m, x, gain: m.linear(x) * gain, linear=nn.Linear(8, 8), gain=nn.Parameter(torch.ones(8)))


STACKS = {
    "a count on a layer": (stack_of(lambda layers, at, x: layers[at](x), lambda: Part(warming_up, calls=0)), ""),
    "a substitute": (stack_of(substituting), ""),
    "a weight as an argument": (stack_of(lambda layers, at, x: layers[at](x, layers[at].gain), scaled), "gain"),
    "a view that is stored": (
        stack_of(if_large(lambda p, x: p(x), lambda p, x: p(x) + p.linear.last), lambda: Part(keeping_a_view)),
        "bias",
    ),
    "a weight that is returned": (
        stack_of(if_large(lambda p, x: p(x)[0], lambda p, x: torch.add(*p(x))), with_a_frozen_bias),
        "",
    ),
    "a rare checkpoint": (
        stack_of(if_large(lambda p, x: p(x), lambda p, x: checkpoint(p, x, use_reentrant=False))),
        "",
    ),
    "an error that is caught": (stack_of(catching), ""),
    "no_grad": (stack_of(without_gradient(lambda is_off: torch.set_grad_enabled(not is_off))), ""),
    "inference mode": (stack_of(without_gradient(torch.inference_mode)), ""),
    "the form of a weight": (stack_of(asking), ""),
    "backwards": (stack_of(lambda layers, at, x: layers[2 - at](x)), ""),
    "recurrent": (stack_of(lambda layers, at, x: layers[at](x), recurrent), ""),
    "checkpoint": (stack_of(lambda layers, at, x: checkpoint(layers[at], x, use_reentrant=False)), ""),
    "a weight outside": (stack_of(lambda layers, at, x: layers[at](x) * layers[at].up.weight.std()), "up.weight"),
    "a view that leaves": (stack_of(lambda layers, at, x: torch.mul(*layers[at](x)), giving_its_bias), "bias"),
    "twice": (stack_of(lambda layers, at, x: layers[at](layers[at](x) if at == 1 else x)), "layers.1"),
    "vmap": (stack_of(lambda layers, at, x: (torch.vmap(layers[at]) if at == 1 else layers[at])(x)), "layers.1"),
}


@pytest.mark.parametrize("case", few_by_default(STACKS, "a count on a layer"))
def test_what_is_used_outside_one_call_of_its_layer_stays_gathered(ranks, case):
    def run():
        (build, kept), (x, y) = STACKS[case], rows()
        pair = Pair(build, x, sp.Layout(**ZERO_3), target=y, loss_fn=mse)
        x[0, 0, 0] = 1e3
        pair.step(x, y)
        pair.step(x, y)
        assert lent(pair.parallel) == {name for name in in_layers(pair.model) if not (kept and kept in name)}

    ranks(2).run(run)


@pytest.mark.long
def test_a_rare_use_of_a_weight_outside_its_layer_names_the_remedy(ranks):
    def run():
        build = stack_of(lambda layers, at, x: layers[at](x) * (layers[0].up.weight.std() if x.max() > 1e4 else 1))
        x, y = rows()
        Pair(build, x, sp.Layout(**ZERO_3 | {"zero": 2}), target=y, loss_fn=mse).step(x.abs() * 1e6, y)
        parallel = sp.parallelize(build(), x, target=y, loss_fn=mse, layout=sp.Layout(**ZERO_3))
        parallel.step(x, y)
        with pytest.raises(sp.RankFailure, match=r"outside that layer's call.*Layout\(zero=2\)"):
            parallel.step(x.abs() * 1e6, y)

    ranks(2).run(run)


@pytest.mark.long
@pytest.mark.parametrize("level", ["none", "full"])
def test_a_step_holds_only_a_few_layers_and_stays_within_the_estimate(ranks, level):
    def run():
        def forward(m, x):
            for layer in m.layers:
                x = layer(x if x.isfinite().all() else x.nan_to_num())
            return x

        layers = nn.ModuleList(nn.Sequential(nn.Linear(512, 512), nn.Tanh()) for _ in range(24))
        model, x, layout = Calling(forward, layers=layers), randn(8, 512), sp.Layout(**ZERO_3 | {"recompute": level})
        parallel = sp.parallelize(model, x, target=x, loss_fn=mse, layout=layout)
        parallel.step(x, x)
        with PeakMemory() as meter:
            parallel.step(x, x)
        memory = parallel.plan.stages[0].memory
        at_rest = memory.parameters + memory.gradients
        return meter.peak - at_rest, memory.total - memory.optimizer - at_rest, 2 * memory.parameters

    for measured, estimate, weights in ranks(2).run(run):
        assert measured < weights / 3 and measured <= 1.05 * estimate, (measured, estimate, weights)


def in_two_parts(part, x):
    first = checkpoint(lambda x: part.linear(x).tanh(), x, use_reentrant=False)
    return x + checkpoint(part.linear, first, use_reentrant=False).sin()


@pytest.mark.parametrize(
    ("variant", "level"), [("", "none"), long("recomputed layers", "none"), long("recomputed layers", "full")]
)
def test_the_users_own_checkpoints_are_plain_calls(ranks, variant, level):
    def run():
        build = stack_of(
            lambda layers, at, x: checkpoint(layers[at], x, use_reentrant=False), lambda: Part(in_two_parts)
        )
        x, y = rows()
        plan = forcing.variant(variant, sp.Planner(build(), x, y, mse), 1, recompute=level)
        Pair(build, x, target=y, loss_fn=mse, plan=plan).step(x, y)

    ranks(1).run(run)


def test_a_write_to_what_a_checkpoint_would_compute_again_is_refused():
    def step(layers, at, x):
        return checkpoint(layers[at], x, use_reentrant=False).add_(x)

    with pytest.raises(sp.CaptureError, match="writes in place to a tensor that is needed for the backward"):
        sp.Planner(stack_of(step, lambda: nn.Sequential(nn.Linear(8, 8), nn.ReLU()))(), *rows(), mse)


@pytest.mark.long
def test_the_rounding_of_a_regions_own_autocast_is_no_interaction():
    def step(layers, at, x):
        with torch.autocast("cpu", torch.bfloat16):
            return layers[at](x)

    plan = sp.Planner(stack_of(step)(), *rows(), mse).search(fast_links(1), sp.Layout(microbatches=2))
    assert [region.on_whole_batch for region in plan.eager] == [False]


def tower_under(variant, noise=0.0, **pins):
    torch.manual_seed(0)
    (x, y), ranks = rows(), torch.distributed.get_world_size()
    plan = forcing.variant(variant, sp.Planner(eager.Tower(noise=noise), x, y, mse), ranks, **pins)
    return Pair(lambda: eager.Tower(noise=noise), x, target=y, loss_fn=mse, plan=plan)


@pytest.mark.parametrize(("zero", "level"), [(3, "none"), long(0, "full")])
def test_a_regions_layers_can_be_recomputed(ranks, zero, level):
    def run():
        pair = tower_under("recomputed layers", dp=2, zero=zero, microbatches=2, recompute=level)
        pair.step(*rows())
        pair.step(*rows(5, 4, seed=2))

    ranks(2).run(run)


@pytest.mark.long
def test_recomputed_layers_draw_what_they_drew(ranks):
    def gradients(variant):
        pair = tower_under(variant, noise=0.3, microbatches=2, recompute="none")
        pair.parallel.step(*rows())
        found = whole_gradients(pair.parallel)
        pair.parallel.close()
        return found

    def run():
        for (name, kept), again in zip(gradients("").items(), gradients("recomputed layers").values()):
            assert_near(again, kept, name)

    ranks(1).run(run)


@pytest.mark.long
def test_the_search_recomputes_them_where_memory_is_short():
    planner = sp.Planner(eager.Tower(16), *rows(64, 2048), mse)
    cluster, pins = sp.Cluster.preset("cpu", devices_per_node=1), sp.Layout(microbatches=1)
    free = planner.search(cluster, pins)
    tight = planner.search(cluster.with_device(memory_gib=0.5 * free.peak_memory_bytes / 2**30), pins)
    assert "recomputes its layers" in str(tight) and "recomputes its layers" not in str(free)
