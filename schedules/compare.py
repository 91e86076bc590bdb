"""Runs every schedule on the same model and ranks, and sets the measurements beside the predictions.

    make bench NAME=schedules

It then predicts the same for Llama-3-8B on 8 H100s. All timelines are drawn in the terminal, and into a page.
"""

import argparse
import dataclasses
import functools
import itertools
import statistics
import time
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from support.large_models import on_meta, planner_for
from support.measuring import medians, peak_bytes, show, take_turns, trainer
from support.models import llama

import stageplan as sp
from stageplan.plan.schedule import CUSTOM, SCHEDULES, SINGLE
from stageplan.plan.timeline import Span
from stageplan.report.figures import predicted_spans, timeline_rows
from stageplan.report.page import environment
from stageplan.report.units import format_bytes, format_seconds
from stageplan.runtime.microbatches import MicrobatchPasses

COLUMNS = 100
PAGE = """{% extends "page.html" %}{% from "parts.html" import timeline_of, timeline_legend %}
{% block title %}Schedules{% endblock %}
{% block body %}<style>{% include "style.css" %}</style><div class="stageplan"><h1>Schedules</h1>
{% for title, (seconds, drawings) in sections.items() %}<h2>{{ title }}</h2>
{% for label, rows in drawings.items() %}<p>{{ label }}</p>{{ timeline_of(rows, seconds) }}{% endfor %}
{{ timeline_legend(rows_of_every_kind) }}{% endfor %}</div>{% endblock %}"""


@dataclasses.dataclass
class Run:
    """A step, predicted or measured."""

    seconds: float
    idle_share: float
    peak_bytes: int
    spans: list[Span]

    @classmethod
    def predicted(cls, plan):
        return cls(plan.step_seconds, plan.idle_share, plan.peak_memory_bytes, predicted_spans(plan))


def recorded(parallel, batch):
    """One step's seconds, its idle share and every rank's passes."""
    spans = []

    def now():
        return time.perf_counter() - start

    def timed(stage, kind, number, run, *arguments):
        first, result = now(), run(*arguments)
        spans.append(Span(stage, kind, number, first, now()))
        return result

    class Recording(MicrobatchPasses):
        def forward(self, stage, number, arrived):
            return timed(stage, "F", number, super().forward, stage, number, arrived)

        def backward(self, stage, number, gradients):
            return timed(stage, "B", number, super().backward, stage, number, gradients)

        def weights_half(self, stage, number):
            return functools.partial(
                timed, stage, "W" if self.deferred else "B", number, super().weights_half(stage, number)
            )

    optimizer = torch.optim.AdamW(parallel.parameters(), lr=1e-4)
    for _ in range(2):  # the first makes Adam's state
        spans.clear()
        dist.barrier()
        start = time.perf_counter()
        with mock.patch("stageplan.runtime.executable.MicrobatchPasses", Recording):
            parallel.step(batch)
        first, _ = now(), optimizer.step()
        spans.append(spans[-1]._replace(kind="U", start=first, end=now()))
        optimizer.zero_grad()
    every = [None] * dist.get_world_size()
    dist.all_gather_object(every, spans)
    every = list(itertools.chain(*every))
    seconds = max(span.end for span in every)
    return seconds, 1 - sum(span.end - span.start for span in every) / dist.get_world_size() / seconds, every


def layout(name, **pins):
    return sp.Layout(schedule=name, chunks=None if name == CUSTOM else 1 if name in SINGLE else 2, **pins)


def measure(microbatches, rounds):
    cluster, parallels, steps = sp.Cluster.calibrate(), {}, {}
    for name in SCHEDULES:
        model, batch = llama(rows=2 * microbatches, layers=7)
        pins = layout(name, pp=dist.get_world_size(), microbatches=microbatches)
        parallels[name] = parallel = sp.parallelize(model, batch, layout=pins, cluster=cluster)
        steps[name] = trainer(parallel, functools.partial(parallel.step, batch))
    seconds, results = medians(take_turns(steps, rounds)), {}
    for name, parallel in parallels.items():
        traces = [recorded(parallel, batch) for _ in range(3)]
        nearest = min(traces, key=lambda trace: abs(trace[0] - seconds[name]))
        idle_share = statistics.median(trace[1] for trace in traces)
        measured = Run(seconds[name], idle_share, max(peak_bytes(parallel, batch)), nearest[2])
        results[name] = parallel.plan, {"measured": measured, "predicted": Run.predicted(parallel.plan)}
    return results


def predict():
    planner, cluster = planner_for(on_meta("8B"), rows=16), sp.Cluster.preset("h100-sxm")
    for name in SCHEDULES:
        try:
            plan = planner.search(cluster, layout(name, pp=8, microbatches=16))
            yield name, (plan, {"predicted": Run.predicted(plan)})
        except sp.NoPlanFits as error:
            show(f"{name}: {error}")


def as_text(bars):
    cells = ["·"] * COLUMNS
    for bar in bars:
        for column in range(round(bar.left * COLUMNS / 100), round((bar.left + bar.width) * COLUMNS / 100)):
            cells[min(column, COLUMNS - 1)] = bar.kind[0]
    return "".join(cells)


def report(title, results):
    """Prints the table and the timelines, all on one scale, and returns that scale and the timelines."""
    runs = {(name, kind): (plan, run) for name, (plan, own) in results.items() for kind, run in own.items()}
    seconds = max(max(run.seconds, *(span.end for span in run.spans)) for _, run in runs.values())
    show(f"\n{title}\n{'':36}{'step':>9}{'idle':>6}{'peak':>10}")
    drawings = {}
    for (name, kind), (plan, run) in runs.items():
        show(
            f"{name:25}{kind:11}{format_seconds(run.seconds):>9}{run.idle_share:6.0%}{format_bytes(run.peak_bytes):>10}"
        )
        drawings[f"{name}, {kind}"] = timeline_rows(plan, run.spans, seconds, with_updates=kind == "predicted")
    for kind in results[CUSTOM][1]:
        best = min(run.seconds for (name, own), (_, run) in runs.items() if own == kind and name != CUSTOM)
        show(f"custom over the best of the others, {kind}: {runs[CUSTOM, kind][1].seconds / best:.3f}")
    show("\nF forward, B backward, W weights' gradients, U once a step, · idle")
    for label, rows in drawings.items():
        show(label, *map(as_text, rows.values()), sep="\n  ")
    return seconds, drawings


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--microbatches", type=int, default=4)
parser.add_argument("--rounds", type=int, default=10)
parser.add_argument("--html", type=Path, default=Path("schedules/timelines.html"))
arguments = parser.parse_args()

dist.init_process_group("gloo")
results, ranks, rank = measure(arguments.microbatches, arguments.rounds), dist.get_world_size(), dist.get_rank()
if rank == 0:
    titles = f"A small Llama on {ranks} CPU ranks", "Llama-3-8B on 8 H100s as pp 8, with 16 microbatches"
    sections = {title: report(title, each) for title, each in zip(titles, (results, dict(predict())))}
    legend = sections[titles[0]][1]["zbv, measured"]
    page = environment().from_string(PAGE).render(sections=sections, rows_of_every_kind=legend)
    arguments.html.write_text(page, "utf-8")
    show(f"\nThe timelines are in {arguments.html}.")
dist.destroy_process_group()
