"""Watches a forward pass while it is traced, for what `torch.export` would drop without a word."""

import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import is_concrete_int
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from stageplan.capture.eager.callees import Callee, Untraceable, callees_of
from stageplan.capture.eager.regions import EagerRegions
from stageplan.capture.flex import as_plain_attention, is_checking_device
from stageplan.capture.guards import SYMBOLIC
from stageplan.capture.state.listing import global_random_state
from stageplan.capture.state.variables import StandIns
from stageplan.capture.task import Task
from stageplan.capture.tracing.contents import Contents
from stageplan.capture.tracing.frames import is_users, quote, stack_of
from stageplan.capture.tracing.markers import MARKER
from stageplan.capture.tracing.plain_tensors import PlainTensors
from stageplan.capture.tracing.seeds import Seeds
from stageplan.capture.tracing.sites import Sites
from stageplan.errors import CaptureError
from stageplan.ir.operator import bind
from stageplan.limits import MOST_TRACED_CALLS
from stageplan.regions.experts.products import grouped_mm
from stageplan.torch_internals import (
    FLEX_ATTENTION,
    GROUPED_MM,
    SET_GRAD_ENABLED,
    VMAP_STEPS,
    l1_loss_has_hidden_weight,
    pytree,
)

_CALLS_IN_A_LONG_TRACE = 500  # a few layers' worth
_NO_INNER_BACKWARD = "A backward pass inside the forward pass cannot be traced. Compute that derivative by hand."
_REFUSED = {
    "register_hook": "A hook on a tensor's gradient cannot be traced. Write it as a torch.autograd.Function.",
    "backward": _NO_INNER_BACKWARD,
    "grad": _NO_INNER_BACKWARD,
}
DROPOUTS = {
    getattr(module, name)
    for module in (torch, functional)
    for name in dir(module)
    if "dropout" in name and not name.startswith(("_", "native")) and not name.endswith("_")
}
_NEED_NO_SIZES = ("to", "dtype", "device", "ndim", "dim", "is_floating_point", "requires_grad")
_LASTING_FREEZE = "The forward pass freezes or unfreezes a parameter for good. Do that before parallelize."


class NoticedLate(Untraceable):
    """It is noticed a moment after it happens, so it brings its own line."""


class TooLarge(CaptureError):
    """Another way of tracing would not help."""


def check_size(count: int, things: str, limit: int) -> None:
    if count > limit:
        raise TooLarge(
            f"The model has over {limit:,} {things}, which is stageplan's limit. A Python loop is unrolled: "
            "if one runs over a long sequence, make it one `torch.library` operator."
        )


@dataclass(eq=False)
class Watcher(TorchFunctionMode):
    task: Task
    regions: EagerRegions
    batch_sizes: Mapping[str, Any]
    """The symbolic rows of each input."""
    traced: Mapping[torch.Tensor, torch.Tensor]
    """From the model's own parameters, which a loss may have closed over, to those that are traced."""
    plain_tensors: PlainTensors
    contents: Contents
    stand_ins: StandIns
    seeds: Seeds
    operands: set[torch.Tensor]
    """It adds the tensors that are computed with."""
    on_long_trace: Callable[[], None]

    def __post_init__(self) -> None:
        self._parameters, self._with_gradients = set(self.traced.values()), torch.is_grad_enabled()
        self._frozen: set[torch.Tensor] = set()
        self._uniform_draws: set[torch.Tensor] = set()
        self._line, self._calls = ("", 0), 0
        self._frame: FrameType | None = None
        """The user's innermost one at the last call."""
        self._random_state = global_random_state()
        self.failed: list[Callee] = []
        """The function of torch's that has raised, if one has."""
        self.first_reader: Sequence[Callee] = ()
        """The calls around `first_read_of_contents`."""
        self.sites = Sites(is_users)
        self.first_read_of_contents = ""
        """Where a size or a number was first taken from a tensor's contents. That is no fault unless it is used."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func is SET_GRAD_ENABLED and not args[0] and not torch.is_grad_enabled():
            return None  # export would never see the end of a `no_grad` inside a custom Function
        if getattr(func, "__module__", None) == VMAP_STEPS:  # an error in its last step would leave it open for good
            return func(*args, **(kwargs or {}))
        if func is FLEX_ATTENTION:
            with self:
                return as_plain_attention(*args, **(kwargs or {}))
        self._check_batch_sizes()
        stack = traceback.walk_stack(sys._getframe())
        if frame := next((frame for frame, _ in stack if is_users(frame)), None):
            self._frame, self._line = frame, (frame.f_code.co_filename, frame.f_lineno)
        self._check_draws()
        name = getattr(func, "__name__", "")
        attribute = getattr(getattr(func, "__self__", None), "__name__", "") if name in ("__get__", "__set__") else ""
        func, args, kwargs = self.stand_ins.other_form(func, args, kwargs or {})
        has_pictures = self._check_pictures(func, attribute or name, (args, kwargs))
        result = self._watched(self.regions.other_form(func), name, attribute, args, kwargs)
        if has_pictures and name == "to":
            self.regions.pictures[result] = self.regions.pictures[args[0]]
        self.seeds.note(self.sites.note_call())
        return result

    def _watched(
        self, func: Callable[..., Any], name: str, attribute: str, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        if args and isinstance(args[0], torch.Tensor):
            args = (self.traced.get(args[0], args[0]), *args[1:])
        if name in _REFUSED:
            raise CaptureError(_REFUSED[name])
        if func is functional.l1_loss and "weight" not in kwargs and l1_loss_has_hidden_weight():
            raise CaptureError(
                "torch loses the weight of l1_loss in a trace. Write ((x - y).abs() * w).sum() / w.sum()."
            )
        if attribute == "requires_grad" and is_checking_device():
            return False
        if attribute == "data":  # export would take `x.data` for a constant, and miss an assignment to it
            return args[0].detach() if name == "__get__" else args[0].detach().copy_(args[1].detach())
        sets_flag = name == "requires_grad_" or (name, attribute) == ("__set__", "requires_grad")
        if sets_flag and args[0] in self._parameters:
            return self._set_trained(args[0], args[1] if args[1:] else kwargs.get("requires_grad", True))
        if not attribute:
            self._calls += 1
            if self._calls == _CALLS_IN_A_LONG_TRACE:
                self.on_long_trace()
            check_size(self._calls, "calls of torch to trace", MOST_TRACED_CALLS)
            args, kwargs = pytree.tree_map_only(torch.Tensor, self._operand, (args, kwargs))
            args, kwargs = self.plain_tensors.on_device(name, (args, kwargs))
        is_drawn = name in ("lt", "__lt__") and args[0] in self._uniform_draws
        if is_drawn and args[1].__class__ in (int, float) and args[1] <= 0:
            return False  # `if torch.rand([]) < p` is a layer drop, and with p = 0 it is no branch at all
        other_form = None if attribute else self.contents.other_form(name, args, kwargs)
        try:
            result = other_form() if other_form else self._call(name, func, args, kwargs)
        except Exception:
            self.failed = [Callee.of_torch(func)] if getattr(func, "__module__", None) else []  # not a method
            raise
        self.plain_tensors.note_call(name, (args, kwargs), result)
        if func is torch.rand and result.ndim == 0:
            self._uniform_draws.add(result)
        if not self.first_read_of_contents and _depends_on_contents(result):
            self.first_read_of_contents, self.first_reader = quote(*self._line), self._callees()
        return result

    def _call(self, name: str, func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Under `no_grad`, a call such as `x.float()` may return `x` itself. Export would cut off its later uses."""
        first = args[0] if args else None
        is_at_risk = self._with_gradients and not torch.is_grad_enabled() and getattr(first, "requires_grad", False)
        if not is_at_risk or name.endswith("_"):
            return _traceable(name, func, args, kwargs)
        if _is_idle_dropout(func, args, kwargs):
            return first
        stand_in = args[0].detach()
        result = _traceable(name, func, (stand_in, *args[1:]), kwargs)
        return first if result is stand_in else result

    def _operand(self, tensor: torch.Tensor) -> torch.Tensor:
        """Export records neither inference mode nor a parameter that is frozen for a while, but it records a detach."""
        tensor = self.traced.get(tensor, tensor)
        self.operands.add(tensor)
        stops_gradient = tensor in self._frozen or (torch.is_inference_mode_enabled() and tensor.requires_grad)
        return tensor.detach() if stops_gradient else tensor

    def _set_trained(self, parameter: torch.Tensor, trained: bool) -> torch.Tensor:
        if trained and not parameter.requires_grad:
            raise CaptureError(_LASTING_FREEZE)
        if parameter.requires_grad:
            (self._frozen.discard if trained else self._frozen.add)(parameter)
        return parameter

    @property
    def is_plain(self) -> bool:
        """Whether calls are traced just as they are made, with sizes that follow from the inputs' alone."""
        reads_contents = self.first_read_of_contents or self.contents.checks
        return not (self._frozen or reads_contents or torch.is_inference_mode_enabled())

    def finish(self) -> None:
        self.sites.finish()
        self._check_batch_sizes()
        self._frame = None
        if self._frozen:
            raise CaptureError(_LASTING_FREEZE)

    def _check_batch_sizes(self) -> None:
        """Whatever fixed one did so at the line of the last operator, or soon after."""
        for name, size in self.batch_sizes.items():
            if is_concrete_int(size):
                raise NoticedLate(
                    f"The model fixes the batch size of input {name!r}, so its rows cannot be split. Write x.shape[0] "
                    "or -1 in place of len(x) or a number, and do not loop over the rows in Python. "
                    f"It happens {quote(*self._line)}",
                    self._callees(),
                )

    def _check_draws(self) -> None:
        if global_random_state() != self._random_state:
            raise NoticedLate(
                "The forward pass draws from Python's or NumPy's random numbers, which a graph would freeze. Draw with "
                f"torch, or outside the model. It happens before the call {quote(*self._line)}",
                self._callees(),
            )

    def _check_pictures(self, func: Callable[..., Any], name: str, arguments: Any) -> bool:
        """Whether the call takes any. They are not split with the rows, and their sizes are unknown."""
        pictures = self.regions.pictures
        if not pictures or not any(leaf in pictures for leaf in pytree.tree_leaves(arguments) if torch.is_tensor(leaf)):
            return False
        if func is not MARKER and name not in _NEED_NO_SIZES:
            raise NoticedLate(
                f"The model takes pictures or sound. It first uses them {quote(*self._line)}", self._callees()
            )
        return True

    def _callees(self) -> list[Callee]:
        return callees_of(stack_of(self._frame), self.task)


def _is_idle_dropout(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """It returns its very input, where export makes a copy."""
    if func not in DROPOUTS:
        return False
    given = dict(zip(("input", "p", "training"), args)) | dict(kwargs)
    return not given.get("training", given.get("train")) or (type(given["p"]) in (int, float) and given["p"] == 0)


def _traceable(name: str, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """torch traces its grouped product only in bfloat16."""
    if name == "_grouped_mm":
        rows, stack, ends, *others = bind(GROUPED_MM, args, kwargs).values()
        if (rows.ndim, stack.ndim) == (2, 3) and rows.dtype != torch.bfloat16 and all(each is None for each in others):
            return grouped_mm(rows, stack, ends)
    return func(*args, **kwargs)


def _depends_on_contents(result: Any) -> bool:
    items = result if isinstance(result, list | tuple) else [result]
    numbers = (number for item in items for number in (item.shape if isinstance(item, torch.Tensor) else [item]))
    return any(isinstance(n, SYMBOLIC) and not n.node.has_hint() for n in numbers)
