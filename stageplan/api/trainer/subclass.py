"""`trainer`: a subclass of a transformers `Trainer` that trains under a plan."""

import inspect
import sys
from typing import Any

from stageplan.api.parallelize import parallelize
from stageplan.errors import InputError

_SET_BY_THE_TRAINER = ("model", "target", "loss_fn")
_TESTED = "transformers 5.27"


def trainer(cls: type, **options: Any) -> Any:
    """A subclass of `cls`, which is `transformers.Trainer`, `trl.SFTTrainer` or a subclass of either.

    `options` are `parallelize`'s. An update takes `per_device_train_batch_size × ranks × gradient_accumulation_steps`
    rows under any plan, and the numbers are those of one process that takes the rows of all ranks at once.
    """
    stock = getattr(sys.modules.get("transformers"), "Trainer", None)
    if not (stock and isinstance(cls, type) and issubclass(cls, stock)):
        raise InputError(f"trainer takes transformers.Trainer or a subclass, as a class. It was given {cls!r}.")
    if not hasattr(stock, "get_resumed_dataloader") or not hasattr(stock, "loss_is_scaled_for_ga"):
        raise InputError(f"This release of transformers has an older Trainer than stageplan needs. Install {_TESTED}.")
    known = [name for name in inspect.signature(parallelize).parameters if name not in _SET_BY_THE_TRAINER]
    if unknown := options.keys() - known:
        raise InputError(f"trainer has no option {min(unknown)}. Its options are {', '.join(known)}.")

    # These need transformers and TRL, which are optional.
    from stageplan.api.trainer.training import PlannedTrainer

    planned: type = PlannedTrainer
    if of_trl := [base.__name__ for base in cls.__mro__ if base.__module__.startswith("trl.")]:
        if "SFTTrainer" not in of_trl:
            raise InputError(
                f"Of TRL's trainers, trainer takes only SFTTrainer, since {of_trl[0]}.compute_loss cannot be captured. "
                "Write its loop with parallelize, as examples/dpo.py and examples/grpo.py do."
            )
        from stageplan.api.trainer.sft import PlannedSFTTrainer

        planned = PlannedSFTTrainer
    # The user's own methods come first, so that their `super()` leads to ours.
    bases = (planned,) if issubclass(planned, cls) else (cls,) if issubclass(cls, planned) else (cls, planned)
    options = {**getattr(cls, "parallel_options", {}), **options}
    return type(cls.__name__, bases, {"parallel_options": options, "__module__": cls.__module__})
