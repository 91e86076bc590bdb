"""One call of a model, from its forward pass to its place in the user's autograd graph and its backward."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch

from stageplan.capture.batch import Batch
from stageplan.errors import InputError
from stageplan.ir import Output, Sizes
from stageplan.ir.outputs import Results
from stageplan.ir.values import BATCH_ROWS
from stageplan.runtime.calls.turn import Turn
from stageplan.runtime.checks.opening import agree_on_call, digest
from stageplan.runtime.distributed.hosts import first_other
from stageplan.runtime.eager import EagerEffects
from stageplan.runtime.pipeline import Scheduler
from stageplan.runtime.read_tracker import ReadTracker
from stageplan.runtime.state.gradient_norms import share_overflow
from stageplan.runtime.state.state_dict import ModelState
from stageplan.torch_internals import will_backward_reach

Gradients = Sequence[torch.Tensor | None]


@dataclass(eq=False)
class Call:
    number: int
    """The same on every rank."""
    state: ModelState
    tracker: ReadTracker
    scheduler: Scheduler
    during: Callable[[str], AbstractContextManager[None]]
    """Around its backward."""
    turns: Sequence[Turn]
    """The last makes the call's writes."""

    def forward(self, batch: Batch, with_gradients: bool) -> Any:
        """The model's output for this rank's batch."""
        mesh, outputs = self.state.mesh, Results()
        last = self.turns[-1]
        self._own = next((turn for turn in self.turns if mesh.job.rank in turn.members), last)
        for turn in self.turns:
            captured, writer = turn.program.capture, min(turn.members) if turn is last else None
            keeps_graph = turn is last and with_gradients and mesh.schedule.holds_all and captured.graph.differentiable
            effects = self._effects(turn) if captured.eager_calls else None
            outputs |= turn.forward(writer, bool(keeps_graph))
            if effects:
                effects.finish(None, keeps_writes=turn is last and mesh.job.has_true_values)
            turn.summarise(writer)
        self.tracker.after_call(last.program.capture, last.size.sizes)
        self._has_rows, self._version = batch.rows > 0, self.state.parameters.version
        outputs = outputs if self._has_rows else self._without_rows(batch)
        if with_gradients and any(turn.program.graph.differentiable for turn in self.turns):
            outputs = self._in_autograd(batch, outputs)
        assert self._own.program.capture.output_form
        return self._own.program.capture.output_form.fill(outputs)

    def _effects(self, turn: Turn) -> EagerEffects:
        state = self.state
        return EagerEffects(turn.program.capture, state.parameters, state.mesh.job, self.tracker, turn.is_split)

    def _without_rows(self, batch: Batch) -> Results:
        """Outputs that have no rows, such as a loss, are zero."""
        turn, device = self._own, self.state.mesh.job.device
        sizes = turn.own.sizes
        if batch.form == turn.own.batch.form:
            sizes = turn.program.capture.sizes_for(batch, sizes(BATCH_ROWS)) or sizes
        sizes = Sizes({**sizes.with_rows(0).numbers, BATCH_ROWS: 0})
        return {name: torch.zeros(sizes.shape(v), dtype=v.dtype, device=device) for name, v in turn.outputs.items()}

    def _in_autograd(self, batch: Batch, outputs: Results) -> Results:
        held, graph = self.state.parameters.held, self._own.program.graph
        self._names = list(outputs)
        self._inputs = {name: tensor.device for name, tensor in batch.tensors.items() if tensor.requires_grad}
        self._trained = [each.parameter for each in held.values() if each.parameter.requires_grad]
        anchor = torch.zeros((), device="cpu", requires_grad=True).clone()  # a rank may train nothing
        constant = [output for name, output in outputs.items() if graph.outputs[name] not in graph.differentiable]
        leaves = *map(batch.tensors.__getitem__, self._inputs), *self._trained
        return dict(zip(outputs, _Called.apply(anchor, self, [*outputs.values()], constant, *leaves)))

    def drop_graph(self) -> None:
        """Its backward then runs the forward pass again."""
        for turn in self.turns:
            turn.drop_graph()

    def backward(self, gradients: Gradients, accumulates: bool) -> Gradients:
        """Those of the inputs, and then of the parameters. If it `accumulates`, the latter go to `.grad` instead."""
        builds_graph = torch.is_grad_enabled()
        own = {name: each for name, each in zip(self._names, gradients) if each is not None and self._has_rows}
        # While it waited for another thread, this one would go on with the user's graph, and begin the next call's.
        with self.during("backward"), torch.autograd.set_multithreading_enabled(False):
            used_by_rank, of_inputs = self._open(list(own), builds_graph, accumulates), dict[str, torch.Tensor]()
            with contextlib.nullcontext([None] * len(self._trained)) if accumulates else self._apart() as of_parameters:
                for turn in reversed(self.turns):
                    graph, is_own = turn.program.graph, turn is self._own and self._has_rows
                    used = [name for name in turn.outputs if any(name in used_by_rank[rank] for rank in turn.members)]
                    if not used:
                        turn.drop_graph()
                        continue
                    ends = [graph.outputs[name] for name in used]
                    may_leave_some = turn.program.capture.eager_calls or graph.differentiable.intersection(
                        graph.ends
                    ) - {*ends}
                    effects = self._effects(turn) if may_leave_some else None
                    with turn.moment.restored():
                        found = turn.backward(own if is_own else {}, used, self.scheduler)
                    of_inputs |= found if is_own else {}
                    if effects:
                        effects.finish(ends, keeps_writes=False)
                share_overflow(self.state)  # the user's loss may be scaled
        return [
            *(of_inputs[n].to(device) if n in of_inputs else None for n, device in self._inputs.items()),
            *of_parameters,
        ]

    def _open(self, used: list[Output], builds_graph: bool, accumulates: bool) -> list[list[Output]]:
        """Returns the outputs for which each rank has a gradient."""
        job, parameters = self.state.mesh.job, self.state.parameters

        def prepare() -> tuple[str, list[int]]:
            if builds_graph:
                raise InputError("A ParallelModel has no second derivatives. Leave out create_graph=True.")
            if parameters.version != self._version:
                raise InputError(
                    "The weights have changed between a call and its backward. Run the backward before the "
                    "optimizer's step, or detach the outputs."
                )
            for turn in self.turns:
                turn.moment.check()
            words = f"{'backward' if accumulates else 'autograd.grad'} through call {self.number} of the model"
            return words + " under no_sync" * parameters.defers_sums, [digest(used)]

        (digests,) = agree_on_call(job, prepare)
        return job.gather(used, job.host) if first_other(digests) else [used] * job.ranks

    @contextlib.contextmanager
    def _apart(self) -> Iterator[list[Any]]:
        """Afterwards, what it yields has the parameters' new gradients, and `.grad` is as it was."""
        parameters, found = self.state.parameters, list[Any]()
        earlier, sums = [each.grad for each in self._trained], (parameters.defers_sums, parameters.unsummed)
        parameters.defers_sums, parameters.unsummed = False, set()
        for parameter in self._trained:
            parameter.grad = None
        yield found
        for parameter, gradient in zip(self._trained, earlier):
            found.append(parameter.grad)
            parameter.grad = gradient
            if found[-1] is not None:
                parameters.guard.watch(found[-1], parameter)
        parameters.defers_sums, parameters.unsummed = sums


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
