"""A transformers `Trainer` that plans its model when that is first needed.

If it can, it captures its own `compute_loss`. Otherwise that runs as it is, and calls the model (`calls/`).
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from transformers import Trainer

from stageplan.api.parallel_model import ParallelModel
from stageplan.api.parallelize import DEFAULT_TIMEOUT, parallelize
from stageplan.api.trainer import refusals
from stageplan.api.trainer.accelerator import PlannedAccelerator, WholeBatchAccelerator, unwrapped
from stageplan.api.trainer.calls.served import Served, cast_inputs
from stageplan.api.trainer.documents import dealt_out, documents_of, keeps_documents_apart
from stageplan.api.trainer.loader import WholeBatches, largest_batch
from stageplan.capture.state.code import with_inner
from stageplan.capture.state.refs import key_ref
from stageplan.capture.task import MethodLoss, cast_floats
from stageplan.cluster import launcher
from stageplan.cluster.detect import own_device
from stageplan.errors import CaptureError
from stageplan.modules import package_of
from stageplan.report.progress import announce
from stageplan.report.summary import layout_line
from stageplan.runtime.distributed.job import Job

_CPU = torch.device("cpu")
_REFUSED_IN_A_CAPTURE = ("log",)
_CALLING_LIBRARIES = ("trl", "sentence_transformers")
"""Their losses read values, or relate the rows of one rank to each other."""
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Planning(Trainer):
    parallel_options: ClassVar[Mapping[str, Any]] = {}
    _why_calls: str | None = None
    """Why it calls its model, if it does. It then acts as the stock class under DDP."""

    def __getattribute__(self, name: str) -> Any:
        """During a capture, it records what is used, wherever the trainer has been passed to."""
        if torch.compiler.is_exporting() and _is_watched(name):
            super().__getattribute__("_used").add(name)
        return super().__getattribute__(name)

    def create_accelerator_and_postprocess(self) -> None:
        """The constructor calls this first."""
        args = self.args
        self._why_calls = self._reason_to_call()
        refusals.check_arguments(args, is_captured=not self._why_calls)
        if args.device.type == "cpu" and args.world_size < launcher.ranks():  # accelerate joins CPUs only if asked to
            args.use_cpu = True
            del args._setup_devices  # which is cached
        refusals.check_device(args, own_device())
        job = Job(DEFAULT_TIMEOUT)
        super().create_accelerator_and_postprocess()
        refusals.check_job(self, job.ranks)
        kind = PlannedAccelerator if self._why_calls else WholeBatchAccelerator
        self.accelerator = kind(job, self._leaves_alone, **self._accelerator_settings)
        self.gather_function = self.accelerator.gather_for_metrics
        self.current_gradient_accumulation_steps = args.gradient_accumulation_steps
        self._used: set[str] = set()
        self._planned_model: nn.Module | None = None
        self._served: Served | None = None
        self._keeps_documents_apart: bool | None = None
        """Whether the model does. That is found out when a flattened batch comes."""
        self._loss_metrics: dict[str, torch.Tensor] = {}
        """While `compute_loss` is captured, it may put sums over the rows here."""

    def _reason_to_call(self) -> str | None:
        """One that is known before any capture."""
        for owner in refusals.overrides(type(self), "compute_loss"):
            if package_of(owner) in _CALLING_LIBRARIES:
                return "as the stock class does under DDP"
        if refusals.replaces(type(self), "training_step"):
            return "since training_step is overridden"
        return "for predict_with_generate" if getattr(self.args, "predict_with_generate", False) else None

    def _leaves_alone(self, model: nn.Module) -> bool:
        return model is self.model

    def _build_accelerator_args(self, **kwargs: Any) -> dict[str, Any]:
        self._accelerator_settings = super()._build_accelerator_args(**kwargs)
        return self._accelerator_settings

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """Only a rank's shards go there, unless the constructor itself runs the model."""
        if getattr(self.args, "precompute_ref_log_probs", False):
            super()._move_model_to_device(model, device)

    def _prepare_input(self, data: Any) -> Any:
        """A batch stays on the host, from where each rank takes its own rows."""
        if self._why_calls:
            return super()._prepare_input(data)
        return dict(data) if isinstance(data, Mapping) else data

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        return super().get_batch_samples(epoch_iterator, num_batches, device if self._why_calls else _CPU)

    @property
    def parallel(self) -> ParallelModel:
        """This rank's share of the model. If nothing has been planned yet, every rank must ask for it."""
        return self._planned(None).parallel

    def _planned(self, loader: Any) -> Served:
        """`loader` is the one to train on, or one to evaluate if the trainer has no training data."""
        if self._served is None or self._planned_model is not self.model:
            if self._served is not None:  # `model_init` has made another model
                self._served.close()
                self._keeps_documents_apart = None
            self._served, self._planned_model = self._serve(loader), self.model
            self.accelerator.parallel = self._served.parallel
            if self.is_world_process_zero():
                way = f"The trainer calls the model, {self._why_calls}" if self._why_calls else "The loss is captured"
                announce(f"Planned: {layout_line(self._served.parallel.plan.layout)}. {way}.")
        return self._served

    @property
    def _trains(self) -> bool:
        return self.train_dataset is not None or self.is_in_train

    @property
    def _dtype(self) -> torch.dtype | None:
        """To compute in, by the trainer's arguments."""
        return _DTYPES.get(self.accelerator.mixed_precision)

    def _options(self) -> dict[str, Any]:
        """Those of `parallelize`."""
        options = {"seed": self.args.seed, "timeout": self.args.ddp_timeout, **self.parallel_options}
        if self._dtype:
            options.setdefault("mp_policy", MixedPrecisionPolicy(self._dtype, cast_forward_inputs=not self._why_calls))
        if self.args.torch_compile:
            options.setdefault("compile", True)
        given = unwrapped(self.optimizer) if self.optimizer else (self.optimizer_cls_and_kwargs or [None])[0]
        is_known = issubclass(given if isinstance(given, type) else type(given), torch.optim.Optimizer)
        options.setdefault("optimizer", given if is_known else refusals.OPTIMIZER_KINDS[self.args.optim.value])
        options.pop("inputs", None)
        return options

    def _to_plan_for(self, loader: Any) -> WholeBatches | None:
        """None if the user has given an example."""
        if self.parallel_options.get("inputs") is not None:
            return None
        if loader is None:
            loader = self.get_train_dataloader() if self._trains else self.get_eval_dataloader()
        return self.accelerator.whole_batches(loader)

    def _largest_batch(self, loader: Any, prepare: Callable[[Any], dict[str, Any]]) -> Any:
        if (batches := self._to_plan_for(loader)) is None:
            return self.parallel_options["inputs"]
        return largest_batch(batches, self.accelerator.hosts, prepare, self.model)

    def _serve(self, loader: Any) -> Served:
        refusals.check_model(self)
        if getattr(self.model, "is_activation_checkpointing", False):  # the plan chooses what to recompute
            self.model.activation_checkpointing_disable()
        if not self._trains:
            self.model.requires_grad_(False)
        if not self._why_calls:
            try:
                return Served(self._with_captured_loss(loader), "", self._dtype, self.label_names)
            except CaptureError as error:
                if not (self._own_loss() or self.compute_loss_func):
                    raise
                self._why_calls = f"since its loss cannot be captured. {' '.join(str(error).split()).removesuffix('.')}"
            self.accelerator.__class__ = PlannedAccelerator  # others may hold it by now
            self.gather_function = self.accelerator.gather_for_metrics
        return self._serve_calls(loader)

    def _with_captured_loss(self, loader: Any) -> ParallelModel:
        inputs = self._largest_batch(loader, self._rows_of)
        if self._trains:
            target = {"count": self._get_num_items_in_batch([inputs], _CPU)}
        else:
            target = {"loss_only": False, "ignored": None, "preprocesses": False}
        watched, steps = _names_used(type(self), "_captured"), self.args.gradient_accumulation_steps
        loss_fn = MethodLoss(self._captured, self, watched, self._used, steps)
        return parallelize(self.model, inputs, target=target, loss_fn=loss_fn, called=False, **self._options())

    def _rows_of(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        inputs = dict(self._prepare_inputs(batch))
        documents = documents_of(inputs) if self.args.world_size > 1 and self._counts_labels_only else []
        if documents and self._keeps_documents_apart is None:
            with self._served.routes.lifted() if self._served else contextlib.nullcontext():
                self._keeps_documents_apart = keeps_documents_apart(self.model, inputs)
        is_dealt = documents and self._keeps_documents_apart
        return dealt_out(inputs, documents, self.args.world_size) if is_dealt else inputs

    @property
    def _counts_labels_only(self) -> bool:
        """Whether the loss is known to ignore tokens without a label, as a router's balancing loss does not."""
        is_routed = getattr(getattr(self.model, "config", None), "output_router_logits", False)
        is_own = self._own_loss() or self.compute_loss_func or is_routed or getattr(self, "aux_loss_enabled", False)
        return self._loss_shifts_labels and not is_own

    def _own_loss(self) -> type | None:
        """The user's class that overrides `compute_loss`."""
        owner = next(kind for kind in type(self).__mro__ if "compute_loss" in vars(kind))
        return None if owner is Trainer or refusals.is_ours(owner) else owner

    @contextlib.contextmanager
    def _naming_the_method(self) -> Iterator[None]:
        try:
            yield
        except CaptureError as error:
            if (owner := self._own_loss()) is None:
                raise
            raise CaptureError(f"{owner.__name__}.compute_loss cannot be captured. {error}") from error

    def _captured(self, model: nn.Module, inputs: dict[str, Any], target: Any, dtype: torch.dtype | None) -> Any:
        """For a step, the loss and the metrics. For an evaluation, what `_predictions` gives, and the metrics."""
        with _computing_in(dtype, model, self.label_names), setting(self, "_loss_metrics", {}):
            if "count" not in target:
                return self._predictions(model, inputs, **target), self._loss_metrics
            with self.compute_loss_context_manager():
                return self.compute_loss(model, inputs, num_items_in_batch=target["count"]), self._loss_metrics

    def _note_metrics(self, mode: str, metrics: Mapping[str, torch.Tensor]) -> None:
        """Takes the `_loss_metrics` of a whole batch."""


def _names_used(kind: type, method: str) -> set[str]:
    """All the names in the method, and in the methods that it names. This guess mostly spares a second capture."""
    pending, found = [method], set[str]()
    while pending:
        if (name := pending.pop()) in found or not _is_watched(name):
            continue
        found.add(name)
        for member in (vars(owner)[name] for owner in kind.__mro__ if name in vars(owner)):
            code = getattr(inspect.unwrap(getattr(member, "fget", member)), "__code__", None)
            named = [each for inner in with_inner(code) for each in inner.co_names] if code else []
            pending += named
            if name not in named:  # it does not call the one that it overrides
                break
    return found


def _is_watched(name: str) -> bool:
    return not name.startswith("__") and name not in _REFUSED_IN_A_CAPTURE


@contextlib.contextmanager
def _computing_in(dtype: torch.dtype | None, model: nn.Module, label_names: list[str]) -> Iterator[None]:
    """As under accelerate's autocast, the model's output comes back in float32."""

    def before(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        return cast_inputs(args, kwargs, dtype, label_names)

    with contextlib.ExitStack() as stack:
        if dtype:
            stack.enter_context(model.register_forward_pre_hook(before, with_kwargs=True))
            stack.enter_context(model.register_forward_hook(lambda _, __, output: cast_floats(output, torch.float32)))
        yield


@contextlib.contextmanager
def setting(owner: object, name: str, value: object) -> Iterator[None]:
    """For a while, the instance has this attribute."""
    ref = key_ref(vars(owner), name)
    before = ref.get()
    ref.put(value)
    try:
        yield
    finally:
        ref.put(before)
