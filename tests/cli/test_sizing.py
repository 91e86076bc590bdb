"""`stageplan plan` compares numbers of nodes, and says what a run takes."""

import json
import re
from pathlib import Path

import pytest

import stageplan as sp
from stageplan.cli import flags
from tests.support.command import stageplan
from tests.support.models import llama, mlp, randn
from tests.support.processes import run, script_in

JOB = "config.json", "--cluster", "cpu", "--devices-per-node", 1, "--batch", 8, "--seq-len", 16


@pytest.fixture(autouse=True)
def config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("config.json").write_text(json.dumps(llama(1).config.to_dict()))


def test_a_table_has_a_row_for_each_count_with_its_hours_and_cost():
    asked = "--nodes", "3, 1,2", "--tokens", "2B", "--price", 1.5, "--html", "sizes.html", "--pp", 1, "--dp", 2
    status, text = stageplan("plan", *JOB, *asked)
    one, two, three = (re.split(r"\s\s+", line) for line in text.splitlines() if line[:1].isdigit())
    assert status == 0 and "cannot be met" in one[-1] and "ZeRO" in two[-1] and three[0] == "3"
    rate, hours, cost = float(two[5].removesuffix("K")) * 1e3, float(two[6]), float(two[7])
    assert hours == pytest.approx(2e9 / rate / 3600, rel=0.01) and cost == pytest.approx(3 * hours, rel=0.01)
    page = Path("sizes.html").read_text()
    assert page.count("<rect") == 2 and "Tokens a second" in page and "<h2>Cost</h2>" in page


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (["--nodes", "1-4"], "--nodes takes"),
        (["--nodes", "1,2", "-o", "p"], "one plan"),
        (["--price", "nan"], "--price"),
    ],
)
def test_bad_flags_are_named(wrong, message):
    assert message in stageplan("plan", *JOB, *wrong)[0]


def test_tokens_are_read_as_people_write_them():
    assert [*map(flags.tokens, ["300b", " 1.5T", "2e10", "1,000,000", "1_000"])] == [3e11, 1.5e12, 2e10, 1e6, 1e3]
    for wrong in ("many", "1,5T"):
        with pytest.raises(sp.InputError, match="--tokens takes"):
            flags.tokens(wrong)


@pytest.mark.long
@pytest.mark.parametrize("more", [[], ["--quantize", "nf4"]], ids=str)
def test_a_plan_for_lora_trains_only_adapters_and_runs(ranks, tmp_path, more):
    status, text = stageplan("plan", *JOB, "--lora", 2, "--dtype", "bfloat16", "-o", "p.json", *more)
    subject = sp.Plan.load("p.json").subject
    assert bool(subject.quantised) == bool(more)
    assert status == 0 and all((name in subject.frozen) != ("lora_" in name) for name in subject.parameter_shapes)
    script = f"import os\nos.chdir({str(tmp_path)!r})\n{script_in(text)}"
    llama(1).save_pretrained("base")
    assert "WEIGHTS = None" in script
    for each in (script, script.replace("WEIGHTS = None", "WEIGHTS = 'base'")):
        ranks(1).run(lambda each=each: exec(each, {}))
    assert Path("trained/adapter_model.safetensors").exists()
    assert json.loads(Path("trained/adapter_config.json").read_text())["base_model_name_or_path"] == "base"
    assert "Rank 0 ran stage 0" in run("-m", "stageplan", "dry-run", JOB[0], "--plan", "p.json", "--steps", 1)


def test_offloaded_state_is_updated_on_all_cores_or_the_hosts_are_named():
    host = sp.Cluster.preset("rtx-4090", 1, 2).with_host_memory(64)
    host.save("roomy.toml"), host.with_host_memory(1e-6).save("tight.toml")
    asked = "config.json", "--batch", 8, "--seq-len", 16, "--offload", "state", "--pp", 1, "--tp", 1, "--cp", 1
    text = stageplan("plan", *asked, "--cluster", "roomy.toml")[1]
    assert "fused=True" in script_in(text) and "OMP_NUM_THREADS=$((($(nproc) + 1) / 2)) torchrun" in text
    assert "needs more memory on each host" in stageplan("plan", *asked, "--cluster", "tight.toml", "--nodes", "1,2")[1]


def test_where_nothing_fits_the_fewest_nodes_are_named_and_only_remedies_that_are_open():
    planner = sp.Planner(mlp(2, 256), randn(8, 256), loss_fn=lambda y, _: y.sum())
    cluster = sp.Cluster.preset("cpu", 1, 1, memory_gib=0.006)
    with pytest.raises(sp.NoPlanFits, match=r"(\d+) nodes, the fewest.*16-bit.*LoRA.*adafactor") as caught:
        planner.search(cluster)
    nodes = int(re.search(r"(\d+) nodes", str(caught.value))[1])
    assert "pins" not in str(caught.value) and planner.search(cluster.resized(nodes))
    with pytest.raises(sp.NoPlanFits):
        planner.search(cluster.resized(nodes - 1), time_limit=60)


def test_the_nodes_that_would_do_are_found_from_just_below_a_power_of_two():
    planner = sp.Planner(mlp(2, 256), randn(64, 256), loss_fn=lambda y, _: y.sum())
    layout = sp.Layout(pp=1, tp=1, zero=3, microbatches=1, recompute="none")
    needed = planner.search(sp.Cluster.preset("cpu", 32, 1), layout).peak_memory_bytes
    with pytest.raises(sp.NoPlanFits, match="32 nodes, the fewest"):
        planner.search(sp.Cluster.preset("cpu", 15, 1, memory_gib=1.001 * needed / 2**30), layout)
