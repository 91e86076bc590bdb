"""One rank's side of a `ParallelModel`'s calls: checks each, finds what is lowered for it, and runs it."""

import contextlib
import dataclasses
import functools
import itertools
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import sympy
import torch

from stageplan.capture.batch import Batch
from stageplan.capture.capture import capture
from stageplan.capture.task import MethodLoss, Mode
from stageplan.errors import InputError, RankFailure
from stageplan.ir.values import BATCH_ROWS
from stageplan.lower.program import Program
from stageplan.modules import restoring_modes, start_training
from stageplan.report.progress import announced_if_slow
from stageplan.runtime.calls.call import Call
from stageplan.runtime.calls.generation import generate
from stageplan.runtime.calls.opening import open_call
from stageplan.runtime.calls.routes import Routes
from stageplan.runtime.calls.turn import KeptGraph
from stageplan.runtime.calls.turns import Turns
from stageplan.runtime.calls.weights import PlannedWeights
from stageplan.runtime.checks.batch import Agreed, agree_on_batch, check_has_values
from stageplan.runtime.checks.opening import agree_on_call
from stageplan.runtime.distributed.failure import FailureMonitor
from stageplan.runtime.distributed.mesh import Mesh
from stageplan.runtime.executable import Executable
from stageplan.runtime.feed import Feed
from stageplan.runtime.pipeline import Scheduler
from stageplan.runtime.programs import ProgramCache
from stageplan.runtime.state.guard.refusals import is_updating
from stageplan.runtime.state.misuse import MisuseChecks
from stageplan.runtime.state.state_dict import ModelState
from stageplan.runtime.stats import StepClock, StepSize
from stageplan.torch_internals import unobserved

_CALLS: Mapping[Mode, str] = {"train": "step", "evaluate": "evaluate", "predict": "predict"}


class BatchCall(NamedTuple):
    """A step, an evaluation or a prediction, with its arguments as the user has given them."""

    mode: Mode
    inputs: object
    target: object
    is_local: bool = False
    scale: Any = 1.0
    fn: Any = None


class Runtime:
    def __init__(self, programs: ProgramCache, state: ModelState) -> None:
        """The shards have their values by now. A model that is to take steps is put in train mode."""
        self.programs, self._tracker = programs, programs.tracker
        self.state, self.mesh, self.parameters = state, state.mesh, state.parameters
        planned = programs.first
        with restoring_modes(state.model) if self._tracker.task.called else contextlib.nullcontext():
            if planned.graph.trainable:
                start_training(state.model)
            programs.keep_first_for_present_state()
        self.monitor = FailureMonitor(self.mesh)
        self._misuse = MisuseChecks(state)
        self.clock = StepClock(self.mesh.plan, StepSize(planned, planned.capture.sizes).tokens, self.mesh.routing_tally)
        self._scheduler, self.routes = Scheduler(self.mesh), Routes()
        self._calls, self._kept_graph = 0, KeptGraph()
        self._modes_run: set[Mode] = set()
        self._is_rank_0 = self.mesh.job.rank == 0
        self._warned_of: set[str] = set()

    @contextlib.contextmanager
    def call(self, name: str, check: Callable[[], object] = lambda: "", saves: bool = False) -> Iterator[None]:
        """Around a call without a batch. `check` raises for bad arguments, and gives those that all ranks must share.

        A call that only `saves` also runs after a failure, if all ranks make it.
        """

        def prepare() -> tuple[str, tuple[()]]:
            if saves:
                self.parameters.check_loaded()
            if saves and is_updating():
                raise InputError(
                    f"{name} was called in the middle of the optimizer's step, so only some weights are updated. "
                    "In a signal handler, set a flag, and save from your loop."
                )
            return f"{name}({check()})", ()

        if saves:
            self.clock.interrupt()
        if saves and not self.monitor.has_failed:
            # The others may have given up on this rank while it was in the user's code. It hears of that here.
            with contextlib.suppress(RankFailure), self.monitor.during(name):
                agree_on_call(self.mesh.job, prepare)
        with self._during(name, self._reconnect if saves else None):
            agree_on_call(self.mesh.job, prepare)
            yield

    @contextlib.contextmanager
    def _during(self, name: str, reconnect: Callable[[], None] | None = None) -> Iterator[None]:
        with self.monitor.during(name, reconnect), self.parameters.guard.lifted(), self.routes.lifted():
            yield

    def _reconnect(self) -> None:
        self.mesh.job.connect(self.mesh.job.device)
        self.parameters.gather_over(Mesh(self.mesh.job, self.mesh.plan))

    def close(self) -> None:
        self.monitor.close()
        self._misuse.close()
        self._kept_graph.drop()
        self.parameters.free()
        self.mesh.close(in_good_order=not self.monitor.has_failed)

    def run(self, call: BatchCall) -> Any:
        """The whole batch's prediction, or its loss and metrics. In train mode, its gradients are added too."""
        with self._during(_CALLS[call.mode]):
            started, is_step = time.perf_counter(), call.mode == "train"
            is_first = call.mode not in self._modes_run  # only then are contents on the device worth waiting for
            agreed = agree_on_batch(self.mesh, lambda: self._read(call), self.programs, call.is_local, is_first)
            self._modes_run.add(call.mode)
            key = call.mode, call.is_local, agreed.key
            executable = self.programs.lowered(key, lambda: self._lower(call, agreed))
            if is_step:
                self._kept_graph.drop()
                self._warn_if_in_eval_mode()
                self._warn_if_larger(agreed.batch.shapes_with_rows(executable.feed.batch_rows))
            self._warn_of_autocast()
            pieces = executable.checked_pieces(agreed.batch)
            if is_step:
                self.clock.begin_step(executable.size, started)
            else:
                self.clock.interrupt()

            schedule = self._scheduler if is_step else None
            compiling = ", which compiles the blocks" if self.mesh.plan.subject.compile else ""
            with announced_if_slow(f"running the first {_CALLS[call.mode]}{compiling}", is_first and self._is_rank_0):
                self.programs.probe_once(executable.program.capture, lambda: executable.probe(pieces))
                return executable.run(pieces, schedule, call.scale)

    def call_model(self, entry: str, inputs: object) -> Any:
        """What the module with that path gives for this rank's own inputs."""
        is_under_no_grad = not torch.is_grad_enabled()
        with self._during("a call of the model"):
            started, job = time.perf_counter(), self.mesh.job
            batches = open_call(job, lambda: self._read_own(entry, inputs, is_under_no_grad), self.programs)
            self._warn_of_autocast()
            turns = self._turns.of(batches, entry, is_under_no_grad)
            if not is_under_no_grad and turns[-1].program.graph.differentiable:
                self._kept_graph.drop()
                self.clock.begin_step(turns[-1].size, started)
                self._warn_if_larger(batches.own.shapes_with_rows(sum(batches.rows)))
            self._calls += 1
            call = Call(self._calls, job, self._tracker, self._weights, turns, self._during)
            return call.forward(batches.own.tensors, not is_under_no_grad)

    def generate(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        def check() -> str:
            if not callable(getattr(self.state.model, "generate", None)):
                raise InputError(f"{type(self.state.model).__name__} has no generate method.")
            self._look_at_model()
            self._misuse.before_call(None)
            return ""

        self.clock.interrupt()
        with self.call("generate", check):
            result = generate(self.state, self._tracker.task, args, kwargs)
        if isinstance(result, Exception):
            raise result
        return result

    @functools.cached_property
    def _turns(self) -> Turns:
        return Turns(self.state, self.programs, self.monitor, self._scheduler, self._kept_graph)

    @functools.cached_property
    def _weights(self) -> PlannedWeights:
        return PlannedWeights(self.parameters)

    def _read_own(self, entry: str, inputs: object, is_under_no_grad: bool) -> tuple[str, Batch]:
        batch = self._batch_of(inputs, None, None)
        if is_under_no_grad:
            batch = dataclasses.replace(batch, tensors={name: each.detach() for name, each in batch.tensors.items()})
        with unobserved():
            trains = any(each.requires_grad for each in itertools.chain(batch.tensors.values(), self.state.names))
        self._misuse.before_call({} if trains and not is_under_no_grad else None)
        return f"the model{f' at {entry}' * bool(entry)}{' under no_grad' * is_under_no_grad}", batch

    def _batch_of(self, inputs: object, target: object, fn: Any) -> Batch:
        batch = Batch.of(inputs, target, self.mesh.plan.subject.batch_dims, model=self.state.model)
        check_has_values(batch.tensors)
        self._tracker.task.numbers.update(batch.numbers)
        self._look_at_model()
        self._tracker.follow(fn)
        return batch

    def _look_at_model(self) -> None:
        if self._tracker.has_changed():
            self._misuse.look_at_model()

    def _read(self, call: BatchCall) -> tuple[str, Batch]:
        mode, scale, fn = call.mode, call.scale, call.fn
        if not isinstance(scale, Real) and not (isinstance(scale, torch.Tensor) and scale.ndim == 0):
            raise InputError(f"scale must be a number or a scalar tensor, not {type(scale).__name__}.")
        if mode == "train" and not self.programs.first.graph.trainable:
            raise InputError("This model has no trainable parameter, so it was planned for predict and evaluate alone.")
        if fn is not None and not callable(fn):
            raise InputError(f"fn must be a function or None, not {type(fn).__name__}.")
        takes_target = fn is not None or isinstance(self._tracker.task.loss_fn, MethodLoss)
        if mode == "predict" and not takes_target and call.target is not None:
            raise InputError("predict gives target to fn, and there is no fn. Pass one, or leave out target.")
        batch = self._batch_of(call.inputs, call.target, fn)
        self._misuse.before_call({**batch.tensors, "scale": scale} if mode == "train" else None)
        shown = "..." if isinstance(scale, torch.Tensor) and not scale.is_cpu else float(scale)
        return f"{_CALLS[mode]}(local={bool(call.is_local)}, scale={shown})", batch

    def _lower(self, call: BatchCall, agreed: Agreed) -> Executable:
        batch, plan = agreed.batch, self.mesh.plan
        feed = Feed(agreed.part_rows, plan.microbatches, [stage.dp for stage in plan.stages])
        rows, orders = feed.batch_rows, self.programs.first.capture.fused_orders
        anew = functools.partial(capture, rows=rows, mode=call.mode, device=self.mesh.job.device, fused_orders=orders)
        kind = call.mode, batch.form, agreed.orders
        with announced_if_slow(f"capturing the model again, for this {_CALLS[call.mode]}", self._is_rank_0):
            program, sizes = self.programs.find(kind, agreed.states, batch, rows, anew, is_ragged=bool(agreed.lengths))
        _check_pieces(program, batch, feed)
        if call.is_local and self.mesh.parts > 1 and not program.capture.deals_pictures:
            raise InputError("The rows interact where the model takes their pictures. Leave out local=True.")
        if call.mode == "predict" and call.is_local:
            _check_rows_are_apart(program)
        return Executable(self.state, self._tracker, self.monitor, program, sizes, feed, call.is_local)

    def _warn_once(self, subject: str, message: str) -> None:
        if subject not in self._warned_of:
            self._warned_of.add(subject)
            warnings.warn(message, stacklevel=5)

    def _warn_if_in_eval_mode(self) -> None:
        if not any(module.training for module in self.state.model.modules()):
            self._warn_once(
                "eval mode",
                "step runs the model in eval mode, as you have set it, so dropout is off and batch norms keep their "
                "statistics. If you did not mean that, call model.train().",
            )

    def _warn_if_larger(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        for name, planned in self.mesh.plan.subject.input_shapes.items():
            if any(new > old for new, old in zip(shapes.get(name, ()), planned)):
                self._warn_once(
                    "size",
                    f"Input {name!r} has the shape {shapes[name]}, larger than the {tuple(planned)} that the plan was "
                    "made for, so it may not fit in memory. Give parallelize the largest batch that you expect.",
                )

    def _warn_of_autocast(self) -> None:
        kind, policy = self.mesh.job.device.type, self._tracker.task.mp_policy
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        if dtype and not (policy and policy.param_dtype == dtype):
            self._warn_once(
                "autocast",
                "An autocast around step, or around a call, has no effect. To compute in that dtype, give "
                f"parallelize mp_policy=MixedPrecisionPolicy(param_dtype={dtype}).",
            )


def _check_pieces(program: Program, batch: Batch, feed: Feed) -> None:
    """Where rows interact, the graph may hold for the whole batch's rows and not for a piece's."""
    if not program.capture.whole_batch.mixing:
        return
    for rows in {feed.piece_rows(stage.dp) for stage in program.plan.stages}:
        if not program.capture.domain.sizes(batch.shapes, rows):
            raise InputError(
                f"The model groups its rows, and does not accept the {rows} in a rank's part of a microbatch. "
                "Change the batch size, or pin dp and microbatches."
            )


def _check_rows_are_apart(program: Program) -> None:
    whole_batch = program.capture.whole_batch
    of_tail = whole_batch.tail.outputs.values() if whole_batch.tail else ()
    joined = (size for value in whole_batch.results.values() for size in value.shape if isinstance(size, sympy.Basic))
    if any(value.has_rows for value in of_tail) or any(size.has(BATCH_ROWS) for size in joined):
        raise InputError("The rows interact in this output, so a rank has no part of its own. Leave out local=True.")
