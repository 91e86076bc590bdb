"""`stageplan check`: trains under each kind of layout that the job allows, beside one process on the same device."""

import contextlib
import math
import os
import platform
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from stageplan.capture.batch import Batch
from stageplan.cli import check_models
from stageplan.cli.check_models import Subject
from stageplan.cli.comparison import OTHER_KERNELS, OVERLAPPED, TOLERANCE, Comparison
from stageplan.cli.models import IN_THE_PLAN, LoadedModel
from stageplan.errors import InputError, LayoutError, NoPlanFits, StageplanError
from stageplan.integrations.quantised import Quantisation
from stageplan.modules import in_place_of, named_tensors, replace_tensors
from stageplan.plan.layout import Layout
from stageplan.plan.schedule import CUSTOM, SCHEDULES, SINGLE
from stageplan.regions.attention.work import GATHER_IN_WAVES, ULYSSES
from stageplan.report.summary import submesh
from stageplan.report.text import printable
from stageplan.runtime.distributed.job import Job
from stageplan.version import __version__
from stageplan.weights.initialise import initial_values, own_initialiser

_WAVES, _BY_NODE = "dispatch in 4 waves", "dispatch by node in 2 waves"
_KERNELS = (OTHER_KERNELS, OVERLAPPED, GATHER_IN_WAVES, ULYSSES, _WAVES, _BY_NODE)
"""A layout's name may end in one of these, which `Comparison.under` then gets."""


class Case(NamedTuple):
    subject: Subject
    name: str
    layout: Layout


def layouts(ranks: int) -> dict[str, Layout]:
    """Each ZeRO level, schedule and kind of axis, alone and together. The data axis takes the ranks that are left."""
    factor, found = _factor(ranks), dict[str, Layout]()

    def add(name: str, **pins: Any) -> None:
        found.update([_named(ranks, name, **pins)])

    for zero in range(4):
        add("ZeRO-{zero}", zero=zero)
    add("ZeRO-{zero}, full recomputation", zero=3, recompute="full")
    add(f"ZeRO-{{zero}}, keep-attention, {OTHER_KERNELS}", zero=1, recompute="keep-attention")
    add("ZeRO-{zero}, offload all", zero=3, offload="all")
    if factor is None:
        return found
    if ranks > factor:
        add("HSDP", zero=3, shard_group=factor)
    add("ZeRO-{zero}, selective recomputation", tp=factor, zero=3, recompute="selective")
    widest = math.gcd(ranks, 8) if factor == 2 else factor
    add("split activations, whole weights", tp=widest, shard={"*": None}, split_weights=False)
    add("ZeRO-{zero}", cp=factor, zero=3)
    add(f"ZeRO-{{zero}}, {ULYSSES}", cp=factor, zero=1)
    add(f"ZeRO-{{zero}}, keep-attention, {GATHER_IN_WAVES}", cp=factor, zero=2, recompute="keep-attention")
    add(f"ZeRO-{{zero}}, {OVERLAPPED}", tp=factor, zero=3)
    add("ZeRO-{zero}, full recomputation, offload all", tp=factor, recompute="full", offload="all")
    for number, schedule in enumerate(SCHEDULES):
        chunks = 1 if schedule in SINGLE else 2
        add(
            "ZeRO-{zero}, {schedule}",
            pp=factor,
            schedule=schedule,
            zero=number % 4 if schedule != CUSTOM else 1,
            chunks=chunks,
        )
    if ranks % 4 == 0:
        add("ZeRO-{zero}, {schedule}", pp=4, zero=1)
        add("ZeRO-{zero}, {schedule}", pp=2, tp=2, zero=2)
        add(f"ZeRO-{{zero}}, {OTHER_KERNELS}", cp=2, tp=2, zero=2)
        add(f"ZeRO-{{zero}}, {{schedule}}, {OVERLAPPED}", pp=2, tp=2, zero=1, schedule="zbv")
    return found


def expert_layouts(ranks: int) -> dict[str, Layout]:
    """Experts that are divided among few ranks and among many, beside each other axis."""
    if (factor := _factor(ranks)) is None:
        return {}
    most = math.gcd(ranks, 8) if factor == 2 else factor
    found = [
        _named(ranks, "ZeRO-{zero}", ep=factor, zero=3, microbatches=1),
        _named(ranks, f"ZeRO-{{zero}}, full recomputation, {OTHER_KERNELS}", ep=most, zero=1, recompute="full"),
        _named(ranks, "ZeRO-{zero}", ep=most, tp=factor, zero=2),
        *(
            _named(ranks, f"ZeRO-{{zero}}, {each}", ep=math.gcd(ranks, check_models.EXPERTS), zero=1)
            for each in (_WAVES, _BY_NODE)
        ),
    ]
    if ranks % 4 == 0:
        found.append(_named(ranks, "ZeRO-{zero}, {schedule}", ep=2, pp=2, zero=1, schedule="zbv"))
    return dict(found)


def flash_layouts(ranks: int) -> dict[str, Layout]:
    """Whole rows, and each way to share them, since each calls attention's kernel with other queries and keys."""
    found = [_named(ranks, "ZeRO-{zero}", zero=3)]
    if factor := _factor(ranks):
        endings = "", f", {ULYSSES}", f", {GATHER_IN_WAVES}"
        found += [_named(ranks, "ZeRO-{zero}" + ending, cp=factor, zero=1) for ending in endings]
    return dict(found)


def grouped_layouts(ranks: int) -> dict[str, Layout]:
    """Experts that are whole, and divided."""
    return dict(_named(ranks, "ZeRO-{zero}", ep=ep, zero=3) for ep in (1, _factor(ranks) or 1))


def _kernels_of(name: str) -> str:
    return next(filter(name.endswith, _KERNELS), "")


def _factor(ranks: int) -> int | None:
    return next((each for each in (2, 3) if ranks % each == 0), None)


def _named(ranks: int, name: str, pp: int = 1, tp: int = 1, cp: int = 1, **pins: Any) -> tuple[str, Layout]:
    usual: dict[str, Any] = {"zero": 0, "schedule": "1f1b", "microbatches": 2 * pp, "recompute": "none", "ep": 1}
    pins = usual | {"split_weights": tp > 1} | pins
    pins["zero"] = pins["zero"] if ranks > pp * tp else 0
    layout = Layout(pp=pp, dp=ranks // pp // cp // tp, cp=cp, tp=tp, **pins)
    return f"pp {pp} × {submesh(layout)}, {name.format(**pins)}", layout


def built_in_cases(ranks: int) -> list[Case]:
    torch.manual_seed(0)
    rows = 4 * ranks - 1  # one piece needs filler
    decoder, classifier, all_layouts = check_models.decoder(rows), check_models.classifier(rows), layouts(ranks).items()
    few = [(name, layout) for name, layout in all_layouts if layout.cp == 1 and not _kernels_of(name)][3::6]
    mixture = check_models.mixture(rows)
    by_model: list[tuple[Subject, Iterable[tuple[str, Layout]]]] = [
        (decoder, all_layouts),
        (classifier, few),
        (check_models.with_eager_region(rows), few),
        (mixture, expert_layouts(ranks).items()),
        # A GPU's flash and grouped kernels take only 16 bits. With two layers, rounding stays far below a real fault.
        (check_models.in_bfloat16(check_models.decoder(rows, layers=2)), flash_layouts(ranks).items()),
        (check_models.in_bfloat16(mixture), grouped_layouts(ranks).items()),
    ]
    return [Case(subject, name, layout) for subject, own in by_model for name, layout in own]


class _InEvalMode(nn.Module):
    """Keeps a model's dropout and batch norm still: one process would draw other numbers, and see other rows."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model.eval()

    def forward(self, *args: object, **kwargs: object) -> object:
        return self.model(*args, **kwargs)


def own_cases(source: LoadedModel, ranks: int) -> list[Case]:
    """For the user's model, in float32. What is on the meta device gets random values."""
    model, tensors, made = source.model, named_tensors(source.model), {}
    for name, values in initial_values(model, own_initialiser(model), [n for n, t in tensors.items() if t.is_meta], 0):
        if values is None:
            raise InputError(f"{name} is on the meta device, and nothing initialises it. Build the model on the CPU.")
        made[tensors[name]] = in_place_of(tensors[name], values)
    replace_tensors(model, made)
    Quantisation(model, None).pack()

    def with_values(name: str, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_floating_point():
            return torch.randn(tensor.shape) if tensor.is_meta else tensor.float()
        return torch.randint(source.classes.get(name, 2), tensor.shape).to(tensor.dtype) if tensor.is_meta else tensor

    options = {key: option for key, option in source.options.items() if key not in IN_THE_PLAN}
    batch = Batch.of(source.inputs, options.get("target"), options.get("batch_dims"), model=model)
    inputs, options["target"] = batch.rebuild({name: with_values(name, each) for name, each in batch.tensors.items()})
    subject = Subject(type(model).__name__, _InEvalMode(model.float()), inputs, options)
    has_stacks = any(parameter.ndim == 3 for parameter in model.parameters())
    tried = layouts(ranks) | (expert_layouts(ranks) if has_stacks else {})
    return [Case(subject, name, layout) for name, layout in tried.items()]


def check(job: Job, cases: Sequence[Case], may_skip: bool, timeout_seconds: float) -> bool:
    """Prints a row for each case, and returns whether all match. A layout that does not suit the model `may_skip`."""

    def say(line: str) -> None:
        if job.rank == 0:
            print(printable(line), flush=True)

    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    say(_describe(job))
    widths = [max(len(case.subject.name) for case in cases) + 2, max(len(case.name) for case in cases) + 2]
    say(f"\n{'model':{widths[0]}}{'layout':{widths[1]}}largest relative difference from one process")
    verdicts, comparisons = [], dict[str, Comparison]()
    for subject, name, layout in cases:
        try:
            with _ending_after(timeout_seconds, f"Rank {job.rank} hangs in {subject.name}, under {name}."):
                if subject.name not in comparisons:
                    comparisons[subject.name] = Comparison(job, subject, 2 * timeout_seconds)
                difference, where, tolerance = comparisons[subject.name].under(layout, _kernels_of(name))
            verdicts.append("ok" if difference <= tolerance else "DIFFERS")
            allowed = "" if tolerance == TOLERANCE else f" of {tolerance:.0e} allowed"
            outcome = f"{difference:.0e}{allowed}  {verdicts[-1]}{'' if verdicts[-1] == 'ok' else f' in {where}'}"
        except (LayoutError, NoPlanFits) as error:
            verdicts.append("skipped" if may_skip else "REFUSED")
            outcome = f"{verdicts[-1]}: {str(error).partition('. ')[0]}"
        except StageplanError as error:
            raise StageplanError(f"In {subject.name}, under {name}: {error}") from error
        say(f"{subject.name:{widths[0]}}{name:{widths[1]}}{outcome}")
    ran, matching = len(verdicts) - verdicts.count("skipped"), verdicts.count("ok")
    say(f"\n{matching} of {ran} match one process, to {TOLERANCE:.0e} in float32.")
    return 0 < matching == ran


def _describe(job: Job) -> str:
    is_gpu = job.device.type == "cuda"
    own = platform.node(), torch.cuda.get_device_name(job.device) if is_gpu else f"CPU ({platform.machine()})"
    hosts, devices = zip(*job.gather(own))
    backend = f"CUDA {torch.version.cuda}, NCCL {'.'.join(map(str, torch.cuda.nccl.version()))}" if is_gpu else "gloo"
    return (
        f"stageplan {__version__}, torch {torch.__version__}, {backend}, Python {platform.python_version()}\n"
        f"ranks: {job.ranks}; hosts: {len(set(hosts))}; devices: {', '.join(sorted(set(devices)))}"
    )


@contextlib.contextmanager
def _ending_after(seconds: float, message: str) -> Iterator[None]:
    """A collective that hangs cannot be interrupted, so the process ends."""

    def end() -> None:
        print(
            printable(f"error: {message} It has taken over {seconds:g} s; see --timeout."), file=sys.stderr, flush=True
        )
        os._exit(1)

    timer = threading.Timer(seconds, end)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
