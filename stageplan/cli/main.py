"""The commands and their flags. Each command imports what it needs, so that `--help` does not wait for torch."""

import os
import sys
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from stageplan.cli import flags
from stageplan.cli.script import usage
from stageplan.cluster.cluster import preset_names
from stageplan.errors import InputError, StageplanError
from stageplan.files import write_text
from stageplan.plan.layout import RECOMPUTE, Layout
from stageplan.plan.plan import Plan
from stageplan.plan.schedule import SCHEDULES
from stageplan.report.progress import status
from stageplan.report.text import printable
from stageplan.version import __version__

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

Model = Annotated[
    str,
    Argument(
        help="A Hugging Face name, folder or config.json, or package.module:function that returns (model, inputs).",
    ),
]
Html = Annotated[Path | None, Option(help="Write the report to this file.")]


def _version(is_asked: bool) -> None:
    if is_asked:
        print(f"stageplan {__version__}")
        raise typer.Exit


@app.callback()
def _(version: Annotated[bool, Option("--version", help="Print the release.", callback=_version)] = False) -> None:
    """Find the fastest pipeline, FSDP and tensor-parallel plan for a PyTorch model on a cluster."""


@app.command()
def plan(
    model: Model,
    cluster: Annotated[str, Option(help=f"A TOML file, or one of {', '.join(preset_names())}.")],
    nodes: Annotated[int | None, Option(help="The default is 1, or the file's.")] = None,
    batch: Annotated[int | None, Option(min=1, help="Rows in a whole batch, over all devices.")] = None,
    seq_len: Annotated[int | None, Option(min=1, max=2**20, help="Tokens in a row.")] = None,
    output: Annotated[Path | None, Option("--output", "-o", help="Save the plan to this file.")] = None,
    html: Html = None,
    devices_per_node: Annotated[int | None, Option(help="The default is 8, or the file's.")] = None,
    memory_gib: Annotated[float | None, Option(help="Of one device.")] = None,
    inter_node_gbit: Annotated[float | None, Option(help="The network's rate, for one node.")] = None,
    dtype: Annotated[
        flags.Dtype | None, Option(case_sensitive=False, help="To compute in. The default is bfloat16 on GPUs.")
    ] = None,
    compile: Annotated[bool, Option("--compile", help="Plan for torch.compile.")] = False,
    time_limit: Annotated[float | None, Option(min=0, help="Seconds, after which the best so far will do.")] = None,
    cache: Annotated[Path | None, Option(help="A folder of earlier plans.")] = None,
    pp: Annotated[int | None, Option(help="Pin the number of submeshes.")] = None,
    dp: Annotated[str | None, Option(metavar="N[,N...]", help="Pin the data axis, or each submesh's.")] = None,
    tp: Annotated[str | None, Option(metavar="N[,N...]", help="Pin the model axis, or each submesh's.")] = None,
    microbatches: Annotated[int | None, Option(help="Pin their count in a step.")] = None,
    schedule: Annotated[str | None, Option(help=f"Pin one of {', '.join(SCHEDULES)}.")] = None,
    chunks: Annotated[int | None, Option(help="Pin the stages on each submesh.")] = None,
    zero: Annotated[int | None, Option(help="Pin the ZeRO level, 0 to 3.")] = None,
    shard_group: Annotated[int | None, Option(help="Pin how many data-axis ranks share one copy.")] = None,
    recompute: Annotated[str | None, Option(help=f"Pin one of {', '.join(RECOMPUTE)}.")] = None,
    cuts: Annotated[str | None, Option(metavar="NAME[,NAME...]", help="Pin the modules that begin stages.")] = None,
    shard: Annotated[
        list[str] | None, Option(metavar="PATTERN=DIM", help="Pin a split dimension, or none. May be repeated.")
    ] = None,
    split_weights: Annotated[bool, Option("--split-weights", help="Split weights as Megatron does.")] = False,
) -> None:
    """Search for a plan. It needs a model's config, and neither its weights nor a GPU."""
    layout = Layout(
        pp=pp,
        dp=flags.widths("--dp", dp),
        tp=flags.widths("--tp", tp),
        microbatches=microbatches,
        schedule=schedule and schedule.lower(),
        chunks=chunks,
        zero=zero,
        shard_group=shard_group,
        recompute=recompute and recompute.lower(),
        cuts=None if cuts is None else flags.items(cuts),
        shard=flags.dimensions(shard) if shard else None,
        split_weights=split_weights,
    )
    machines = flags.cluster(cluster).resized(nodes, devices_per_node, memory_gib, inter_node_gbit)
    flags.check_outputs([output, html], [model, cluster])
    with status("Building the model", quiet_seconds=0) as report:
        from stageplan.api.planner import Planner
        from stageplan.cli.models import load, policy_for

        source = load(model, batch, seq_len)
        report("Capturing the model")
        options: dict[str, Any] = {"mp_policy": policy_for(None, machines), **source.options}
        options |= {"mp_policy": policy_for(dtype, machines)} if dtype else {}
        options |= {"compile": True} if compile else {}
        planner = Planner(source.model, source.inputs, **options)
    found = planner.search(machines, layout, cache, time_limit)
    if output:
        found.save(output)
    _show(found, html)
    print(printable(usage(found, source.model_code, source.data_code, output)))


@app.command()
def show(plan: Annotated[Path, Argument(help="A saved plan.")], html: Html = None) -> None:
    """Explain a saved plan."""
    flags.check_outputs([html], [plan])
    _show(Plan.load(plan), html)


def _show(plan: Plan, html: Path | None) -> None:
    print(plan, flush=True)
    if html:
        with status("Drawing the report", quiet_seconds=0):
            write_text(html, plan.to_html(), "the report")
        print(printable(f"\nThe report is in {html}."))


@app.command()
def dry_run(
    model: Model,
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
    batch: Annotated[int | None, Option(min=1, help="Rows in a whole batch. The default is 4 for each rank.")] = None,
    seq_len: Annotated[int | None, Option(min=1, max=2**20, help="Tokens in a row. The default is 32.")] = None,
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
    from stageplan.runtime.distributed.calibration import calibrate
    from stageplan.runtime.distributed.job import Job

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
