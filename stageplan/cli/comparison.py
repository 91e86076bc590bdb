"""Trains one of `stageplan check`'s models under a layout and in one process, and measures how far they differ."""

import copy
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import nn

from stageplan.api.parallel_model import ParallelModel
from stageplan.api.parallelize import distribute
from stageplan.capture.task import Task, cast_floats
from stageplan.cli.check_models import Subject
from stageplan.cli.models import example_of
from stageplan.cluster.cluster import Cluster, IntraNode
from stageplan.cluster.detect import detected
from stageplan.integrations.quantised import Quantisation
from stageplan.ir.outputs import LOSS
from stageplan.lower.program import Program
from stageplan.modules import holding, named_tensors
from stageplan.plan.layout import Layout
from stageplan.plan.plan import Plan
from stageplan.runtime.distributed.job import Job
from stageplan.sharding.strategies import offered_strategies
from stageplan.torch_internals import local
from stageplan.weights.sources import Sources

TOLERANCE = 1e-4
"""Of a gradient's largest entry. float32 rounds differently when a sum is split, by about a hundredth of that."""
_TIMES_PLAIN_ERROR = 3
"""In 16 bits, a result may be so many times as far from float32's as plain PyTorch's is. FlashAttention's own tests
allow 2 to 3 times. A wrong mask or a wrong expert is several times farther still."""
_SMALLEST_GRADIENT = 1e-3
"""Of the model's largest. One that is zero in theory is rounding noise on both sides."""
_STEPS, _STEP_SIZE = 2, 0.01
OTHER_KERNELS = "other kernels"
"""Regions take a variant that the search did not, such as a loss in chunks."""
OVERLAPPED = "overlapped traffic"
"""On the model axis."""

Gradients = Mapping[str, torch.Tensor | None]
PartOf = Callable[[str, torch.Tensor], torch.Tensor]


class Outcome(NamedTuple):
    difference: float
    """The largest, on any rank."""
    where: str
    tolerance: float


class Comparison:
    """Every rank makes each call. The model is captured once, since that takes far longer than a layout's steps."""

    def __init__(self, job: Job, subject: Subject, timeout_seconds: float) -> None:
        self._job, self._subject, self._timeout_seconds = job, subject, timeout_seconds
        self._example, self._batch = example_of(job, copy.deepcopy(subject.model), subject.inputs, subject.options)
        self._task = self._example.tracker.task
        job.together(self._example.check_unshared)
        self._tolerance = max(job.gather(job.together(self._own_tolerance)))

    def _own_tolerance(self) -> float:
        if (policy := self._task.mp_policy) is None:
            return TOLERANCE
        exact, rounded = self._copy(), self._copy().to(policy.param_dtype)
        self._backward(exact)
        self._backward(rounded, policy.param_dtype)
        gradients = {name: parameter.grad for name, parameter in rounded.named_parameters()}
        return _TIMES_PLAIN_ERROR * max(_difference_of_gradients(gradients, exact, lambda _, whole: whole).values())

    def _copy(self) -> nn.Module:
        return copy.deepcopy(self._task.model).to(self._job.device)

    def _backward(self, model: nn.Module, dtype: torch.dtype | None = None) -> torch.Tensor:
        """In one process. Returns the loss."""
        device, loss_fn = self._job.device, self._task.loss_fn
        task = Task(model, copy.deepcopy(loss_fn).to(device) if isinstance(loss_fn, nn.Module) else loss_fn)
        tensors = cast_floats({name: tensor.to(device) for name, tensor in self._batch.tensors.items()}, dtype)
        loss = task.score(*task.call(self._batch, tensors))[LOSS]
        loss.backward()
        return loss

    def under(self, layout: Layout, kernels: str) -> Outcome:
        """`kernels` is a variant for the regions that have it, `OTHER_KERNELS`, `OVERLAPPED`, or empty."""
        job, example, model, reference = self._job, self._example, self._task.model, self._copy()
        plan = job.from_first_rank(lambda: example.search(_fast_links(kernels == OVERLAPPED), layout, cache=None))
        if kernels not in ("", OVERLAPPED):
            plan = _with_variants(example.first_programs(job, plan).first, kernels)
        copies = {tensor: copy.deepcopy(tensor) for tensor in named_tensors(model).values()}
        with holding(model, copies):  # the ranks take those, and the next layout has the model as it was
            sources = Sources(model, None, None, (), Quantisation(model, None))
            parallel = distribute(Job(self._timeout_seconds), example, plan, sources, seed=0)
            differences = self._train(parallel, reference)
            parallel.close()
        largest = max((size, where) for where, size in differences.items())
        difference, where = max(job.gather(largest))
        return Outcome(difference, where, self._tolerance)

    def _train(self, parallel: ParallelModel, reference: nn.Module) -> dict[str, float]:
        """Each rank compares its own shards, so that a copy which differs from the others is found too."""
        job, held, differences = self._job, parallel._runtime.parameters.held, dict[str, float]()
        optimizers = [torch.optim.SGD(each.parameters(), _STEP_SIZE) for each in (parallel, reference)]
        for step in range(1, _STEPS + 1):
            loss = parallel.step(self._subject.inputs, self._subject.options.get("target"))
            expected = job.together(lambda: self._backward(reference))
            gradients = {name: _own_gradient(each.parameter) for name, each in held.items()}
            found = _difference_of_gradients(gradients, reference, lambda name, whole: held[name].shard_of(whole))
            found["the loss"] = _difference(loss, expected, expected)
            norm, expected = parallel.clip_grad_norm_(1.0), nn.utils.clip_grad_norm_(reference.parameters(), 1.0)
            found["the gradients' norm"] = _difference(norm, expected, expected)
            differences |= {f"{what} at step {step}, on rank {job.rank}": size for what, size in found.items()}
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        return differences


def _own_gradient(parameter: torch.Tensor) -> torch.Tensor | None:
    return None if parameter.grad is None else local(parameter.grad)


def _fast_links(overlaps: bool) -> Cluster:
    """The running job, as if splitting paid even for a tiny model. Otherwise plans would leave most of it whole."""
    speeds = {"tflops_32_bit": 1e-4, "tflops_16_bit": 1e-4, "overlap": float(overlaps)}
    hosts = dict.fromkeys(["launch_microseconds", "dispatch_microseconds", "collective_microseconds"], 0)
    links = IntraNode(gbytes_per_second=0.1 if overlaps else 100, latency_microseconds=0)
    return detected()[0].with_device(**speeds, **hosts, multiprocessors=0).model_copy(update={"intra_node": links})


def _with_variants(program: Program, kernels: str) -> Plan:
    stages = []
    for stage, placed in zip(program.plan.stages, program.stages):
        shardings = list(stage.shardings)
        for block, own in zip(stage.blocks, placed):
            names = []
            for operator, name in zip(own.block.operators, own.sharding.strategies):
                offered = [each.name for each in offered_strategies(operator, stage.tp, program.capture.sizes)]
                others = (each for each in offered if each != name and each.split(",")[0] == name.split(",")[0])
                names.append(
                    next((each for each in others if kernels in (OTHER_KERNELS, each.partition(", ")[2])), name)
                )
            shardings[block.sharding] = own.sharding.model_copy(update={"strategies": names})
        stages.append(stage.model_copy(update={"shardings": shardings}))
    return program.plan.model_copy(update={"stages": stages})


def _difference_of_gradients(found: Gradients, reference: nn.Module, part_of: PartOf) -> dict[str, float]:
    expected = {name: parameter.grad for name, parameter in reference.named_parameters()}
    floor = _SMALLEST_GRADIENT * torch.stack([each.abs().max() for each in expected.values() if each is not None]).max()
    differences = {}
    for name, ours in found.items():
        if ours is None or (theirs := expected[name]) is None:
            difference = 0.0 if ours is expected[name] else math.inf
        else:
            difference = _difference(ours, part_of(name, theirs), theirs.abs().max().maximum(floor))
        differences[f"the gradient of {name.removeprefix('model.')}"] = difference
    return differences


def _difference(found: torch.Tensor, expected: torch.Tensor, size: torch.Tensor) -> float:
    if (found := found.to(expected.device)).equal(expected):  # an offloaded gradient is on the host
        return 0.0
    return float(((found - expected).abs().max() / size.abs()).detach().nan_to_num(math.inf, math.inf))
