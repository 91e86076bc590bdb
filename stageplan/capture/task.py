"""What gets traced: the user's model and loss, with the choices that shape their graph."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy

from stageplan.capture.batch import Batch, as_arguments
from stageplan.errors import CaptureError
from stageplan.ir import Output, Role
from stageplan.ir.outputs import LOSS, Results
from stageplan.ir.values import sum_dtype
from stageplan.passes.batch.whole_batch import Exactness
from stageplan.torch_internals import pytree

Mode = Literal["train", "evaluate", "predict", "call"]
"""In a `call` the model stays in the mode that it is in, and the user differentiates its outputs."""


@dataclass(frozen=True)
class MethodLoss:
    """A `loss_fn` that calls the model itself, as a trainer's method does.

    All of its owner would be far too much to watch for changes, so only what the method uses is watched.
    """

    run: Callable[[nn.Module, Any, Any, torch.dtype | None], Any]
    """Takes the model, the inputs, the target and the dtype to compute in, and gives what a `loss_fn` would."""
    owner: object
    watched: set[str]
    """The names of the owner's attributes and methods that it is known to use."""
    used: set[str] = field(default_factory=set)
    """Those that a trace has used, as the owner records them. If any was not watched, it is captured again."""
    steps_per_update: int = 1
    """All but the last of them run under `no_sync`."""

    def __call__(self, output: Any, target: Any) -> Any:
        return output


@dataclass(frozen=True)
class Calling:
    """The calls that a plan is made for. A trainer passes one as `called`."""

    entry: str = ""
    """The path of the module that is called."""
    steps_per_update: int = 1
    reserved_bytes: int = 0
    """What the caller keeps on each device."""


@dataclass(frozen=True)
class Task:
    """A model, with the user's choices that shape its graph."""

    model: nn.Module
    loss_fn: Callable[[Any, Any], Any] | None = None
    mp_policy: MixedPrecisionPolicy | None = None
    rules: Sequence[Any] = ()
    exact_loss: bool = True
    master_weights: bool = False
    averages_inside: bool = False
    """Under a plan from before format 6: where rows interact and no tail serves, pieces are averaged with a warning."""
    stages: Mapping[str, int] = field(default_factory=dict)
    """Under a given plan, the first stage that holds each parameter. The graph's order then suits its cuts."""
    variables: tuple[str, ...] = ()
    """The paths of what changes at every step, and is traced with a stand-in."""
    called: Calling | None = None
    entry: str | None = None
    """During a `call` in which each rank has a batch of its own: the path of the module that is called."""
    is_under_no_grad: bool = False
    """For a `call`."""
    optimizer: str = "adamw"
    """The kind that a plan leaves room for."""
    output_fn: Callable[[Any, Any], Any] | None = None
    """During a call of `predict`: what gives its result, from the model's output and the target."""
    numbers: dict[str, Any] = field(default_factory=dict)
    """The latest value of each input that is a Python number. They count as read, so they can become variables."""

    @property
    def steps_per_update(self) -> int:
        source = self.called or self.loss_fn
        return source.steps_per_update if isinstance(source, Calling | MethodLoss) else 1

    @property
    def exactness(self) -> Exactness:
        if self.entry is not None:
            return "on each rank"
        return "nowhere" if not self.exact_loss else "in the tail" if self.averages_inside else "everywhere"

    def stored_dtype(self, parameter: torch.Tensor) -> torch.dtype:
        """The dtype in which a parameter rests and is updated. In 16 bits, small updates would round away."""
        return sum_dtype(parameter.dtype) if self.master_weights and parameter.requires_grad else parameter.dtype

    def compute_dtype(self, tensor: torch.Tensor) -> torch.dtype:
        if self.mp_policy and self.mp_policy.param_dtype and tensor.is_floating_point():
            return self.mp_policy.param_dtype
        return tensor.dtype

    def gradient_dtype(self, parameter: torch.Tensor) -> torch.dtype:
        """The dtype in which a parameter's gradients are summed."""
        if self.mp_policy and self.mp_policy.reduce_dtype:
            return self.mp_policy.reduce_dtype
        return torch.promote_types(self.compute_dtype(parameter), torch.float32)

    def call(self, batch: Batch, tensors: Mapping[str, torch.Tensor]) -> tuple[Any, Any]:
        """The model's output, and the target."""
        inputs, target = batch.rebuild(tensors, self.numbers)
        if isinstance(self.loss_fn, MethodLoss) and self.entry is None:
            dtype = self.mp_policy.param_dtype if self.mp_policy else None
            return self.loss_fn.run(self.model, inputs, target, dtype), target
        if self.mp_policy and self.mp_policy.cast_forward_inputs:
            inputs = cast_floats(inputs, self.mp_policy.param_dtype)
        args, kwargs = as_arguments(inputs)
        output = self.model.get_submodule(self.entry or "")(*args, **kwargs)
        return cast_floats(output, self.mp_policy.output_dtype if self.mp_policy else None), target

    def score(self, output: Any, target: Any) -> Results:
        """The loss and the metrics."""
        metrics: Mapping[str, Any] = {}
        if self.loss_fn is not None:
            loss = self.loss_fn(output, target)
            if isinstance(loss, tuple) and len(loss) == 2 and isinstance(loss[1], Mapping):
                loss, metrics = loss
        else:
            loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
        if not isinstance(loss, torch.Tensor) or loss.ndim > 1 or (loss.ndim == 1 and loss.shape[0] != 1):
            found = f"a tensor of {loss.ndim} dimensions" if isinstance(loss, torch.Tensor) else type(loss).__name__
            if self.loss_fn is not None:
                raise CaptureError(f"loss_fn must return a scalar tensor or (loss, metrics), not {found}.")
            raise CaptureError(
                f"The model gives no scalar loss (found {found}). Pass its labels among the inputs, "
                "or pass loss_fn and target."
            )
        scores = {LOSS: loss.reshape(())}
        for name, metric in metrics.items():
            metric = metric if isinstance(metric, torch.Tensor) else torch.full((), metric)
            scores[Output(Role.METRIC, str(name))] = metric
            if metric.ndim:
                raise CaptureError(f"The metric {name!r} must be a scalar.")
        return scores


def cast_floats(tree: Any, dtype: torch.dtype | None) -> Any:
    if dtype is None:
        return tree
    return pytree.tree_map_only(torch.Tensor, lambda leaf: leaf.to(dtype) if leaf.is_floating_point() else leaf, tree)
