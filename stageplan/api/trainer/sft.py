"""TRL's `SFTTrainer` under a plan. Its own loss reads values and uses a fused head, so it is replaced."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from trl import SFTTrainer

from stageplan.api.trainer.documents import IGNORED
from stageplan.api.trainer.training import PlannedTrainer


class PlannedSFTTrainer(SFTTrainer, PlannedTrainer):
    prediction_step = PlannedTrainer.prediction_step
    _stock_step = SFTTrainer.prediction_step

    def compute_loss(
        self, model: nn.Module, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """From the model's own logits. The head's region gives the metrics too, and so need not hold those whole."""
        if self._why_calls:
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        given = {name: item for name, item in inputs.items() if name not in ("labels", "shift_labels")}
        given |= {"use_cache": False} | ({"output_router_logits": True} if self.aux_loss_enabled else {})
        outputs = model(**given)
        logits = outputs.logits.float()
        if (labels := inputs.get("shift_labels")) is None:
            labels = functional.pad(inputs["labels"], (0, 1), value=IGNORED)[:, 1:]
        if virtual_tokens := logits.shape[1] - labels.shape[1]:
            labels = torch.cat([inputs["labels"][:, :1], labels], 1)
            labels = functional.pad(labels, (virtual_tokens - 1, 0), value=IGNORED)
        is_counted = labels != IGNORED
        with torch.no_grad():
            entropy = logits.logsumexp(-1) - (logits.softmax(-1) * logits).sum(-1)
            self._loss_metrics["entropy"] = entropy.where(is_counted, 0).sum()
            self._loss_metrics["mean_token_accuracy"] = (logits.argmax(-1) == labels).sum(dtype=torch.float32)
            self._loss_metrics["labels"] = is_counted.sum(dtype=torch.float32)
            if self.aux_loss_enabled:
                self._loss_metrics["aux_loss"] = outputs.aux_loss.detach()

        if self.compute_loss_func is not None:
            loss = self.compute_loss_func(outputs, inputs.get("labels"), num_items_in_batch=num_items_in_batch)
        elif self.label_smoother is not None and self.args.loss_type == "nll":
            loss = self.label_smoother(outputs, inputs["labels"], True, num_items_in_batch)
        else:
            losses = functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
            if self.args.loss_type == "dft":  # arXiv 2508.05629
                losses = losses * losses.detach().neg().exp()
            count = is_counted.sum() if num_items_in_batch is None else num_items_in_batch
            loss = losses.sum() / count.clamp(min=1)
            if self.aux_loss_enabled:
                steps = 1 if num_items_in_batch is None else self.current_gradient_accumulation_steps
                loss = loss + self.router_aux_loss_coef * outputs.aux_loss / steps
        return (loss, outputs) if return_outputs else loss

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        mask = inputs.get("attention_mask")
        if not self._why_calls:
            self._total_train_tokens += inputs["input_ids"].numel() if mask is None else int(mask.sum())
        return super().training_step(model, inputs, num_items_in_batch)

    def _note_metrics(self, mode: str, metrics: Mapping[str, torch.Tensor]) -> None:
        """They stay on the device until they are logged."""
        for name in (name for name in metrics if name != "labels"):
            count = 1 if name == "aux_loss" else metrics["labels"].clamp(min=1)
            self._metrics[mode][name].append(metrics[name] / count)
        self._metrics[mode]["num_tokens"] = [self._total_train_tokens]

    def log(self, logs: dict[str, Any], start_time: float | None = None) -> None:
        for series in (series for by_name in self._metrics.values() for series in by_name.values()):
            series[:] = map(float, series)
        super().log(logs, start_time)
