"""`trainer`: a subclass of a transformers `Trainer` that trains under a plan."""

import inspect
import sys
from typing import Any

from stageplan.api.parallelize import parallelize
from stageplan.errors import InputError

_SET_BY_THE_TRAINER = ("model", "target", "loss_fn", "called")
_TESTED = "transformers 5.27"


def trainer(cls: type, **options: Any) -> Any:
    """A subclass of `cls`, which is `transformers.Trainer` or a subclass, such as one of TRL's.

    `options` are `parallelize`'s. An update takes `per_device_train_batch_size × ranks × gradient_accumulation_steps`
    rows under any plan. If `compute_loss` can be captured, the numbers are those of one process that takes the rows of
    all ranks at once. Otherwise they are those of `cls` under DDP.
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
    from stageplan.api.trainer.refusals import replaces
    from stageplan.api.trainer.training import PlannedTrainer

    planned: type = PlannedTrainer
    if any(base.__module__.startswith("trl.") and base.__name__ == "SFTTrainer" for base in cls.__mro__):
        from stageplan.api.trainer.sft import PlannedSFTTrainer

        planned = PlannedSFTTrainer
    # The user's own methods come first, so that their `super()` leads to ours.
    bases = (planned,) if issubclass(planned, cls) else (cls,) if issubclass(cls, planned) else (cls, planned)
    options = {**getattr(cls, "parallel_options", {}), **options}
    wrapped: Any = type(cls.__name__, bases, {"parallel_options": options, "__module__": cls.__module__})
    if replaces(wrapped, "_load_best_model"):  # it would load a state dict
        wrapped._load_best_model = PlannedTrainer._load_best_model
    return wrapped
