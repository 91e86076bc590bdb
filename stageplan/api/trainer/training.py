"""transformers' `Trainer` under a plan. Its own loop runs, and each `training_step` is one step of the whole job."""

import math
from typing import Any

import torch
from accelerate.utils.memory import clear_device_cache
from torch import nn
from torch.optim import Optimizer

from stageplan.api.parallel_model import ParallelModel
from stageplan.api.trainer.accelerator import unwrapped
from stageplan.api.trainer.calls.calling import CallingModel
from stageplan.api.trainer.evaluation import Evaluating
from stageplan.api.trainer.planning import setting
from stageplan.api.trainer.resuming import Resuming
from stageplan.errors import CaptureError, InputError


class PlannedTrainer(Evaluating, Resuming, CallingModel):
    def train(self, *args: Any, **kwargs: Any) -> Any:
        # The plan chooses what to recompute.
        with setting(self.args, "activation_checkpointing", False):
            return super().train(*args, **kwargs)

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: Any) -> Any:
        loader = self._training_batches
        super()._prepare_for_training(max_steps, loader, None)  # first, since a loss may read the scheduler
        _move_to_shards(unwrapped(self.optimizer), self.model, self._planned(loader).parallel)
        if self._why_calls:
            self._check_own_batches()
            loader = self.callback_handler.train_dataloader = self.accelerator.own_batches(loader)
        self._load_optimizer_and_scheduler(resume_from_checkpoint)
        self._load_scaler(resume_from_checkpoint)
        return self.parallel, loader

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        if self._why_calls:
            return super().training_step(self.model, inputs, num_items_in_batch)
        self.model.train()
        getattr(unwrapped(self.optimizer), "train", lambda: None)()
        if (every := self.args.torch_empty_cache_steps) and self.state.global_step % every == 0:
            clear_device_cache()
        if (is_scaled := self.loss_is_scaled_for_ga) is None:
            is_counted = self.model_accepts_loss_kwargs and num_items_in_batch is not None
            is_scaled = is_counted or self.compute_loss_func is not None
        scale = share = 1.0 if is_scaled else 1 / self.current_gradient_accumulation_steps
        if (scaler := self.accelerator.scaler) is not None:
            scale = scaler.scale(torch.full((), share, device=self.args.device))
        with self._naming_the_method():
            loss = self.parallel.step(self._rows_of(inputs), {"count": num_items_in_batch}, scale)
        self._note_metrics("train", self.parallel.metrics)
        return loss.float() * share

    def floating_point_ops(self, inputs: Any) -> float:
        """The trainer adds up the ranks'. It takes a packed weight's bytes for its parameters."""
        flops, subject = super().floating_point_ops(inputs), self.parallel.plan.subject
        if flops and subject.quantised:
            uncounted = sum(count - math.prod(subject.parameter_shapes[n]) for n, count in subject.quantised.items())
            flops *= 1 + uncounted / self.model.num_parameters(exclude_embeddings=True)
        return flops / (1 if self._why_calls else self.args.world_size)

    def log(self, logs: dict[str, Any], start_time: float | None = None) -> None:
        if torch.compiler.is_exporting():
            raise CaptureError("It calls self.log, but its Python runs only when it is captured. Log from a callback.")
        if "loss" in logs and self.is_in_train and (stats := self.parallel.stats).mfu is not None:
            logs |= {"tokens_per_second": stats.tokens_per_second, "mfu": stats.mfu}
        super().log(logs, start_time)


def _move_to_shards(optimizer: Optimizer, model: nn.Module, parallel: ParallelModel) -> None:
    """From the model's parameters. Groups keep their order and settings on every rank, though some may end empty."""
    shards, ours = dict(parallel.named_parameters()), dict.fromkeys(parallel.parameters())
    names = {parameter: name for name, parameter in model.named_parameters()}
    given = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if any(parameter in names for parameter in optimizer.state):
        raise InputError(
            f"The {type(optimizer).__name__} in optimizers= has state for whole parameters already. Pass one that "
            "makes its state at its first step, and resume with resume_from_checkpoint."
        )
    if any(parameter.requires_grad and parameter not in names and parameter not in ours for parameter in given):
        raise InputError("The trainer's optimizer has a parameter that is not the model's. Add it to the model.")
    for group in optimizer.param_groups:
        moved = (shards.get(names[each]) if each in names else each for each in group["params"])
        group["params"] = [parameter for parameter in moved if parameter in ours]
        group.pop("param_names", None)
    if not any(group["params"] for group in optimizer.param_groups):  # a `GradScaler` wants one
        optimizer.param_groups[0]["params"] = list(ours.keys() - shards.values())
