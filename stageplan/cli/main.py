"""The commands and their flags. Each command imports what it needs, so that `--help` does not wait for torch."""

import math
import os
import sys
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from stageplan.cli import flags
from stageplan.cli.script import Code, usage
from stageplan.cluster.cluster import Cluster, preset_names
from stageplan.errors import InputError, LayoutError, NoPlanFits, StageplanError
from stageplan.files import write_text
from stageplan.limits import MOST_ROW_TOKENS, MOST_ROWS
from stageplan.plan.plan import Plan
from stageplan.report.progress import status
from stageplan.report.sizing import Size, Sizing
from stageplan.report.text import printable
from stageplan.report.units import format_bytes
from stageplan.version import __version__

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _version(is_asked: bool) -> None:
    if is_asked:
        print(f"stageplan {__version__}")
        raise typer.Exit


@app.callback()
def _(version: Annotated[bool, Option("--version", help="Print the release.", callback=_version)] = False) -> None:
    """Find the fastest pipeline, FSDP and tensor-parallel plan for a PyTorch model on a cluster."""


@app.command()
@flags.with_search_flags
def plan(
    given: flags.SearchFlags,
    model: flags.Model,
    cluster: Annotated[str, Option(help=f"A TOML file, or one of {', '.join(preset_names())}.")],
    tokens: Annotated[
        str | None, Option(metavar="N", help="Of the whole run, such as 300B. It adds the hours.")
    ] = None,
    price: Annotated[float | None, Option(help="Of one device for an hour. It adds the cost.")] = None,
) -> None:
    """Search for a plan, or compare numbers of nodes. It needs a model's config, and neither its weights nor a GPU."""
    layout, named, run_tokens = flags.layout(given), flags.cluster(cluster), flags.tokens(tokens)
    sizes = given.devices_per_node, given.memory_gib, given.inter_node_gbit
    machines, *larger = (named.resized(nodes, *sizes) for nodes in flags.node_counts(given.nodes))
    if larger and given.output:
        raise InputError("--output saves one plan. Give --nodes the one count that you have chosen.")
    if price is not None and not 0 < price < math.inf:
        raise InputError(f"--price must be a positive number, not {price:g}.")
    flags.check_outputs([given.output, given.html], [model, cluster])
    with status("Building the model", quiet_seconds=0) as report:
        from stageplan.api.planner import Planner
        from stageplan.cli.models import load_for

        source, options = load_for(model, given, machines)
        report("Capturing the model")
        example = Planner(source.model, source.inputs, **options)._example

    def size(each: Cluster) -> Size:
        try:
            return Size(each, example.search(each, layout, given.cache, given.time_limit, counts_nodes=False))
        except NoPlanFits as error:
            least = error.least_memory_bytes
            needs = f"{format_bytes(least, True)} a device" if least else "more memory on each host"
            return Size(each, None, f"nothing fits: it needs {needs}")
        except LayoutError as error:
            return Size(each, None, str(error))

    sizing = Sizing([size(each) for each in (machines, *larger)] if larger else [], run_tokens, price)
    if sizing.plans:
        _show(sizing, given.html)
        return
    for each in sizing.sizes:
        print(printable(f"--nodes {each.cluster.nodes}: {each.why_not}"))
    found = example.search([machines, *larger][-1], layout, given.cache, given.time_limit)  # or it says what would do
    run = Sizing([Size(machines, found)], run_tokens, price) if run_tokens or price else None
    _hand_over(found, source.model_code, source.data_code(example.capture.graph), given, run)


@app.command()
@flags.with_search_flags
def tune(
    given: flags.SearchFlags,
    model: flags.Model,
    trials: Annotated[int, Option(min=1, help="How many plans to time.")] = 4,
    cluster: Annotated[str | None, Option(help="As for plan. The default is the running job's.")] = None,
) -> None:
    """Time the likeliest plans on the running job, and keep the fastest.

    Start it as a training script: torchrun --nproc-per-node 8 -m stageplan tune MODEL -o plan.json
    """
    from stageplan.api.running_cluster import running_cluster
    from stageplan.api.trials import fastest_plan
    from stageplan.cli.models import example_of, load_for
    from stageplan.cluster.detect import detected
    from stageplan.runtime.distributed.job import Job

    def of_the_jobs_size(named: Cluster) -> Cluster:
        """Unless a flag says otherwise."""
        running = detected()[0]
        nodes, *others = flags.node_counts(given.nodes)
        if others:
            raise InputError("tune runs on the job's own nodes, so --nodes takes one count.")
        nodes, devices_per_node = nodes or running.nodes, given.devices_per_node or running.devices_per_node
        return named.resized(nodes, devices_per_node, given.memory_gib, given.inter_node_gbit)

    layout, job = flags.layout(given), Job(timeout_seconds=3600)  # the first step of a trial may have to compile
    job.from_first_rank(lambda: flags.check_outputs([given.output, given.html], [model, *filter(None, [cluster])]))
    named = (
        job.from_first_rank(lambda: flags.cluster(cluster))
        if cluster
        else running_cluster(job, None, layout, given.cache)
    )
    machines = running_cluster(job, job.from_first_rank(lambda: of_the_jobs_size(named)), layout, None)
    source, options = job.together(lambda: load_for(model, given, machines))
    example, batch = example_of(job, source.model, source.inputs, options)
    found = fastest_plan(job, example, batch, machines, layout, trials, given.cache, given.time_limit)
    job.from_first_rank(lambda: _hand_over(found, source.model_code, source.data_code(example.capture.graph), given))


def _hand_over(
    plan: Plan, model_code: Code, data_code: Code, given: flags.SearchFlags, run: Sizing | None = None
) -> None:
    if given.output:
        plan.save(given.output)
    _show(plan, given.html)
    if run:
        print(f"\n{run}")
    print(printable(usage(plan, model_code, data_code, given.output)))


@app.command()
def show(plan: Annotated[Path, Argument(help="A saved plan.")], html: flags.Html = None) -> None:
    """Explain a saved plan."""
    flags.check_outputs([html], [plan])
    _show(Plan.load(plan), html)


def _show(plan: Plan | Sizing, html: Path | None) -> None:
    if html:  # first, since the reader of a pipe may not wait for all the text
        with status("Drawing the report", quiet_seconds=0):
            from stageplan.report.page import render, render_sizing

            write_text(html, render(plan) if isinstance(plan, Plan) else render_sizing(plan), "the report")
    print(plan, flush=True)
    if html:
        print(printable(f"\nThe report is in {html}."))


@app.command()
def dry_run(
    model: flags.Model,
    plan: Annotated[Path, Option(help="A saved plan for that model.")],
    rank: Annotated[int, Option(min=0)] = 0,
    steps: Annotated[int, Option(min=1, help="To time, after a first one.")] = 2,
) -> None:
    """Run one rank's work alone, on a fake process group."""
    saved = Plan.load(plan)
    if rank >= saved.cluster.devices:
        raise InputError(f"The plan has the ranks 0 to {saved.cluster.devices - 1}, so there is no --rank {rank}.")
    with status("Building the model", quiet_seconds=0) as report:
        from stageplan.cli.dry_run import run_alone

        outcome = run_alone(model, saved, rank, steps, report)
    print(printable(outcome))


@app.command()
def check(
    model: Annotated[
        str | None, Argument(help="As for plan. It must fit on one device. The default is built in.")
    ] = None,
    batch: Annotated[
        int | None, Option(min=1, max=MOST_ROWS, help="Rows in a whole batch. The default is 4 for each rank.")
    ] = None,
    seq_len: Annotated[
        int | None, Option(min=1, max=MOST_ROW_TOKENS, help="Tokens in a row. The default is 32.")
    ] = None,
    timeout: Annotated[float, Option(min=1, max=10**6, help="Seconds, after which a layout is taken to hang.")] = 300,
) -> None:
    """Compare the gradients under each kind of layout with one process's, on the running job.

    Start it as a training script: torchrun --nproc-per-node 8 -m stageplan check
    """
    import torch

    from stageplan.cli import check
    from stageplan.cli.models import load
    from stageplan.runtime.distributed.job import Job

    if model is None and (batch or seq_len):
        raise InputError("--batch and --seq-len are for a MODEL. The built-in models have their own.")
    job = Job(timeout)

    def own_cases() -> list[Any]:
        assert model
        torch.manual_seed(0)
        return check.own_cases(load(model, batch, seq_len, usual=(4 * job.ranks, 32)), job.ranks)

    cases = job.together(own_cases) if model else check.built_in_cases(job.ranks)
    matches = check.check(job, cases, model is not None, timeout)
    job.gather(None)  # torchrun ends the others as soon as one rank exits, and rank 0 may not have printed yet
    raise typer.Exit(0 if matches else 1)


@app.command()
def calibrate(output: Annotated[Path, Option("--output", "-o", help="The cluster file to write.")]) -> None:
    """Measure the running job's devices and links.

    Start it as a training script: torchrun --nproc-per-node 8 -m stageplan calibrate -o cluster.toml
    """
    from stageplan.runtime.distributed.job import Job
    from stageplan.runtime.measuring.calibration import calibrate

    job = Job(timeout_seconds=600)
    job.from_first_rank(lambda: flags.check_outputs([output], []))
    cluster = calibrate(job)
    job.from_first_rank(lambda: cluster.save(output))
    if job.rank == 0:
        alone = " Start this under torchrun to measure links too." if cluster.devices == 1 else ""
        print(printable(f"Measured {cluster.nodes} × {cluster.devices_per_node} devices, into {output}.{alone}"))


def main() -> None:
    """An error is a few lines and a status of 1. With STAGEPLAN_TRACEBACK=1 it is Python's own."""
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    with warnings.catch_warnings():
        warnings.showwarning = _warn
        try:
            app(prog_name="stageplan")
        except Exception as error:
            if os.environ.get("STAGEPLAN_TRACEBACK"):
                raise
            said = str(error)
            if not isinstance(error, StageplanError):
                cause = " ".join(said.strip().splitlines()[:3])
                said = f"{type(error).__name__}: {cause}\nSet STAGEPLAN_TRACEBACK=1 to see where it arose."
            sys.exit(printable(f"error: {said}"))


def _warn(message: object, *_: object, **__: object) -> None:
    print(printable(f"warning: {message}"), file=sys.stderr)
