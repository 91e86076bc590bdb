"""A trainer whose loss runs as it is, on each rank's own batch, and calls the planned model."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from transformers.trainer_pt_utils import find_batch_size

from stageplan.api.parallelize import parallelize
from stageplan.api.trainer import refusals
from stageplan.api.trainer.calls import sampling
from stageplan.api.trainer.calls.first_call import FirstCall, first_call, intercepting, longest_row
from stageplan.api.trainer.calls.served import Served, cast_inputs, outside_of
from stageplan.api.trainer.planning import Planning
from stageplan.capture.batch import Batch, as_inputs
from stageplan.capture.task import Calling, Task
from stageplan.cluster.detect import detected
from stageplan.modules import restoring_modes
from stageplan.runtime.calls.generation import generation_of
from stageplan.weights.rng import own_streams

_MOST_SHARE_KEPT_WHOLE = 1 / 4
"""Of a device's memory, for a reference, a teacher or a reward model. A larger one gets a plan of its own."""
_BYTES_OF_A_TRAINED_WEIGHT = 20  # a whole copy and its gradient, and the shard's gradient and Adam's state
_FOR_OTHER_MODELS = ("seed", "timeout", "mp_policy", "compile", "cluster", "rules")


class CallingModel(Planning):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._others: dict[nn.Module, Served | int] = {}
        """For each of the trainer's other models: its plan, or else the bytes that it takes, or will, of a device."""
        self._around_loss: contextlib.ExitStack | None = None
        self._longest_row = 0
        super().__init__(*args, **kwargs)

    @functools.cached_property
    def _memory_bytes(self) -> int:
        """Of a device. Every rank asks at the same time, and gets the same."""
        cluster = self.parallel_options.get("cluster")
        return self.accelerator.hosts.from_first_rank(lambda: (cluster or detected()[0]).usable_memory_bytes)

    def _leaves_alone(self, model: nn.Module) -> bool:
        if model is self.model or model in self._others:
            return True
        needs = generation_of(Task(model))
        # A reference that follows the model is written to, and a rank calls only the teachers of its own rows.
        is_exempt = getattr(self.args, "sync_ref_model", False) or getattr(self, "_multi_teacher", False)
        may_plan = self._why_calls and self.args.world_size > 1 and not is_exempt
        if not may_plan or needs.whole_bytes <= _MOST_SHARE_KEPT_WHOLE * self._memory_bytes:
            self._others[model] = needs.whole_bytes
            return False
        self._others[model] = needs.whole_bytes // self.args.world_size + 2 * needs.least_bytes
        waiting = contextlib.ExitStack()
        waiting.enter_context(intercepting(model, functools.partial(self._serve_other, model, waiting)))
        return True

    def _serve_other(self, model: nn.Module, waiting: contextlib.ExitStack, *call: Any) -> Any:
        """At its first call."""
        waiting.close()
        hosts, first = self.accelerator.hosts, FirstCall(*call).with_length(self._longest_row)
        batch = hosts.from_first_rank(Batch.of(self._inputs_of(first), model=model).with_values)
        inputs = _repeated(batch, batch.rows * hosts.ranks)
        options = {name: option for name, option in self._options().items() if name in _FOR_OTHER_MODELS}
        with own_streams():
            parallel = parallelize(model.requires_grad_(False), inputs, called=Calling(first.entry), **options)
        self._others[model] = served = Served(parallel, first.entry, self._dtype, self.label_names)
        if self._around_loss:
            self._around_loss.enter_context(served.with_outer_weights())
        return served.call(*call)

    def _inputs_of(self, call: FirstCall) -> Any:
        return as_inputs(*cast_inputs(call.args, call.kwargs, self._dtype, self.label_names))

    def _serve_calls(self, loader: Any) -> Served:
        with own_streams():  # so that it samples as the stock class would
            (entry, inputs), model = self._first_call(loader), self.model
            outside = {getattr(module, key) for module, key in outside_of(model, entry)}
            reserved_bytes = sum(each for each in self._others.values() if isinstance(each, int))
            reserved_bytes += sum(
                p.numel() * (_BYTES_OF_A_TRAINED_WEIGHT if p.requires_grad else p.itemsize) for p in outside
            )
            reserved_bytes += int(sampling.share_of_vllm(self.args) * self._memory_bytes)
            calling = Calling(entry, self.args.gradient_accumulation_steps, reserved_bytes)
            parallel = parallelize(model, inputs, called=calling, **self._options())
        served = Served(parallel, entry, self._dtype, self.label_names)
        self._longest_row = longest_row(inputs)
        self.__dict__["compute_loss"] = functools.partial(self._with_outer_weights, type(self).compute_loss)
        if sampler := getattr(self, "vllm_generation", None):
            sampling.feed_vllm(sampler, served)
        for callback in self.callback_handler.callbacks:
            if hasattr(callback, "sync_target_model"):
                callback.sync_target_model = functools.partial(sampling.move_toward, served)
        return served

    def _first_call(self, loader: Any) -> tuple[str, Any]:
        """The module's path, and its inputs for the largest batch with the rows of all ranks."""
        self.__dict__.pop("compute_loss", None)
        if sampling.samples(self):
            batch: Mapping[str, Any] = sampling.largest_sample(self, self._to_plan_for(loader))
        else:
            batch = self._prepare_inputs(self._largest_batch(loader, dict))
        has_own_step = refusals.replaces(type(self), "training_step") and self._trains
        run = self.training_step if has_own_step else self.compute_loss
        count = self._get_num_items_in_batch([batch], self.args.device) if self._trains else None

        def find() -> FirstCall:
            with restoring_modes(self.model), torch.enable_grad():
                self.model.train(self._trains)
                return first_call(
                    self.model, self.args.device, lambda: run(self.model, dict(batch), num_items_in_batch=count)
                )

        # A loss may call the model again, on a longer column of the batch. Or each rank's may call it on a few rows.
        first = self.accelerator.hosts.together(find)
        inputs = self._inputs_of(first.with_length(longest_row(batch)))
        given = Batch.of(inputs, None, self.parallel_options.get("batch_dims"), model=self.model)
        rows = min(given.rows * self.args.world_size, find_batch_size(batch) or 0) if not given.pictures else 0
        return first.entry, _repeated(given, rows) if rows > given.rows else inputs

    def _with_outer_weights(self, compute_loss: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._around_loss:
            return compute_loss(self, *args, **kwargs)
        try:
            with contextlib.ExitStack() as self._around_loss:
                for served in (self._served, *self._others.values()):
                    if isinstance(served, Served):
                        self._around_loss.enter_context(served.with_outer_weights())
                return compute_loss(self, *args, **kwargs)
        finally:
            self._around_loss = None


def _repeated(batch: Batch, rows: int) -> Any:
    """Its inputs, with so many rows."""
    return batch.at_rows([row % batch.rows for row in range(rows)]).arguments[0]
