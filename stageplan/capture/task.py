"""What gets traced: the user's model and loss as one module, on tensors that have no memory."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy

from stageplan.capture.batch import Batch
from stageplan.errors import CaptureError
from stageplan.ir.outputs import LOSS, Output, Results, Role
from stageplan.passes.whole_batch import Exactness
from stageplan.torch_internals import own_tensors, pytree

Mode = Literal["train", "evaluate", "predict", "call"]
"""In a `call` the model stays in the mode that it is in, and the user differentiates its outputs."""
_FOR_TRACING: Mapping[str, tuple[tuple[object, ...], object]] = {
    "use_cache": ((True,), False),
    "_experts_implementation_internal": (("eager", "batched_mm", "deepgemm", "sonicmoe"), "grouped_mm"),
}
"""Settings of transformers' configs: no key-value cache, and the form of experts that becomes a region."""
_ATTENTION = "_attn_implementation_internal"
"""FlashAttention's wrapper reads the mask's values. Plain attention becomes a region, which has that kernel too."""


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
    """All but the last of them are `accumulating`."""

    def __call__(self, output: Any, target: Any) -> Any:
        return output


@dataclass(frozen=True)
class Task:
    """A model, with the user's choices that shape its graph."""

    model: nn.Module
    loss_fn: Callable[[Any, Any], Any] | None = None
    mp_policy: MixedPrecisionPolicy | None = None
    rules: Sequence[Any] = ()
    exact_loss: bool | None = True
    """None is for plans from before there was a choice. Their loss is averaged over pieces, with a warning."""
    master_weights: bool = False
    averages_inside: bool = False
    """For plans from before format 6: where rows interact before the tail, the pieces' results are averaged."""
    stages: Mapping[str, int] = field(default_factory=dict)
    """Under a given plan, the first stage that holds each parameter. The graph's order then suits its cuts."""
    variables: tuple[str, ...] = ()
    """The paths of what changes at every step, and is traced with a stand-in."""
    is_under_no_grad: bool = False
    """For a `call`."""
    output_fn: Callable[[Any, Any], Any] | None = None
    """During a call of `predict`: what gives its result, from the model's output and the target."""
    numbers: dict[str, Any] = field(default_factory=dict)
    """The latest value of each input that is a Python number. They count as read, so they can become variables."""

    @property
    def steps_per_update(self) -> int:
        return self.loss_fn.steps_per_update if isinstance(self.loss_fn, MethodLoss) else 1

    @property
    def exactness(self) -> Exactness:
        return "nowhere" if not self.exact_loss else "in the tail" if self.averages_inside else "everywhere"

    def stored_dtype(self, parameter: torch.Tensor) -> torch.dtype:
        """The dtype in which a parameter rests and is updated. In 16 bits, small updates would round away."""
        if self.master_weights and parameter.requires_grad and parameter.is_floating_point():
            return torch.promote_types(parameter.dtype, torch.float32)
        return parameter.dtype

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
        if isinstance(self.loss_fn, MethodLoss):
            dtype = self.mp_policy.param_dtype if self.mp_policy else None
            return self.loss_fn.run(self.model, inputs, target, dtype), target
        if self.mp_policy and self.mp_policy.cast_forward_inputs:
            inputs = cast_floats(inputs, self.mp_policy.param_dtype)
        output = self.model(**inputs) if isinstance(inputs, dict) else self.model(*inputs)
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


def without_hub_kernels(model: nn.Module) -> None:
    """transformers would choose them anew at each change of mode, by the device of weights that are no longer there."""
    for module in model.modules():
        if getattr(module, "use_kernels", False) is True and callable(reset := getattr(module, "reset_kernels", None)):
            vars(module)["_kernels_device"] = torch.device("cpu")  # it refuses the meta device
            reset()


def named_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """The parameters and then the buffers. A tied one stands once, under its first name."""
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}


def copy_attributes(tensor: torch.Tensor, other: torch.Tensor) -> None:
    """Give `other` what the user has set on `tensor`, such as a multiplier or a mark for the optimizer."""
    vars(other).update({name: item for name, item in vars(tensor).items() if not hasattr(other, name)})


def on_meta(tensor: torch.Tensor) -> torch.Tensor:
    """A parameter or buffer without its values."""
    empty = tensor.detach().to("meta")
    empty = nn.Parameter(empty, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else empty
    copy_attributes(tensor, empty)
    return empty


def replace_tensors(model: nn.Module, replacements: Mapping[torch.Tensor, torch.Tensor]) -> None:
    """Put each replacement wherever the model holds its parameter or buffer, so that tied ones stay tied."""
    for module in model.modules():
        for table in own_tensors(module):
            table.update({name: replacements[tensor] for name, tensor in table.items() if tensor in replacements})


@contextlib.contextmanager
def restoring_tensors(model: nn.Module) -> Iterator[None]:
    """Afterwards, the model holds the parameters and buffers that it held before."""
    tables = [(table, dict(table)) for module in model.modules() for table in own_tensors(module)]
    try:
        yield
    finally:
        for table, contents in tables:
            table.clear()
            table.update(contents)


@contextlib.contextmanager
def _restoring_attributes(model: nn.Module) -> Iterator[None]:
    """Export leaves copies in the place of a module's lists and dicts, which would part them from their aliases."""
    tables = [(vars(module), dict(vars(module))) for module in model.modules()]
    try:
        yield
    finally:
        for table, contents in tables:
            table.update(contents)


def start_training(model: nn.Module) -> None:
    """`from_pretrained` leaves a model wholly in eval mode. Any other mix of modes is the user's choice."""
    if not any(module.training for module in model.modules()):
        model.train()


@contextlib.contextmanager
def restoring_modes(model: nn.Module) -> Iterator[None]:
    flags = {module: module.training for module in model.modules()}
    try:
        yield
    finally:
        for module, flag in flags.items():
            module.training = flag


def asks_for_flash(model: nn.Module) -> bool:
    return any(name == _ATTENTION for _, name, _ in _settings_for_tracing(model))


def _settings_for_tracing(model: nn.Module) -> Iterator[tuple[Any, str, object]]:
    """A config, an attribute and its value. The outermost module with a config speaks for it."""
    inner_first = ((getattr(module, "config", None), module) for module in [*model.modules()][::-1])
    for config, module in {id(config): (config, module) for config, module in inner_first}.values():
        for name, (others, wanted) in _FOR_TRACING.items():
            if isinstance(now := getattr(config, name, None), bool | str) and now in others:
                yield config, name, wanted
        if isinstance(now := getattr(config, _ATTENTION, None), str) and "flash" in now:
            has_sdpa = getattr(module, "_supports_sdpa", True) and not getattr(config, "attn_logit_softcapping", None)
            yield config, _ATTENTION, "sdpa" if has_sdpa else "eager"


@contextlib.contextmanager
def prepared(model: nn.Module, mode: Mode, fakes: Mapping[torch.Tensor, torch.Tensor]) -> Iterator[None]:
    """The model in the given mode, with fake tensors, and its configs set for tracing. All is put back after."""
    with _restoring_attributes(model), restoring_tensors(model), contextlib.ExitStack() as stack:
        # Where the user has chosen eval mode, parts keep theirs, such as a dropout that is left on to draw samples.
        if mode in ("evaluate", "predict") and model.training:
            model.eval()
        for config, name, wanted in _settings_for_tracing(model):
            stack.callback(setattr, config, name, getattr(config, name))
            setattr(config, name, wanted)
        replace_tensors(model, fakes)
        yield
