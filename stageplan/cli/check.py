"""`stageplan check`: trains under each kind of layout that the job allows, beside one process on the same device."""

import contextlib
import copy
import math
import os
import platform
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from stageplan.api.parallel_model import ParallelModel
from stageplan.api.parallelize import parallelize
from stageplan.capture.batch import Batch
from stageplan.capture.task import Task, named_tensors, replace_tensors
from stageplan.cli import check_models
from stageplan.cli.check_models import Subject
from stageplan.cli.models import IN_THE_PLAN, Source
from stageplan.cluster.cluster import Cluster, detected
from stageplan.errors import InputError, LayoutError, NoPlanFits, StageplanError
from stageplan.lower.program import Program
from stageplan.plan.layout import Layout
from stageplan.plan.plan import Plan
from stageplan.plan.schedule import SCHEDULES, SINGLE
from stageplan.report.summary import submesh
from stageplan.report.text import printable
from stageplan.runtime.distributed.job import Job
from stageplan.runtime.state.sharded import local
from stageplan.sharding.strategies import offered_strategies
from stageplan.torch_internals import pytree
from stageplan.version import __version__
from stageplan.weights.initialise import initial_values, own_initialiser

TOLERANCE = 1e-4
"""Of a gradient's largest entry. float32 rounds differently when a sum is split, by about a hundredth of that."""
_SMALLEST_GRADIENT = 1e-3
"""Of the model's largest. One that is zero in theory is rounding noise on both sides."""
_STEPS, _STEP_SIZE = 2, 0.01
_OTHER_KERNELS = "other kernels"
"""In such a layout's name. Its regions take the variants that the search did not, such as a loss in chunks."""


def layouts(ranks: int) -> dict[str, Layout]:
    """Each ZeRO level, schedule and kind of axis, alone and together. The data axis takes the ranks that are left."""
    factor, found = _factor(ranks), dict[str, Layout]()

    def add(name: str, **pins: Any) -> None:
        found.update([_named(ranks, name, **pins)])

    for zero in range(4):
        add("ZeRO-{zero}", zero=zero)
    add("ZeRO-{zero}, full recomputation", zero=3, recompute="full")
    add(f"ZeRO-{{zero}}, {_OTHER_KERNELS}", zero=1)
    if factor is None:
        return found
    if ranks > factor:
        add("HSDP", zero=3, shard_group=factor)
    add("ZeRO-{zero}, selective recomputation", tp=factor, zero=3, recompute="selective")
    add(
        "split activations, whole weights",
        tp=math.gcd(ranks, 8) if factor == 2 else factor,
        shard={"*": None},
        split_weights=False,
    )
    add("ZeRO-{zero}", cp=factor, zero=3)
    add(f"ZeRO-{{zero}}, {_OTHER_KERNELS}", cp=factor, zero=1)
    for number, schedule in enumerate(SCHEDULES):
        add(
            "ZeRO-{zero}, {schedule}",
            pp=factor,
            schedule=schedule,
            zero=number % 4,
            chunks=1 if schedule in SINGLE else 2,
        )
    if ranks % 4 == 0:
        add("ZeRO-{zero}, {schedule}", pp=4, zero=1)
        add("ZeRO-{zero}, {schedule}", pp=2, tp=2, zero=2)
        add(f"ZeRO-{{zero}}, {_OTHER_KERNELS}", cp=2, tp=2, zero=2)
    return found


def expert_layouts(ranks: int) -> dict[str, Layout]:
    """Experts that are divided among few ranks and among many, beside each other axis."""
    if (factor := _factor(ranks)) is None:
        return {}
    most = math.gcd(ranks, 8) if factor == 2 else factor
    return dict(
        [
            _named(ranks, "ZeRO-{zero}", ep=factor, zero=3, microbatches=1),
            _named(ranks, f"ZeRO-{{zero}}, full recomputation, {_OTHER_KERNELS}", ep=most, zero=1, recompute="full"),
            _named(ranks, "ZeRO-{zero}", ep=most, tp=factor, zero=2),
            *([_named(ranks, "ZeRO-{zero}, {schedule}", ep=2, pp=2, zero=1)] if ranks % 4 == 0 else []),
        ]
    )


def _factor(ranks: int) -> int | None:
    return next((each for each in (2, 3) if ranks % each == 0), None)


def _named(ranks: int, name: str, pp: int = 1, tp: int = 1, cp: int = 1, **pins: Any) -> tuple[str, Layout]:
    usual: dict[str, Any] = {"zero": 0, "schedule": "1f1b", "microbatches": 2 * pp, "recompute": "none", "ep": 1}
    pins = usual | {"split_weights": tp > 1} | pins
    pins["zero"] = pins["zero"] if ranks > pp * tp else 0
    layout = Layout(pp=pp, dp=ranks // pp // cp // tp, cp=cp, tp=tp, **pins)
    return f"pp {pp} × {submesh(layout)}, {name.format(**pins)}", layout


def built_in_cases(ranks: int) -> list[tuple[Subject, str, Layout]]:
    torch.manual_seed(0)
    rows = 4 * ranks - 1  # one piece needs filler
    decoder, classifier, all_layouts = check_models.decoder(rows), check_models.classifier(rows), layouts(ranks).items()
    few = [(name, layout) for name, layout in all_layouts if layout.cp == 1 and _OTHER_KERNELS not in name][3::6]
    by_model = (decoder, all_layouts), (classifier, few), (check_models.mixture(rows), expert_layouts(ranks).items())
    return [(subject, *each) for subject, own in by_model for each in own]


class _InEvalMode(nn.Module):
    """Keeps a model's dropout and batch norm still: one process would draw other numbers, and see other rows."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model.eval()

    def forward(self, *args: object, **kwargs: object) -> object:
        return self.model(*args, **kwargs)


def own_cases(source: Source, ranks: int) -> list[tuple[Subject, str, Layout]]:
    """For the user's model, in float32. What is on the meta device gets random values."""
    model, tensors, made = source.model, named_tensors(source.model), {}
    for name, values in initial_values(model, own_initialiser(model), [n for n, t in tensors.items() if t.is_meta], 0):
        if values is None:
            raise InputError(f"{name} is on the meta device, and nothing initialises it. Build the model on the CPU.")
        tensor = tensors[name]
        made[tensor] = nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else values
    replace_tensors(model, made)

    def with_values(name: str, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_floating_point():
            return torch.randn(tensor.shape) if tensor.is_meta else tensor.float()
        return torch.randint(source.classes.get(name, 2), tensor.shape).to(tensor.dtype) if tensor.is_meta else tensor

    options = {key: option for key, option in source.options.items() if key not in IN_THE_PLAN}
    batch = Batch.of(source.inputs, options.get("target"), options.get("batch_dims"))
    inputs, options["target"] = batch.rebuild({name: with_values(name, each) for name, each in batch.tensors.items()})
    subject = Subject(type(model).__name__, _InEvalMode(model.float()), inputs, options)
    has_stacks = any(parameter.ndim == 3 for parameter in model.parameters())
    return [(subject, *each) for each in (layouts(ranks) | (expert_layouts(ranks) if has_stacks else {})).items()]


def check(job: Job, cases: Sequence[tuple[Subject, str, Layout]], may_skip: bool, timeout_seconds: float) -> bool:
    """Prints a row for each case, and returns whether all match. A layout that does not suit the model `may_skip`."""

    def say(line: str) -> None:
        if job.rank == 0:
            print(printable(line), flush=True)

    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    say(_describe(job))
    widths = [max(len(case[0].name) for case in cases) + 2, max(len(case[1]) for case in cases) + 2]
    say(f"\n{'model':{widths[0]}}{'layout':{widths[1]}}largest relative difference from one process")
    verdicts = []
    for subject, name, layout in cases:
        try:
            with _ending_after(timeout_seconds, f"Rank {job.rank} hangs in {subject.name}, under {name}."):
                difference, where = max(job.gather(_compare(job, subject, name, layout, 2 * timeout_seconds)))
            verdicts.append("ok" if difference <= TOLERANCE else "DIFFERS")
            outcome = f"{difference:.0e}  {verdicts[-1]}{'' if verdicts[-1] == 'ok' else f' in {where}'}"
        except (LayoutError, NoPlanFits) as error:
            verdicts.append("skipped" if may_skip else "REFUSED")
            outcome = f"{verdicts[-1]}: {str(error).partition('. ')[0]}"
        except StageplanError as error:
            raise StageplanError(f"In {subject.name}, under {name}: {error}") from error
        say(f"{subject.name:{widths[0]}}{name:{widths[1]}}{outcome}")
    ran, matching = len(verdicts) - verdicts.count("skipped"), verdicts.count("ok")
    say(f"\n{matching} of {ran} match one process, to {TOLERANCE:.0e}.")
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


def _fast_links() -> Cluster:
    """The running job, as if splitting paid even for a tiny model. Otherwise plans would leave most of it whole."""
    cluster = detected()[0]
    device = cluster.device.model_copy(update={"tflops_32_bit": 1e-4, "launch_microseconds": 0, "multiprocessors": 0})
    links = cluster.intra_node.model_copy(update={"gbytes_per_second": 100, "latency_microseconds": 0, "measured": {}})
    return cluster.model_copy(update={"device": device, "intra_node": links})


def _compare(job: Job, subject: Subject, name: str, layout: Layout, timeout_seconds: float) -> tuple[float, str]:
    """This rank's largest difference, and what it is in. An update lies between the steps."""
    reference, target = copy.deepcopy(subject.model).to(job.device), subject.options.get("target")
    loss_of = _in_one_process(reference, subject, job.device)
    options = {"layout": layout, "cluster": _fast_links(), "timeout": timeout_seconds, **subject.options}
    parallel = parallelize(copy.deepcopy(subject.model), subject.inputs, **options)
    if _OTHER_KERNELS in name:
        plan = _with_other_variants(parallel._runtime.programs.first)
        parallel.close()
        parallel = parallelize(copy.deepcopy(subject.model), subject.inputs, plan=plan, **options)
    differences: dict[str, float] = {}
    optimizers = [torch.optim.SGD(each.parameters(), _STEP_SIZE) for each in (parallel, reference)]
    for step in range(1, _STEPS + 1):
        loss, expected = parallel.step(subject.inputs, target), job.together(loss_of)
        expected.backward()
        found = {"the loss": _difference(loss, expected, expected), **_gradient_differences(parallel, reference)}
        norm, expected = parallel.clip_grad_norm_(1.0), nn.utils.clip_grad_norm_(reference.parameters(), 1.0)
        found["the gradients' norm"] = _difference(norm, expected, expected)
        differences |= {f"{what} at step {step}, on rank {job.rank}": size for what, size in found.items()}
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    parallel.close()
    return max((size, where) for where, size in differences.items())


def _with_other_variants(program: Program) -> Plan:
    stages = []
    for stage, placed in zip(program.plan.stages, program.stages):
        shardings = list(stage.shardings)
        for block, own in zip(stage.blocks, placed):
            names = []
            for operator, name in zip(own.block.operators, own.sharding.strategies):
                offered = [each.name for each in offered_strategies(operator, stage.tp, program.capture.sizes)]
                others = (each for each in offered if each != name and each.split(",")[0] == name.split(",")[0])
                names.append(next(others, name))
            shardings[block.sharding] = own.sharding.model_copy(update={"strategies": names})
        stages.append(stage.model_copy(update={"shardings": shardings}))
    return program.plan.model_copy(update={"stages": stages})


def _in_one_process(model: nn.Module, subject: Subject, device: torch.device) -> Callable[[], torch.Tensor]:
    loss_fn = subject.options.get("loss_fn")
    task = Task(model, copy.deepcopy(loss_fn).to(device) if isinstance(loss_fn, nn.Module) else loss_fn)
    batch = Batch.of(subject.inputs, subject.options.get("target"), subject.options.get("batch_dims"))
    tensors = pytree.tree_map(lambda tensor: tensor.to(device), batch.tensors)
    return lambda: task.score(*task.call(batch, tensors))["loss"]


def _gradient_differences(parallel: ParallelModel, reference: nn.Module) -> Mapping[str, float]:
    """Each rank compares its own shards, so that a copy which differs from the others is found too."""
    expected = {name: parameter.grad for name, parameter in reference.named_parameters()}
    floor = _SMALLEST_GRADIENT * torch.stack([each.abs().max() for each in expected.values() if each is not None]).max()
    differences = {}
    for name, held in parallel._runtime.parameters.held.items():
        ours, theirs = held.parameter.grad, expected[name]
        if ours is None or theirs is None:
            difference = 0.0 if ours is theirs else math.inf
        else:
            difference = _difference(local(ours), held.shard_of(theirs), theirs.abs().max().maximum(floor))
        differences[f"the gradient of {name.removeprefix('model.')}"] = difference
    return differences


def _difference(found: torch.Tensor, expected: torch.Tensor, size: torch.Tensor) -> float:
    if found.equal(expected):
        return 0.0
    return float(((found - expected).abs().max() / size.abs()).detach().nan_to_num(math.inf, math.inf))
