"""Under torchrun every rank has its own hash seed, and so its own order of a set. All must trace one graph."""

import json
import sys

import pytest
import torch
from torch import nn

import stageplan as sp
from tests.support import processes
from tests.support.compare import matches
from tests.support.families import FAMILIES, padded_tokens
from tests.support.marks import few_by_default
from tests.support.models import Calling, Layer, randn
from tests.support.sparse import SPARSE_FAMILIES, sparse

NAMES, X = ("sound", "text", "image"), randn(4, 8)
SEEDS = ("1", "3")


def branches(forward):
    return Calling(forward, stem=Layer(), heads=nn.ModuleDict({name: Layer() for name in NAMES}), shared=Layer())


def added_up(model, x, names=set(NAMES)):  # noqa: B006
    hidden, total = model.stem(x), 0
    for name in names:
        total = total + model.heads[name](hidden).square().mean() * len(name)
    return total


def by_name(model, x, names=set(NAMES)):  # noqa: B006
    found = {name: model.shared(model.heads[name](x) * torch.tensor(float(ord(name[0])))) for name in names}
    return (found["sound"] * found["text"] - found["image"]).mean()


def stacked(model, x, names=set(NAMES)):  # noqa: B006
    return torch.stack([model.heads[name](x).square().mean() for name in names]).mean()


def with_metrics(model, x, names=set(NAMES)):  # noqa: B006
    terms = {name: model.heads[name](x).square().mean() for name in names}
    return sum(terms.values()), terms


def chained(model, x, names=set(NAMES)):  # noqa: B006
    for name in names:
        x = model.heads[name](x)
    return x.mean()


LOOPS = {each.__name__: each for each in (added_up, by_name, stacked, with_metrics)}


def fingerprint(name):
    if name in LOOPS or name == "chained":
        planner = sp.Planner(branches(LOOPS.get(name, chained)), X, loss_fn=lambda output, _: output)
    else:
        build, make_batch = FAMILIES.get(name) or (lambda: sparse(name, **SPARSE_FAMILIES[name]), padded_tokens)
        planner = sp.Planner(build(), make_batch())
    return planner._example.subject.graph_fingerprint


def under_each_seed(names):
    with (
        processes.python(__file__, *names, environment={"PYTHONHASHSEED": SEEDS[0]}) as first,
        processes.python(__file__, *names, environment={"PYTHONHASHSEED": SEEDS[1]}) as second,
    ):
        return [json.loads(processes.output_of(each)) for each in (first, second)]


def test_loops_over_sets_give_one_graph_unless_the_result_depends_on_their_order():
    first, second = under_each_seed([*LOOPS, "chained"])
    assert {name for name in first if first[name] != second[name]} == {"chained", "names", "layer types"}


@pytest.mark.long
def test_every_family_gives_one_graph():
    first, second = under_each_seed([*FAMILIES, *SPARSE_FAMILIES])
    assert {name for name in first if first[name] != second[name]} == {"names", "layer types"}


@pytest.mark.parametrize("forward", few_by_default(LOOPS.values(), added_up))
def test_a_loop_whose_passes_were_sorted_matches(ranks, forward):
    def case():
        model = lambda: branches(lambda m, x: forward(m, x, NAMES[::-1]))  # noqa: E731
        matches(model, X, sp.Layout(pp=2, microbatches=2), loss_fn=lambda output, _: output)

    ranks(2).run(case)


@pytest.mark.long
def test_gemma_3_trains_under_torchrun_with_a_plan_from_another_process(tmp_path):
    build, make_batch = FAMILIES["Gemma 3"]
    plan = sp.Planner(build(), make_batch()).search(sp.Cluster.preset("cpu", 1, 4), sp.Layout(pp=2, tp=2))
    plan.save(tmp_path / "plan.json")
    assert processes.run_with_own_hash_seeds(4, __file__, tmp_path / "plan.json").count("it matches") == 4


if __name__ == "__main__" and sys.argv[1].endswith(".json"):
    matches(FAMILIES["Gemma 3"][0], FAMILIES["Gemma 3"][1](), plan=sys.argv[1])
    print("it matches")
elif __name__ == "__main__":
    orders = {"names": list(set(NAMES)), "layer types": list({"sliding_attention", "full_attention"})}
    print(json.dumps(orders | {name: fingerprint(name) for name in sys.argv[1:]}))
