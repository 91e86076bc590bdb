"""A run that resumes on another number of ranks goes on with the batches that it would have had."""

import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel, PositiveInt, ValidationError
from transformers.trainer import TRAINER_STATE_NAME

from stageplan.api.trainer.calls import sampling
from stageplan.api.trainer.planning import setting
from stageplan.api.trainer.saving import Saving
from stageplan.errors import InputError, name_fields
from stageplan.files import write_text
from stageplan.report.progress import announce

_FILE = "batching.json"


class _Batching(BaseModel):
    """How a run makes an update."""

    ranks: PositiveInt
    batch_rows: PositiveInt
    """Of all ranks."""
    accumulation_steps: PositiveInt
    asked_rows: PositiveInt
    """For an update, by the run's arguments. It has other rows if it has kept a checkpoint's."""

    @property
    def update_rows(self) -> int:
        return self.batch_rows * self.accumulation_steps

    def after(self, saved: "_Batching") -> "_Batching":
        """On as many ranks as before, new arguments are the user's own choice."""
        is_chosen = self.ranks == saved.ranks and self.asked_rows != saved.asked_rows
        if is_chosen or self.update_rows == saved.update_rows:
            return self
        return saved.model_copy(update={"ranks": self.ranks, "asked_rows": self.asked_rows})


class Resuming(Saving):
    _saved: _Batching | None = None
    """During training: that of the checkpoint that it began with."""

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """A job that is restarted may find a checkpoint that it was in the middle of saving."""
        whole = self.accelerator.hosts.from_first_rank(
            lambda: _last_whole(resume_from_checkpoint, self.args.output_dir)
        )
        return super().train(whole, *args, **kwargs)

    def _inner_training_loop(self, *args: Any, resume_from_checkpoint: str | None = None, **kwargs: Any) -> Any:
        saved = self.accelerator.hosts.from_first_rank(lambda: _read(resume_from_checkpoint))
        steps = self.args.gradient_accumulation_steps
        with setting(self, "_saved", saved), setting(self.args, "gradient_accumulation_steps", steps):
            return super()._inner_training_loop(*args, resume_from_checkpoint=resume_from_checkpoint, **kwargs)

    def _batching_for(self, rows: int) -> _Batching:
        """`rows` are those that a batch has by the arguments."""
        ranks, steps = self.args.world_size, self.args.gradient_accumulation_steps
        asked = _Batching(ranks=ranks, batch_rows=rows, accumulation_steps=steps, asked_rows=rows * steps)
        kept = asked.after(self._saved) if self._saved else asked
        if self._why_calls and not sampling.samples(self) and kept.update_rows % rows == 0:
            return kept.model_copy(update={"batch_rows": rows, "accumulation_steps": kept.update_rows // rows})
        return kept

    def _check_own_batches(self) -> None:
        """Each rank's has the size that the arguments give."""
        batching, rows = self._batching, self._train_batch_size * self.args.world_size
        if (
            self._saved
            and batching.update_rows != batching.asked_rows
            and (batching.batch_rows != rows or sampling.samples(self))
        ):
            raise InputError(
                f"The checkpoint's updates have {self._saved.update_rows} rows, and the arguments give "
                f"{batching.asked_rows} on this many ranks. Change per_device_train_batch_size or "
                f"gradient_accumulation_steps to keep them. To go on with another number, delete its {_FILE}."
            )

    def _get_train_sampler(self, *args: Any, **kwargs: Any) -> Any:
        """One that groups by length needs the rows of a whole update."""
        if self._why_calls:
            return super()._get_train_sampler(*args, **kwargs)
        batching = self._batching_for(self._train_batch_size * self.args.world_size)
        with (
            setting(self.args, "per_device_train_batch_size", batching.batch_rows),
            setting(self.args, "gradient_accumulation_steps", batching.accumulation_steps),
        ):
            return super()._get_train_sampler(*args, **kwargs)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        """The loop calls this first, with its loader."""
        if self._why_calls:
            self._batching = batching = self._batching_for(self._train_batch_size * args.world_size)
            self._training_batches = dataloader
            self._check_own_batches()
        else:
            loader = self.accelerator.whole_batches(dataloader)
            self._batching = batching = self._batching_for(loader.total_batch_size)
            self._training_batches = loader.with_rows(batching.batch_rows)
        args.gradient_accumulation_steps = batching.accumulation_steps
        if batching.update_rows != batching.asked_rows and self.is_world_process_zero():
            announce(
                f"Keeping the checkpoint's {batching.update_rows} rows for an update, in place of the "
                f"{batching.asked_rows} that the arguments give on this many ranks."
            )
        with setting(self, "get_total_train_batch_size", lambda _: batching.update_rows):
            return super().set_initial_training_values(args, self._training_batches)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return (
            super().get_resumed_dataloader(dataloader, num_batches)
            if self._why_calls
            else dataloader.skipping(num_batches)
        )

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        """First, so that a complete checkpoint has it."""
        path, text = Path(output_dir, _FILE), self._batching.model_dump_json(indent=1)
        self.accelerator.hosts.from_first_rank(lambda: write_text(path, text, "the checkpoint's batch size"))
        super()._save_optimizer_and_scheduler(output_dir)


def _last_whole(asked: Any, output_dir: str) -> Any:
    """What was asked for, unless that is the run's last checkpoint and is cut short. Then the one before, or None."""
    found = (path for path in Path(output_dir).glob("checkpoint-*") if path.name.partition("-")[2].isdecimal())
    saved = sorted(found, key=lambda path: int(path.name.partition("-")[2]))
    is_last = asked is True or (asked and saved and Path(asked).resolve() == saved[-1].resolve())
    if not (is_last and saved) or _is_whole(saved[-1]):
        return asked
    whole = next(filter(_is_whole, reversed(saved)), None)
    announce(f"The save of {saved[-1]} was cut short. Training goes on from {whole or 'the beginning'}.")
    return whole and str(whole)


def _is_whole(checkpoint: Path) -> bool:
    """The trainer's state is written last."""
    try:
        json.loads((checkpoint / TRAINER_STATE_NAME).read_bytes())
    except (FileNotFoundError, ValueError):
        return False
    return True


def _read(checkpoint: str | None) -> _Batching | None:
    """Checkpoints from before stageplan 0.2 have none."""
    if checkpoint is None or not (path := Path(checkpoint, _FILE)).is_file():
        return None
    try:
        return _Batching.model_validate_json(path.read_bytes())
    except ValidationError as error:
        raise InputError(
            f"{path} is damaged: {name_fields(error)}. Delete it to resume with the arguments' batch size."
        ) from error
