"""A planned trainer's files. A checkpoint has the model as transformers saves it, beside stageplan's own."""

import functools
from pathlib import Path
from typing import Any

import torch
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINING_ARGS_NAME

from stageplan.api.trainer import refusals
from stageplan.api.trainer.accelerator import unwrapped
from stageplan.api.trainer.planning import Planning
from stageplan.errors import InputError
from stageplan.integrations.adapters import Adapter, has_adapter
from stageplan.weights.manifest import MANIFEST


class Saving(Planning):
    """Every rank makes these calls, as it does under FSDP."""

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """A class with a `_save` of its own finds the whole model on rank 0's host."""
        if not refusals.replaces(type(self), "_save"):
            return super().save_model(output_dir, _internal_call)
        runtime, save = self.parallel._runtime, functools.partial(super().save_model, output_dir, _internal_call)
        with runtime.call("save_model", saves=True):
            whole = runtime.state.on_first_rank(runtime.state.tensors)
        with runtime.routes.lifted(), runtime.state.holding(whole):
            self.accelerator.hosts.from_first_rank(save)

    def _save(self, output_dir: str | None = None, state_dict: object = None) -> None:
        folder = Path(output_dir or self.args.output_dir)
        self.parallel.save_pretrained(folder)

        def write_the_rest() -> None:
            for processor in (self.processing_class, getattr(self.data_collator, "tokenizer", None)):
                if processor is not None:
                    processor.save_pretrained(folder)
                    break
            torch.save(self.args, folder / TRAINING_ARGS_NAME)

        self.accelerator.hosts.from_first_rank(write_the_rest)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        state, path = self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME)
        self.accelerator.hosts.from_first_rank(lambda: torch.save(state, path))
        parallel = self.parallel
        is_base_stored = has_adapter(self.model) and not Adapter(parallel._runtime.state).resized
        parallel.save_checkpoint(output_dir, unwrapped(self.optimizer), frozen=not is_base_stored)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        """Rank 0 writes last, and removes old checkpoints. No rank may look for one before that."""
        self.accelerator.hosts.together(lambda: super(Saving, self)._save_checkpoint(*args, **kwargs))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: object = None) -> None:
        """A whole checkpoint is loaded later, with the optimizer."""
        folder = Path(resume_from_checkpoint)
        if (folder / MANIFEST).is_file():
            return
        if (folder / OPTIMIZER_NAME).is_file():
            cause = f"its {OPTIMIZER_NAME} was not written under sp.trainer"
        else:
            cause = "it has no optimizer: it was saved with save_only_model, or the save was cut short"
        raise InputError(
            f"resume_from_checkpoint cannot use {folder}, since {cause}. Resume from another checkpoint. To start a "
            "new run from its weights, load the model from it."
        )

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None:
            self.parallel.load_checkpoint(checkpoint, unwrapped(self.optimizer))
            self.lr_scheduler.load_state_dict(torch.load(Path(checkpoint, SCHEDULER_NAME), weights_only=True))

    def _load_best_model(self) -> None:
        self.parallel.load_checkpoint(self.state.best_model_checkpoint)
