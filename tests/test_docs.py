"""The manual's examples run, a page at a time on four ranks, and its links and names are real."""

import contextlib
import io
import os
import re
import shlex
import shutil

import pytest
import typer

import stageplan as sp
from stageplan.cli.main import app
from stageplan.lower.codegen import LoweringContext, lower_block
from stageplan.lower.program import Program
from stageplan.sharding.collectives import Axis
from stageplan.sharding.strategies import strategies
from tests.support.graphs import CPU
from tests.support.models import llama
from tests.support.processes import EXAMPLES, ROOT, numbers

PAGES = {path.name: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text("utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_a_pages_python_runs(ranks, page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(EXAMPLES, "examples")
    shutil.copy(ROOT / "README.md", ".")
    llama(2).save_pretrained("pretrained")
    if page == "getting-started.md":  # whose script loads the plan that its command saves
        command = next(block for block in blocks(page, "sh") if block.startswith("stageplan plan"))
        app(shlex.split(command.replace("\\\n", ""))[1:], standalone_mode=False)
    code = "\n".join(blocks(page, "python"))

    def run():
        os.chdir(tmp_path)
        with contextlib.redirect_stdout(io.StringIO()) as output:
            exec(code, {"__name__": "__main__"})
        return output.getvalue()

    losses = numbers("loss", ranks(4 if "parallel" in code else 1).run(run)[0])
    assert "loss {loss" not in code or losses[-1] < losses[0]


def test_the_architectures_strategies_and_code_are_the_real_ones():
    exec(blocks("architecture.md", "python")[0], names := {})
    program = Program(names["planner"]._example.capture, names["plan"])
    *_, listed, _, code = blocks("architecture.md", "text")
    first = strategies(program.graph.operators[0], 2, program.capture.sizes)
    assert [line.split("  ")[0] for line in listed.splitlines()] == [strategy.name for strategy in first]
    context, last = LoweringContext(program.graph, program.capture.sizes, CPU, Axis(2)), program.stages[0][1]
    assert lower_block(context, last.block, last.sharding).code.startswith(code)


def test_the_cluster_file_loads(tmp_path):
    (tmp_path / "cluster.toml").write_text(blocks("clusters.md", "toml")[0])
    assert sp.Cluster.load(tmp_path / "cluster.toml").devices == 32


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for file, heading in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", PAGES[page].read_text("utf-8")):
        target = PAGES[page].parent / (file or page)
        assert target.exists(), file
        if heading:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], heading


def test_every_public_name_and_flag_is_documented():
    reference = PAGES["reference.md"].read_text("utf-8")
    assert [name for name in sp.__all__ if name not in reference or not getattr(sp, name)] == []
    commands = typer.main.get_command(app).commands.values()
    options = {option for command in commands for each in command.params for option in each.opts if option[0] == "-"}
    assert {option for option in options if option not in reference} == set()
