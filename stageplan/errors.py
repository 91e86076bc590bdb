"""The errors that stageplan raises. Each is raised on every rank, and says what to change."""

import difflib

from pydantic import ValidationError


class StageplanError(Exception):
    """The base of every error below."""


class CaptureError(StageplanError):
    """The model cannot be traced, or tracing it would change its gradients."""


class LayoutError(StageplanError):
    """Pins that contradict each other, the model or the cluster."""


class NoPlanFits(StageplanError):
    """No plan fits. `least_memory_bytes` per device would do, or is 0 if the hosts lack room."""

    def __init__(self, message: str, least_memory_bytes: int = 0) -> None:
        super().__init__(message)
        self.least_memory_bytes = least_memory_bytes


class PlanMismatch(StageplanError):
    """A plan made for another model, device count or set of options."""


class InputError(StageplanError):
    """A batch, cluster file, plan file or checkpoint that cannot be used."""


class RankFailure(StageplanError):
    """A rank died, stalled or raised during a call. The job cannot go on."""


class WeightsReleased(StageplanError):
    """For a use of the model that only the plan can make."""


def described(error: BaseException) -> str:
    """For a message about an error that is not ours."""
    return f"{type(error).__name__}: {error}"


def name_fields(error: ValidationError) -> str:
    """The first few faults of a record, each behind the dotted name of its field."""
    faults = {".".join(map(str, fault["loc"])): fault for fault in error.errors()}
    missing = [field for field, fault in faults.items() if fault["type"] == "missing"]
    said = []
    for field, fault in faults.items():
        if fault["type"] == "extra_forbidden":
            meant = difflib.get_close_matches(field, missing, 1, cutoff=0.8)
            missing = [other for other in missing if other not in meant]
            said.append(f"{field} is not a known key{f' (did you mean {meant[0]}?)' if meant else ''}")
        elif fault["type"] in ("float_parsing", "int_parsing"):
            said.append(f"{field} must be a plain number, in the unit that its name gives, not {fault['input']!r}")
        elif fault["type"] != "missing":
            said.append(f"{field}: {fault['msg']}" if field else fault["msg"])
    lacking = [f"it lacks {', '.join(missing[:12])}"] if missing else []
    return "; ".join([*said[:4], *lacking])
