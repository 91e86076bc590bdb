"""Intercepts the calls that are to be eager, for the length of one trace."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from stageplan.capture.batch import Batch, spans_name
from stageplan.capture.eager.callees import LOSS_FN, Callee, Choices
from stageplan.capture.eager.isolation import Isolation
from stageplan.capture.eager.marking import Marking, modules_of
from stageplan.capture.eager.rehearsing.samples import Samples
from stageplan.capture.state.reads import Reads
from stageplan.capture.state.variables import StandIns
from stageplan.capture.task import Task
from stageplan.capture.tracing.diverting import diverting
from stageplan.capture.tracing.markers import MarkedCall
from stageplan.modules import restoring_dicts


class EagerRegions:
    """Those of one trace."""

    def __init__(self, task: Task, batch: Batch, reads: Reads, choices: Choices, device: torch.device) -> None:
        self._task, self._batch, self._reads, self._device = task, batch, reads, device
        self._choices = choices.by_family
        self._marking: Marking | None = None
        named = (Callee.of_module(path, module) for path, module in task.model.named_modules()) if self._choices else ()
        self._modules = [callee for callee in named if callee.family in self._choices]
        self.pictures: dict[torch.Tensor, torch.Tensor] = {}
        """The traced inputs that only a region can take, with their spans."""

    def runs(self, layer: nn.Module) -> bool:
        """Whether a region may run some of that layer's Python."""
        has_functions = any(
            choice.callee.module is None and family != LOSS_FN for family, choice in self._choices.items()
        )
        own = (modules_of(callee, self._choices[callee.family]).values() for callee in self._modules)
        return has_functions or any(layer in modules for modules in own)

    @contextlib.contextmanager
    def intercepting(self) -> Iterator[None]:
        """Around the export."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(restoring_dicts(vars(callee.target) for callee in self._modules))
            for callee in self._modules:
                vars(callee.target)["forward"] = self._in_place_of(callee)
            for callee in (choice.callee for choice in self._choices.values()):
                if callee.module is None and callee.family != LOSS_FN and not callee.is_torchs:
                    stack.enter_context(diverting(callee.target, functools.partial(self._in_place_of, callee)))
            yield

    def scoring(self) -> Task:
        """The task whose `score` is to be traced."""
        choice = self._choices.get(LOSS_FN)
        return dataclasses.replace(self._task, loss_fn=self._in_place_of(choice.callee)) if choice else self._task

    def other_form(self, func: Callable[..., Any]) -> Callable[..., Any]:
        """Of a function of torch's."""
        is_eager = self._choices and (callee := Callee.of_torch(func)).family in self._choices
        return self._in_place_of(callee) if is_eager else func

    @contextlib.contextmanager
    def during(
        self,
        inputs: Mapping[str, torch.Tensor],
        own: Mapping[str, torch.Tensor],
        stand_ins: StandIns,
        marked: list[MarkedCall],
    ) -> Iterator[None]:
        """Around the traced forward pass. `own` are the model's parameters and buffers, as they are outside it."""
        self.pictures = {inputs[name]: inputs[spans_name(name)] for name in self._batch.pictures}
        if not self._choices:
            yield
            return
        with Isolation(self._reads, stand_ins) as isolation:
            samples = Samples(self._batch, inputs, {traced: own[n] for n, traced in self._task.model.named_buffers()})
            self._marking = Marking(self._task, self._device, own, samples, self.pictures, stand_ins, isolation, marked)
            try:
                yield
            finally:
                self._marking = None

    def _in_place_of(self, callee: Callee, own: Callable[..., Any] | None = None) -> Callable[..., Any]:
        """`own` runs the callee's own code, if its function no longer does."""
        function = own or callee.function

        @functools.wraps(function, updated=())
        def stub(*args: Any, **kwargs: Any) -> Any:
            if self._marking is None or self._marking.is_rehearsing:
                return function(*args, **kwargs)
            return self._marking.call(callee, self._choices[callee.family], function, (args, kwargs))

        return stub
