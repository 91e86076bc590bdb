"""One call of a model, as one node of the user's autograd graph. All ranks run its backward together."""

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from stageplan.errors import InputError
from stageplan.ir import Output, Sizes
from stageplan.ir.outputs import Results
from stageplan.lower.program import Program
from stageplan.runtime.calls.moment import Moment
from stageplan.runtime.calls.weights import Weights
from stageplan.runtime.checks.opening import agree_on_call, digest
from stageplan.runtime.distributed.hosts import Hosts, first_other
from stageplan.runtime.eager import EagerEffects
from stageplan.runtime.read_tracker import ReadTracker
from stageplan.torch_internals import is_graph_retained, will_backward_reach

Gradients = Sequence[torch.Tensor | None]


class Passes(Protocol):
    """What runs a call for some of the ranks. Every rank takes part."""

    program: Program
    sizes: Sizes
    """For the rows of all ranks."""
    members: Collection[int]
    is_split: bool
    """Whether a batch runs in several pieces."""
    moment: Moment

    def forward(self, writes: bool, with_gradients: bool) -> Results:
        """This rank's outputs, which are in no autograd graph. Unless it `writes`, it leaves the buffers alone."""

    def backward(self, gradients: Results, used: Sequence[Output]) -> Mapping[str, torch.Tensor]:
        """Adds to the parameters' `.grad`, and returns the gradients of this rank's inputs.

        `gradients` are those of its own outputs. Some rank has one for each output that is `used`.
        """


@dataclass(eq=False)
class Call:
    number: int
    """The same on every rank."""
    hosts: Hosts
    tracker: ReadTracker
    weights: Weights
    turns: Sequence[Passes]
    """The last makes the call's writes, and answers a rank that is a member of none."""
    during: Callable[[str], AbstractContextManager[object]] = contextlib.nullcontext
    """Around its backward."""

    def forward(self, inputs: Mapping[str, torch.Tensor], with_gradients: bool) -> Any:
        """The model's output for this rank."""
        outputs, last = Results(), self.turns[-1]
        for turn in self.turns:
            effects = self._effects(turn) if turn.program.capture.eager_calls else None
            outputs |= turn.forward(turn is last, with_gradients)
            if effects:
                effects.finish(None, keeps_writes=turn is last and self.hosts.has_true_values)
        self.tracker.after_call(last.program.capture, last.sizes)
        own = next((turn for turn in self.turns if self.hosts.rank in turn.members), last).program
        if with_gradients and any(turn.program.graph.differentiable for turn in self.turns):
            constant = [
                each for name, each in outputs.items() if own.graph.outputs[name] not in own.graph.differentiable
            ]
            outputs = self._in_autograd(inputs, outputs, constant)
        assert own.capture.output_form
        return own.capture.output_form.fill(outputs)

    def _effects(self, turn: Passes) -> EagerEffects:
        return EagerEffects(turn.program.capture, self.weights.named(), self.hosts, self.tracker, turn.is_split)

    def _in_autograd(
        self, inputs: Mapping[str, torch.Tensor], outputs: Results, constant: list[torch.Tensor]
    ) -> Results:
        self._names, self._version = list(outputs), self.weights.version
        self._inputs = {name: tensor.device for name, tensor in inputs.items() if tensor.requires_grad}
        trained = frozenset[str]().union(*(turn.program.graph.trained for turn in self.turns))
        self._trained = [each for name, each in self.weights.named().items() if name in trained]
        anchor = torch.zeros((), device="cpu", requires_grad=True).clone()  # a rank may train nothing
        leaves = *map(inputs.__getitem__, self._inputs), *self._trained
        return dict(zip(outputs, _Called.apply(anchor, self, [*outputs.values()], constant, *leaves)))

    def backward(self, gradients: Gradients, accumulates: bool) -> Gradients:
        """Those of the inputs, and then of the parameters. If it `accumulates`, the latter go to `.grad` instead."""
        accumulates &= self.weights.adds_in_place
        builds_graph, of_inputs = torch.is_grad_enabled(), dict[str, torch.Tensor]()
        own = {name: each for name, each in zip(self._names, gradients) if each is not None}
        taking = (
            contextlib.nullcontext([None] * len(self._trained)) if accumulates else self.weights.apart(self._trained)
        )
        # While it waited for another thread, this one would go on with the user's graph, and begin the next call's.
        with self.during("backward"), torch.autograd.set_multithreading_enabled(False):
            used_by_rank = self._open(list(own), builds_graph, accumulates)
            with taking as of_parameters:
                for turn in reversed(self.turns):
                    of_inputs |= self._backward(
                        turn, own, {name for rank in turn.members for name in used_by_rank[rank]}
                    )
        if not is_graph_retained():  # the user may keep the loss
            self.turns = ()
        of_inputs = {name: gradient.to(self._inputs[name]) for name, gradient in of_inputs.items()}
        return [*map(of_inputs.get, self._inputs), *of_parameters]

    def _open(self, used: list[Output], builds_graph: bool, accumulates: bool) -> list[list[Output]]:
        """Returns the outputs for which each rank has a gradient."""

        def prepare() -> tuple[str, list[int]]:
            if builds_graph:
                raise InputError("A planned model has no second derivatives. Leave out create_graph=True.")
            if not self.turns:
                raise InputError("This call has had its backward. For another, pass retain_graph=True to the first.")
            if self.weights.version != self._version:
                raise InputError(
                    "The weights were changed in place between a call and its backward. Run the backward before the "
                    "optimizer's step, or detach the outputs."
                )
            for turn in self.turns:
                turn.moment.check()
            manner = " for only some tensors" if self.weights.adds_in_place and not accumulates else ""
            manner += " under no_sync" if self.weights.defers_sums else ""
            return f"backward through call {self.number} of the model{manner}", [digest(used)]

        (digests,) = agree_on_call(self.hosts, prepare)
        return self.hosts.gather(used, self.hosts.host) if first_other(digests) else [used] * self.hosts.ranks

    def _backward(self, turn: Passes, own: Results, used: Collection[Output]) -> Mapping[str, torch.Tensor]:
        graph, is_member = turn.program.graph, self.hosts.rank in turn.members
        if not (ends := {name: value for name, value in graph.outputs.items() if name in used}):
            return {}
        has_unused = not graph.differentiable.intersection(graph.ends) <= {*ends.values()}
        effects = self._effects(turn) if has_unused or turn.program.capture.eager_calls else None
        with turn.moment.restored():
            of_inputs = turn.backward(own if is_member else {}, list(ends))
        if effects:
            effects.finish(ends.values(), keeps_writes=False)
        return of_inputs if is_member else {}


class _Called(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, anchor: torch.Tensor, call: Call, outputs: list[torch.Tensor], constant: list[torch.Tensor], *_: Any
    ) -> tuple[torch.Tensor, ...]:
        ctx.call = call
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*constant)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        # Nobody can ask for the anchor's gradient, so only a backward for all leaves reaches it.
        return None, None, None, None, *ctx.call.backward(gradients, will_backward_reach(ctx.next_functions[0][0]))
