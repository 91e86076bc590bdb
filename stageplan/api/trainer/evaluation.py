"""A planned trainer's evaluation. The stock `prediction_step` is captured, so only what it returns is gathered."""

import contextlib
import warnings
from collections.abc import Callable
from typing import Any

from torch import nn
from transformers import Trainer

from stageplan.api.trainer import refusals
from stageplan.api.trainer.planning import Planning, setting
from stageplan.errors import CaptureError


class Evaluating(Planning):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._preprocess: Callable[[Any, Any], Any] | None = None
        """During the loop: `preprocess_logits_for_metrics`, if `prediction_step` applies it."""
        self._captures_preprocess = True
        super().__init__(*args, **kwargs)

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        """An `evaluator` of sentence-transformers uses the model on one rank, and moves it between devices."""
        if getattr(self, "evaluator", None) is None:
            return super().evaluate(*args, **kwargs)
        with self._planned(None).as_one_process():
            return super().evaluate(*args, **kwargs)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        self._planned(None if self._trains else dataloader)
        if self._why_calls:
            return super().evaluation_loop(self.accelerator.own_batches(dataloader), *args, **kwargs)
        loader = self.accelerator.whole_batches(dataloader)
        with contextlib.ExitStack() as stack:
            # The loop weighs a batch's loss by this many rows.
            stack.enter_context(setting(self.args, "per_device_eval_batch_size", loader.total_batch_size))
            if not refusals.overrides(type(self), "prediction_step"):  # one would expect the logits
                stack.enter_context(setting(self, "_preprocess", self.preprocess_logits_for_metrics))
                stack.enter_context(setting(self, "preprocess_logits_for_metrics", None))
            return super().evaluation_loop(loader, *args, **kwargs)

    def prediction_step(
        self, model: nn.Module, inputs: Any, prediction_loss_only: bool, ignore_keys: Any = None
    ) -> Any:
        if self._why_calls:
            return self._stock_step(model, inputs, prediction_loss_only, ignore_keys)
        batch = self._rows_of(inputs) if prediction_loss_only else dict(self._prepare_inputs(inputs))

        def predicted(preprocesses: bool) -> Any:
            target = {"loss_only": bool(prediction_loss_only), "ignored": ignore_keys, "preprocesses": preprocesses}
            with self._naming_the_method():
                results, metrics = self.parallel.predict(batch, target)
            self._note_metrics("eval", metrics)
            return results

        if self._preprocess is None or prediction_loss_only:
            return predicted(False)
        if self._captures_preprocess:
            try:
                return predicted(True)
            except CaptureError as error:
                cause, self._captures_preprocess = error, False
            warnings.warn(f"preprocess_logits_for_metrics runs on the logits of all ranks' rows. {cause}", stacklevel=2)
        loss, logits, labels = predicted(False)
        return loss, self._preprocess(logits, labels), labels

    def _predictions(self, model: nn.Module, inputs: Any, loss_only: bool, ignored: Any, preprocesses: bool) -> Any:
        with setting(self, "_prepare_inputs", dict):  # that has run on the host
            loss, logits, labels = self._stock_step(model, inputs, loss_only, ignored)
        return loss, self._preprocess(logits, labels) if preprocesses and self._preprocess else logits, labels

    _stock_step = Trainer.prediction_step
