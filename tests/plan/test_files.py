"""Plans as files, and the cache."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy

import stageplan as sp
from stageplan import Cluster, Layout, Plan
from stageplan.api import example
from stageplan.plan.matching import check_match
from tests.support.compare import Pair
from tests.support.models import Tagger, fast_links, token_loss, tokens

IDS, LABELS = tokens(vocabulary=16).values()
CPUS = Cluster.preset("cpu", devices_per_node=4)
NARROW = Layout(pp=1, tp=1, microbatches=1)  # where the search is not the subject
LAYOUT = Layout(pp=2, tp=2, microbatches=2, split_weights=True)


def planner_for(model=None, ids=IDS, loss_fn=token_loss, **options):
    return sp.Planner(model or Tagger(), ids, ids, loss_fn, **options)


@pytest.fixture(scope="module")
def plan():
    return planner_for().search(fast_links(4), LAYOUT)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_saved_plan_loads_equal_also_after_an_editor(plan, tmp_path, encoding):
    plan.save(tmp_path / "plan.json")
    text = (tmp_path / "plan.json").read_text()
    assert json.loads(text)["format_version"] == 12
    (tmp_path / "plan.json").write_text(text, encoding, newline="\r\n")
    assert Plan.load(tmp_path / "plan.json") == plan
    assert [path.name for path in tmp_path.iterdir()] == ["plan.json"]


def test_a_printed_plan_says_what_runs_where(plan):
    text = str(plan)
    for expected in ("pp 2 × dp 1 × tp 2", "2–3", "layers.*.up.weight", "receive buffers", "predicted", "alternatives"):
        assert expected in text
    assert max(map(len, text.splitlines())) <= 120


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[: len(text) // 2], "cut short"),
        (lambda text: "[]", "not a plan file"),
        (lambda text: text.replace('"format_version": 12', '"format_version": 13'), "newer than this release"),
        (lambda text: text.replace('"proven_best": true', '"proven_best": "maybe"'), "proven_best"),
        (lambda text: text.replace('"tp": 2', '"tp": 4', 1), "layout.pp, chunks, dp, cp, ep and tp"),
        (lambda text: text.replace('"zero": 0', '"zero": 7', 1), "Layout.zero"),
        (lambda text: text.replace('"sharding": 0', '"sharding": 9', 1), "stages.0.blocks"),
        (lambda text: text.replace('"stages": [', '"stages": [5, ', 1), "stages.0"),
    ],
)
def test_a_damaged_file_names_its_fault(plan, tmp_path, damage, message):
    plan.save(path := tmp_path / "plan.json")
    path.write_text(damage(path.read_text()))
    with pytest.raises(sp.InputError, match=message):
        Plan.load(path)


def test_one_plan_serves_other_graphs_and_refuses_other_models(ranks, plan, tmp_path):
    plan.save(path := tmp_path / "plan.json")

    def case():
        def other_loss(logits, labels):
            return token_loss(logits.tanh(), labels)

        for loss_fn, length in ((token_loss, 12), (token_loss, 1), (other_loss, 7)):
            ids, labels = IDS[:, :length], LABELS[:, -length:]
            pair = Pair(Tagger, ids, target=labels, loss_fn=loss_fn, plan=path, optimizer="adafactor")
            pair.step(ids, labels)
            assert pair.parallel.plan == plan

        frozen = Tagger()
        frozen.head.requires_grad_(False)
        lean = plan.model_copy(update={"subject": plan.subject.model_copy(update={"optimizer": "sgd"})})
        mismatches = {
            "Only the model has a parameter layers.2": {"model": Tagger(layers=3)},
            r"embedding.weight of shape \(16, 8\)": {"model": Tagger(17)},
            "head.weight is trainable": {"model": frozen},
            "mp_policy": {"mp_policy": MixedPrecisionPolicy(torch.bfloat16)},
            "pp=2, but the layout pins pp=4": {"layout": Layout(pp=4)},
            "cluster that differs": {"cluster": CPUS},
            "room for optimizer='sgd', and 'adamw' keeps more": {"plan": lean, "optimizer": torch.optim.AdamW},
            "for 2 devices, but the job has 4": {"plan": planner_for().search(Cluster.preset("cpu", 1, 2), NARROW)},
        }
        for message, options in mismatches.items():
            with pytest.raises(sp.PlanMismatch, match=message):
                sp.parallelize(
                    **{"model": Tagger(), "plan": plan} | options, inputs=IDS, target=LABELS, loss_fn=token_loss
                )
        with pytest.raises(sp.InputError, match="Cannot read the plan file"):
            sp.parallelize(Tagger(), IDS, plan=tmp_path / "missing.json")

    ranks(4).run(case)


def test_a_plan_goes_with_its_preset_once_that_is_retuned(monkeypatch):
    edited = CPUS.with_device(jitter=0.3)
    for_preset, for_edited = (planner_for().search(cluster, NARROW) for cluster in (CPUS, edited))
    preset = Cluster.preset
    monkeypatch.setattr(Cluster, "preset", classmethod(lambda _, *sizes: preset(*sizes).with_device(overlap=0.123)))
    retuned = Cluster.preset("cpu", 1, 4)
    for cluster in (CPUS, retuned):
        check_match(for_preset, for_preset.subject, 4, None, cluster)
    for plan, cluster in ((for_edited, retuned), (for_preset, edited), (for_preset, retuned.resized(2, 2))):
        with pytest.raises(sp.PlanMismatch, match="cluster that differs"):
            check_match(plan, plan.subject, 4, None, cluster)


def test_options_left_out_come_from_the_plan(ranks):
    policy = MixedPrecisionPolicy(torch.bfloat16)
    plan = planner_for(mp_policy=policy).search(Cluster.preset("cpu", 1, 1))

    def case():
        return sp.parallelize(Tagger(), IDS, target=LABELS, loss_fn=token_loss, plan=plan).predict(IDS).dtype

    assert ranks(1).run(case) == [torch.bfloat16]


@pytest.fixture
def searches(monkeypatch):
    calls, search = [], example.search
    monkeypatch.setattr(example, "search", lambda *args, **options: calls.append(args) or search(*args, **options))
    return calls


def test_the_cache_is_keyed_by_everything_that_the_plan_depends_on(tmp_path, searches):
    planner = planner_for()
    first = planner.search(CPUS, NARROW, cache=tmp_path)
    assert planner_for().search(CPUS, NARROW, cache=tmp_path) == first  # other weights, and no second search
    assert len(searches) == 1

    frozen, changed, policy = Tagger(), Tagger(), MixedPrecisionPolicy(torch.bfloat16)
    frozen.head.requires_grad_(False)
    changed.layers[1].norm = nn.LayerNorm(8, eps=1e-3)
    changes = [
        (planner_for(ids=IDS[:, :7]), CPUS, NARROW),
        (planner_for(ids=IDS[:4]), CPUS, NARROW),
        (planner_for(Tagger().double()), CPUS, NARROW),
        (planner_for(mp_policy=policy), CPUS, NARROW),
        (planner_for(Tagger().double(), mp_policy=policy), CPUS, NARROW),
        (planner_for(frozen), CPUS, NARROW),
        (planner_for(changed), CPUS, NARROW),
        (planner_for(loss_fn=lambda logits, labels: token_loss(logits, labels, label_smoothing=0.1)), CPUS, NARROW),
        (planner, Cluster.preset("cpu", 1, 4, memory_gib=1), NARROW),
        (planner, Cluster.preset("cpu", 1, 2), NARROW),
        (planner, CPUS, Layout(pp=2, tp=1)),
    ]
    for count, (planner, cluster, layout) in enumerate(changes, 2):
        planner.search(cluster, layout, cache=tmp_path)
        assert len(searches) == count


def test_a_truncated_entry_is_searched_again(tmp_path, searches):
    planner = planner_for()
    first = planner.search(CPUS, NARROW, cache=tmp_path)
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes()[:100])
    assert planner.search(CPUS, NARROW, cache=tmp_path) == first == Plan.load(entry)
    assert len(searches) == 2


def test_two_jobs_never_leave_a_torn_file(ranks, plan, tmp_path):
    def job():
        found = planner_for().search(CPUS, NARROW, cache=tmp_path)
        (entry,) = tmp_path.glob("*.json")
        with ThreadPoolExecutor(1) as pool:
            writes = [pool.submit((found, plan)[at % 2].save, entry) for at in range(100)]
            while not writes[-1].done():
                Plan.load(entry)
        return [write.result() for write in writes]

    ranks(2).run(job)
    assert len(list(tmp_path.iterdir())) == 1


def test_a_cache_that_cannot_be_written_does_not_lose_the_plan(tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(UserWarning, match="not cached"):
        assert planner_for().search(CPUS, NARROW, cache=tmp_path / "file").stages
