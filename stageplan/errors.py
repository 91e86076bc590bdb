"""The errors that stageplan raises. Each is raised on every rank, and says what to change."""

from pydantic import ValidationError


class StageplanError(Exception):
    """The base of every error below."""


class CaptureError(StageplanError):
    """The model cannot be traced, or tracing it would change its gradients."""


class LayoutError(StageplanError):
    """Pins that contradict each other, the model or the cluster."""


class NoPlanFits(StageplanError):
    """No plan fits in the devices' memory. `least_memory_bytes` per device would do."""

    def __init__(self, message: str, least_memory_bytes: int = 0) -> None:
        super().__init__(message)
        self.least_memory_bytes = least_memory_bytes


class PlanMismatch(StageplanError):
    """A plan made for another model, device count or set of options."""


class InputError(StageplanError):
    """A batch, cluster file, plan file or checkpoint that cannot be used."""


class RankFailure(StageplanError):
    """A rank died, stalled or raised during a call. The job cannot go on."""


def name_fields(error: ValidationError) -> str:
    """The first few faults of a record, each behind the dotted name of its field."""
    faults = [(".".join(map(str, fault["loc"])), fault["msg"]) for fault in error.errors()[:4]]
    return "; ".join(f"{field}: {message}" if field else message for field, message in faults)
