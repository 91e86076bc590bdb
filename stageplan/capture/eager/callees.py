"""The calls that can become eager regions, and the choice among those around the place at which a trace has failed."""

import itertools
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

from torch import nn

from stageplan.capture.task import MethodLoss, Task
from stageplan.capture.tracing.diverting import function_running
from stageplan.capture.tracing.frames import is_users
from stageplan.errors import CaptureError
from stageplan.integrations.tracing import takes_embeddings
from stageplan.torch_internals import CALL_WITH_HOOKS

LOSS_FN = "loss_fn"
_STARTS = Task.call.__code__, Task.score.__code__


@dataclass(frozen=True)
class Callee:
    """A module's `forward`, the task's `loss_fn`, a function at the top of its module, or a function of torch's."""

    name: str
    """A module's is its path."""
    target: Any = field(compare=False)
    family: Hashable
    """Equal for modules that stand at the same place in each layer. If one cannot be traced, none is tried."""
    is_torchs: bool = False

    @classmethod
    def of_module(cls, path: str, module: nn.Module) -> "Callee":
        return cls(path, module, (type(module).__qualname__, re.sub(r"\d+", "*", path)))

    @classmethod
    def of_torch(cls, function: Callable[..., Any]) -> "Callee":
        name = getattr(function, "__name__", "")
        return cls(name, function, (getattr(function, "__module__", None), name), is_torchs=True)

    @property
    def module(self) -> nn.Module | None:
        """Of the model."""
        return self.target if isinstance(self.target, nn.Module) and self.family != LOSS_FN else None

    @property
    def function(self) -> Callable[..., Any]:
        return self.target if self.module is None else self.module.forward

    @property
    def title(self) -> str:
        return self.name or type(self.target).__name__


class Untraceable(CaptureError):
    """The trace has failed within these calls, the outermost first."""

    def __init__(self, message: str, callees: Sequence[Callee] = (), cause: str = "", is_certain: bool = True) -> None:
        """Unless it `is_certain`, a shortcut of the trace may be at fault."""
        super().__init__(message)
        self.callees, self.cause, self.is_certain = callees, cause or message, is_certain


class Unfit(CaptureError):
    """A region's Python does what cannot be kept right. The message is a clause that says what."""


class Unsuitable(Untraceable):
    """The innermost of the calls was to be an eager region, and cannot be one."""


class WrongArguments(Unsuitable):
    """Nor could it with another trunk."""


def callees_of(frames: Iterable[FrameType], task: Task) -> list[Callee]:
    """Both are outermost first."""
    # Where a model has a module twice, export hands it proxies, which share the modules' attributes.
    modules = {id(vars(module)): Callee.of_module(path, module) for path, module in task.model.named_modules()}
    found: list[Callee | None] = []
    for frame in itertools.dropwhile(lambda frame: frame.f_code not in _STARTS, frames):
        if frame.f_code.co_name in ("forward", CALL_WITH_HOOKS):
            found.append(modules.get(id(getattr(frame.f_locals.get("self"), "__dict__", None))))
        elif frame.f_code is Task.score.__code__ and task.loss_fn and not isinstance(task.loss_fn, MethodLoss):
            found.append(Callee(LOSS_FN, task.loss_fn, LOSS_FN))
        elif is_users(frame) and (function := function_running(frame)):
            found.append(Callee(function.__name__, function, function))
    return list(dict.fromkeys(filter(None, found)))


class Choice(NamedTuple):
    callee: Callee
    """The first of its family to fail."""
    trunk: str | None
    """The child at whose call the region ends, and the trace goes on. If there is none, the whole call is eager."""
    reason: str
    resumes: bool = False
    """Whether the module's own code after that call is traced. If not, it may only rearrange the trunk's results."""
    has_rule: bool = False


def _with_rules(task: Task) -> Iterator[Callee]:
    for rule in (each for each in task.rules if each.is_for_python):
        if not isinstance(rule.subject, type):
            yield Callee(rule.subject.__name__, rule.subject, rule.subject)
        yield from (Callee.of_module(path, each) for path, each in task.model.named_modules() if rule.is_for(each))


class Choices:
    """Which calls are eager. Each failure of a trace adds the innermost call around it that has not been tried."""

    def __init__(self, task: Task, has_pictures: bool) -> None:
        """Those that the `task` has rules for are eager from the start."""
        ruled = _with_rules(task)
        self.by_family = {callee.family: Choice(callee, None, "It has a rule", has_rule=True) for callee in ruled}
        self._has_pictures = has_pictures
        self._trunks: dict[Hashable, Iterator[tuple[str | None, bool]]] = {}
        """Those that are left to try."""
        self._failure: Untraceable | None = None
        """The last of a trace itself."""
        self._objections: dict[str, Untraceable] = {}
        """For each kind, which its first words tell, that to the innermost call."""

    def learns_from(self, error: Untraceable) -> bool:
        """Whether there is something new to try."""
        if not isinstance(error, Unsuitable):
            self._failure = error
        elif (choice := self.by_family.get(error.callees[-1].family)) and choice.has_rule:
            raise CaptureError(f"{choice.callee.title} has a rule, but cannot run without a trace: {error}") from error
        self._objections.setdefault(_kind_of(error), error)
        reason = re.split(r"\.\s|\n", (self._failure or error).cause.strip())[0].removesuffix(".")
        if isinstance(error, WrongArguments):
            self._trunks[error.callees[-1].family] = iter(())
        for callee in reversed(error.callees):
            ways = [*itertools.product(self._possible_trunks(callee), (False, True)), (None, False)]
            for trunk, resumes in self._trunks.setdefault(callee.family, iter(ways)):
                self.by_family[callee.family] = Choice(callee, trunk, reason, resumes)
                return True
            self.by_family.pop(callee.family, None)
        return False

    def refusal(self, error: Untraceable) -> CaptureError:
        """When there is not."""
        if not isinstance(error, Unsuitable):
            return CaptureError(str(error))
        error = self._objections[_kind_of(error)]
        return CaptureError(f"{self._failure}\nNor can {error.callees[-1].title} run without a trace: {error}")

    def _possible_trunks(self, callee: Callee) -> list[str]:
        """A child that has most of the weights. Beside an encoder of pictures, a smaller one will do."""
        if callee.module is None:
            return []
        children = {
            n: child for n, child in callee.module.named_children() if type(child).forward is not nn.Module.forward
        }
        sizes = {name: _size(child) for name, child in children.items()}
        largest = sorted(filter(sizes.__getitem__, sizes), key=sizes.__getitem__, reverse=True)
        if self._has_pictures:
            return sorted(largest, key=lambda name: not takes_embeddings(children[name]))[:2]
        return [name for name in largest if 2 * sizes[name] > _size(callee.module)]


def _kind_of(error: Untraceable) -> str:
    return " ".join(str(error).split()[:3])


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
