"""`parallelize`: capture, search, lower and load, on every rank of the running job."""

import math
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy

from stageplan.api.arguments import require
from stageplan.api.example import Example, policy_of
from stageplan.api.parallel_model import ParallelModel, PathLike
from stageplan.capture.batch import BatchDims
from stageplan.capture.task import Task, named_tensors, on_meta, replace_tensors
from stageplan.cluster.cluster import Cluster
from stageplan.errors import InputError, LayoutError
from stageplan.plan.layout import Layout
from stageplan.plan.matching import check_match
from stageplan.plan.plan import Plan
from stageplan.runtime.distributed.job import Job
from stageplan.runtime.distributed.mesh import Mesh
from stageplan.runtime.runtime import Runtime
from stageplan.runtime.state.buffers import Buffers
from stageplan.runtime.state.parameters import Parameters
from stageplan.runtime.state.state_dict import ModelState
from stageplan.sharding.custom import Rule
from stageplan.weights.sources import Sources


def parallelize(
    model: nn.Module,
    inputs: Any,
    *,
    target: Any = None,
    loss_fn: Callable[[Any, Any], Any] | None = None,
    batch_dims: BatchDims | None = None,
    mp_policy: MixedPrecisionPolicy | None = None,
    compile: bool | None = None,
    plan: Plan | PathLike | None = None,
    layout: Layout | None = None,
    cluster: Cluster | None = None,
    cache: PathLike | None = None,
    weights: PathLike | None = None,
    init_fn: Callable[[nn.Module], Any] | None = None,
    seed: int = 0,
    timeout: float = 600,
    rules: Sequence[Rule] = (),
) -> ParallelModel:
    """Plan `model` for the running job, and return this rank's share of it. Every rank calls this.

    After this call `model` no longer holds its weights. Use the result's `parameters()`.

    Args:
        model: any module, with real weights (rank 0's count) or on the meta device.
        inputs: the largest whole batch expected: a mapping of keyword arguments, a tuple, or one tensor.
        target, loss_fn: the loss is `loss_fn(output, target)`, or `(loss, metrics)` from it. Without `loss_fn` it is
            the output's `loss`, or the output itself.
        batch_dims: input name → its batch dimension, or `None` if it is not split. The default is 0.
        mp_policy: the dtypes to compute in, and to sum gradients in.
        compile: whether to `torch.compile` each distinct block. Each new batch shape compiles again.
        plan: a plan or its file. Otherwise one is searched for within `layout` on `cluster`, or read from `cache`.
        weights: for a meta model, a Hugging Face name or folder, or a safetensors file.
        init_fn: for a meta model, called on each module, children first. The default is the model's own initialiser.
        seed: of a meta model's initial weights, and of the random numbers in a step.
        timeout: seconds that a rank waits for another before it fails.
        rules: how your own operators may be split.
    """
    require("timeout", timeout, int | float)
    if not 0 < timeout < math.inf:
        raise InputError(f"timeout must be a positive number of seconds, not {timeout!r}.")
    job = Job(timeout)

    def check_arguments() -> Sources:
        require("model", model, nn.Module)
        require("plan", plan, Plan | str | os.PathLike | None)
        require("layout", layout, Layout | None)
        require("cluster", cluster, Cluster | None)
        require("seed", seed, int)
        return Sources(model, weights, init_fn)

    sources = job.together(check_arguments)
    seed, given = job.from_first_rank(lambda: (seed, plan if isinstance(plan, Plan | None) else Plan.load(plan)))
    if given:
        mp_policy = mp_policy or policy_of(given.subject.precision)
        batch_dims = given.subject.batch_dims if batch_dims is None else batch_dims
        compile = given.subject.compile if compile is None else compile
    task = Task(model, loss_fn, mp_policy, rules)
    example = job.together(lambda: Example.of(task, inputs, target, batch_dims, job.device, compile))

    def choose_plan() -> Plan:
        if given:
            check_match(given, example.subject, job.ranks, layout, cluster)
            return given
        if isinstance(cluster, Cluster) and cluster.devices != job.ranks:
            raise LayoutError(
                f"The cluster has {cluster.devices} devices, but the job has {job.ranks} ranks. Leave out cluster, "
                "or start as many ranks. To plan for a cluster that is not running, use Planner."
            )
        return example.search(cluster or Cluster.detect(), layout, cache)

    chosen = job.from_first_rank(choose_plan)
    remedy = "Layout(dp=1, microbatches=1) keeps the batch whole."
    programs = example.programs(job, chosen, ("train", example.structure), remedy)
    mesh = Mesh(job, chosen)
    parameters = Parameters(task, programs.first, mesh)
    buffers = Buffers(sources.fill(job, parameters, seed), job.device)
    _warn_of_16_bit_weights(model)
    # The model is kept only to capture other graphs.
    replace_tensors(model, {tensor: on_meta(tensor) for tensor in named_tensors(model).values()})
    return ParallelModel(
        Runtime(task, programs, mesh, parameters, buffers, seed), ModelState(model, mesh, parameters, buffers)
    )


def _warn_of_16_bit_weights(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and parameter.dtype.itemsize <= 2:
            warnings.warn(
                f"Trainable weights such as {name} are stored in {parameter.dtype}, where small Adam updates round "
                "away. Keep them in float32, and pass mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16).",
                stacklevel=3,
            )
            return
