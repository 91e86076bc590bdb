"""`parallelize`: capture, search, lower and load, on every rank of the running job."""

import contextlib
import dataclasses
import math
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy

from stageplan.api.arguments import calling_of, require, require_count, require_function
from stageplan.api.example import Example, policy_of
from stageplan.api.other_models import beside_other_models, naming_other_models, warn_if_crowded
from stageplan.api.parallel_model import ParallelModel, PathLike
from stageplan.api.running_cluster import running_cluster
from stageplan.api.trials import fastest_plan
from stageplan.capture.batch import Batch, BatchDims
from stageplan.capture.task import Calling, Task
from stageplan.cluster.cluster import Cluster
from stageplan.errors import InputError, LayoutError
from stageplan.integrations.optimizers import kind_of
from stageplan.integrations.quantised import CODES, Quantisation
from stageplan.integrations.tracing import without_hub_kernels
from stageplan.plan.layout import Layout
from stageplan.plan.matching import check_match
from stageplan.plan.offload import offloads_state
from stageplan.plan.plan import Plan
from stageplan.report.progress import announced_if_slow
from stageplan.runtime.distributed.job import Job
from stageplan.runtime.distributed.mesh import Mesh
from stageplan.runtime.runtime import Runtime
from stageplan.runtime.state.released import ReleasedParameter, as_meta_model, release_parameters
from stageplan.runtime.state.state_dict import ModelState
from stageplan.sharding.custom import Rule
from stageplan.torch_internals import FSDP_TAKES_INTEGERS
from stageplan.weights.sources import Sources

DEFAULT_TIMEOUT = 600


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
    timeout: float = DEFAULT_TIMEOUT,
    rules: Sequence[Rule] = (),
    trials: int = 0,
    exact_loss: bool | None = None,
    master_weights: bool | None = None,
    called: bool | Calling | None = None,
    optimizer: str | type[torch.optim.Optimizer] | None = None,
    quantize: str | None = None,
) -> ParallelModel:
    """Plan `model` for the running job, and return this rank's share of it. Every rank calls this.

    After this call `model` no longer holds its weights. Use the result's `parameters()`. Its buffers, attributes, hooks
    and modes still count. If it was wholly in eval mode, it is now in train mode. A model with nothing to train needs
    no loss, and is planned for `predict` and `evaluate` alone. Any model is planned within the memory that the job's
    other parallel models leave.

    Args:
        model: any module, with real weights (rank 0's count) or on the meta device.
        inputs: the largest whole batch expected: a mapping of keyword arguments, a tuple, or one tensor.
        target, loss_fn: the loss is `loss_fn(output, target)`, or `(loss, metrics)` from it. Without `loss_fn` it is
            the output's `loss`, or the output itself.
        batch_dims: input name → its batch dimension, or `None` if it is not split. The default is 0.
        mp_policy: the dtypes to compute in, and to sum gradients in.
        compile: whether to `torch.compile` each distinct block. A second length compiles once more, for all.
        plan: a plan or its file. Otherwise one is searched for within `layout` on `cluster`, or read from `cache`.
        cluster: by default the running job's. Its links, and a GPU without a preset, are timed for a few seconds.
        weights: for a meta model, a Hugging Face name or folder, or a safetensors file.
        init_fn: for a meta model, called on each module, children first. The default is the model's own initialiser.
        seed: of a meta model's initial weights, and of the random numbers in a step.
        timeout: seconds that a rank waits for another before it fails.
        rules: how your own operators may be split.
        trials: how many of the likeliest plans to time on the running job. The fastest is used.
        exact_loss: whether results are the whole batch's where rows interact. That can take a second forward pass, or
            rule out microbatches. If not, pieces of the batch are averaged. The default is a given plan's choice, and
            otherwise True.
        master_weights: whether trainable weights of 16 bits rest and are updated in float32. They still compute, and
            are exported, in their own dtype. The default is a given plan's choice, and otherwise True.
        called: whether to plan for calls with each rank's own rows, which need no loss, and not for `step`. The model
            then keeps its mode. `inputs` still has the rows of all ranks. The default is a given plan's choice.
        optimizer: the class that you will train with, or the name of its kind, for the plan to leave room for. The
            default is a given plan's choice, and otherwise AdamW.
        quantize: "nf4" keeps the frozen linear layers but the head in 4 bits. The default is a given plan's choice.
    """
    is_timeout = isinstance(timeout, int | float) and 0 < timeout < math.inf
    job = Job(timeout if is_timeout else DEFAULT_TIMEOUT)

    def check_arguments() -> None:
        require("timeout", timeout, int | float)
        if not is_timeout:
            raise InputError(f"timeout must be a positive number of seconds, not {timeout!r}.")
        require("model", model, nn.Module)
        require("plan", plan, Plan | str | os.PathLike | None)
        require("layout", layout, Layout | None)
        require("cluster", cluster, Cluster | None)
        require("cache", cache, str | os.PathLike | None)
        require("seed", seed, int)
        require("weights", weights, str | os.PathLike | None)
        require("exact_loss", exact_loss, bool | None)
        require_function("init_fn", init_fn)
        require_count("trials", trials, least=0)
        if trials and plan is not None:
            raise InputError("trials chooses a plan, and plan gives one. Leave out one of the two.")

    def checked(given: Plan, example: Example) -> Plan:
        check_match(given, example.subject, job.ranks, layout, cluster)
        warn_if_crowded(given)
        return given

    with job.closing_if_refused(), contextlib.ExitStack() as packing:
        job.together(check_arguments)
        seed, trials, given = job.from_first_rank(
            lambda: (seed, trials, plan if isinstance(plan, Plan | None) else Plan.load(plan))
        )
        code = quantize or (CODES[0] if given and given.subject.quantised else None)
        quantisation = job.together(lambda: Quantisation(model, code))
        released = [name for name, each in model.named_parameters() if isinstance(each, ReleasedParameter)]
        with as_meta_model(model):
            sources = job.together(lambda: Sources(model, weights, init_fn, released, quantisation))
        packing.enter_context(quantisation.swapped())
        if given:
            mp_policy = mp_policy or policy_of(given.subject.precision)
            batch_dims = given.subject.batch_dims if batch_dims is None else batch_dims
            compile = given.subject.compile if compile is None else compile
        averages_inside = bool(given and given.subject.averages_inside and exact_loss is not False)
        if exact_loss is None:
            exact_loss = given.subject.exact_loss if given else True
        if master_weights is None:
            master_weights = given.subject.master_weights if given else True
        calling = job.together(lambda: calling_of(bool(given and given.subject.called) if called is None else called))
        kind = job.together(lambda: kind_of(optimizer or (given.subject.optimizer if given else "adamw")))
        task = Task(
            model,
            loss_fn,
            mp_policy,
            rules,
            exact_loss,
            master_weights,
            averages_inside,
            _stages_of(given),
            called=calling,
            optimizer=kind,
        )
        without_hub_kernels(model)
        with announced_if_slow("capturing the model", job.rank == 0):
            example = job.together(
                lambda: Example.of(task, inputs, target, batch_dims, job.device, compile, quantisation)
            )
        job.together(example.check_unshared)
        if given:
            chosen = job.from_first_rank(lambda: checked(given, example))
        else:
            if example.subject.quantised and not FSDP_TAKES_INTEGERS:
                pins = layout or Layout()
                job.together(lambda: _check_packed_weights_can_be_held(pins))
                layout = dataclasses.replace(pins, zero=0, offload=pins.offload or "none")
            running = running_cluster(job, cluster, layout, cache)
            left = job.from_first_rank(lambda: beside_other_models(running, calling.reserved_bytes if calling else 0))
            with naming_other_models(running, left):
                if trials:
                    batch = Batch.of(inputs, target, batch_dims, model=model)
                    chosen = fastest_plan(job, example, batch, left, layout, trials, cache)
                else:
                    with announced_if_slow("searching for a plan", job.rank == 0 and not sys.stderr.isatty()):
                        chosen = job.from_first_rank(lambda: example.search(left, layout, cache))
        parallel = distribute(job, example, chosen, sources, seed)
        quantisation.keep()
    return parallel


@torch.inference_mode(False)  # the shards outlive the caller's
def distribute(job: Job, example: Example, plan: Plan, sources: Sources, seed: int) -> ParallelModel:
    """Every rank calls this. The result owns the job, and the model no longer holds its weights."""
    model = example.tracker.task.model
    with job.closing_if_refused():
        if plan.subject.quantised:
            _check_packed_weights_can_be_held(plan.layout)
        with announced_if_slow("laying the plan over the model", job.rank == 0):
            programs = example.first_programs(job, plan)
        with announced_if_slow("giving each rank its weights", job.rank == 0), as_meta_model(model):
            state = ModelState(example.tracker.task, programs.first, Mesh(job, plan), seed)
            buffer_values = sources.fill(job, state.parameters, seed)
    state.buffers.fill(buffer_values)
    release_parameters(model)
    return ParallelModel(Runtime(programs, state))


def _check_packed_weights_can_be_held(layout: Layout) -> None:
    uses_fsdp = layout.zero or layout.shard_group not in (None, 1) or offloads_state(layout.offload)
    if uses_fsdp and not FSDP_TAKES_INTEGERS:
        raise LayoutError(
            "FSDP holds weights of 4 bits only from torch 2.13 on. Upgrade, or pin Layout(zero=0, offload='none')."
        )


def _stages_of(plan: Plan | None) -> dict[str, int]:
    stages = list(enumerate(plan.stages)) if plan else []
    return {name: at for at, stage in reversed(stages) for name in stage.parameters}
