"""The operator of an eager region. It checks that each run gives what the rest of the graph was traced for."""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from stageplan.capture.eager.callees import Unfit
from stageplan.capture.eager.invocation import Invocation, Outcome
from stageplan.capture.eager.layers.lending import LentLayer
from stageplan.capture.eager.layers.recomputing import recomputing
from stageplan.capture.eager.measured import Measured
from stageplan.capture.eager.operands import Operands
from stageplan.capture.eager.weights import Slots
from stageplan.capture.state.trees import Leaves, Path, leaves_of, spelt
from stageplan.errors import CaptureError, WeightsReleased
from stageplan.integrations.pictures import defaults_to_zeros
from stageplan.ir import Builder, Graph, Operator, Region, Sizes, Trait, Value
from stageplan.ir.builder import Replacement, rewrite
from stageplan.ir.work import Site, Work
from stageplan.sharding.python_calls import PythonCall
from stageplan.sharding.relation import Relation
from stageplan.torch_internals import storage_id

RESULT, FOR_TRUNK, WRITTEN, STORED = "result", "argument of the trunk", "written argument", "stored"
VARIABLE = "variable"
"""With which the paths of all that a run gives begin."""
RECOMPUTED_LAYERS = "recomputed layers"


@dataclass(frozen=True)
class PassedOn:
    """One of the region's own arguments, which it gives to the trunk, or returns, as it is."""

    path: Path


def all_given(outcome: Outcome, stored: Mapping[Any, Any]) -> dict[str, Any]:
    """A tree of all that a run gives."""
    returned = {RESULT: outcome.result, FOR_TRUNK: outcome.for_trunk, VARIABLE: outcome.variables}
    return returned | {WRITTEN: outcome.written, STORED: dict(stored)}


def may_be_left_out(path: Path, invocation: Invocation) -> bool:
    return bool(invocation.pictures) and path[0] == FOR_TRUNK and len(path) > 2 and defaults_to_zeros(path[2])


def shares_memory(given: Leaves, outcome: Outcome) -> bool:
    """Whether a result is, or is a view of, an argument or another result. An argument for the trunk may be its own."""
    arguments = {id(leaf): leaf for leaf in outcome.arguments.values() if type(leaf) is torch.Tensor}
    results = (leaf for path, leaf in given.items() if path[0] == RESULT or id(leaf) not in arguments)
    storages = [storage_id(leaf) for leaf in results if type(leaf) is torch.Tensor]
    return len(set(storages)) < len(storages) or not set(storages).isdisjoint(map(storage_id, arguments.values()))


@dataclass(frozen=True, eq=False, repr=False)
class EagerCall(Region):
    """Its arguments are lists: `tensors`, `weights` and `numbers`, and each result's `shape` and `dtype`."""

    invocation: Invocation
    reason: str
    trunk_path: str | None
    identity: str
    """The same in every process, and another for each region of a graph."""
    slots: Sequence[Slots]
    """Of each weight."""
    lent_layers: Sequence[LentLayer]
    results: Sequence[Path]
    selections: Mapping[Path, Path]
    """The results that have an entry for each true one of another, a mask. They are given with zeros for the rest."""
    without_gradient: Collection[Path]
    """The results that the graph detaches."""
    fixed: Leaves
    """What else it must give, such as None."""
    ignored: Collection[Path]
    """With which the paths begin of what the graph does not use."""
    measured: Measured
    tensor_count: int
    has_rule: bool
    """Whether it may be given parts of its tensors, and so give parts."""
    used: set[int] = field(default_factory=set)
    """The positions of the operands that have got a gradient. The runtime empties it before each step."""

    traits = (Trait.EAGER, Trait.RANDOM)
    takes_all_rows = True

    @property
    def __name__(self) -> str:  # type: ignore[override]
        return f"eager {self.invocation.callee.title}"

    def __repr__(self) -> str:
        return f"EagerCall({self.identity})"

    @torch.compiler.disable
    def __call__(self, **args: Any) -> list[torch.Tensor]:
        invocation, operands = self.invocation, Operands(args, self.slots, self.lent_layers, self.used.update)
        recomputes = args.get("variant") == RECOMPUTED_LAYERS
        arounds = [recomputing(invocation.layers, invocation.state.checkpoints)] if recomputes else []
        arounds += operands.gathering(invocation.state)
        try:
            outcome = invocation.run(operands.tensors, args["numbers"], operands.weights, around_layers=arounds)
            operands.finish()
            stored = {path[1]: outcome.changes.get(path[1]) for path in self.results if path[0] == STORED}
            given = leaves_of(all_given(outcome, stored))
            self._check_form(given, outcome)
            forms = zip(self.results, map(tuple, args["shape"]), args["dtype"])
            return [operands.tied(self._result(given, *form, operands.device)) for form in forms]
        except WeightsReleased:
            title = self.invocation.callee.title
            raise CaptureError(
                f"{title} uses a weight of another module, which it did not when the model was captured."
            ) from None
        except Unfit as error:
            raise CaptureError(f"{self.invocation.callee.title} runs as an eager region, and {error}") from None

    def _check_form(self, given: Leaves, outcome: Outcome) -> None:
        if self.invocation.state.is_written_to and shares_memory(given, outcome):
            raise Unfit("it returns memory that it was given, and later code writes there in place. Return a clone.")
        if outcome.written.keys() - set(self.invocation.written):
            raise Unfit("it writes to an argument in place, which it did not when the model was captured.")
        for path in {**given, **self.fixed}.keys() - set(self.results):
            found, expected = given.get(path), self.fixed.get(path)
            expected = outcome.arguments[expected.path] if isinstance(expected, PassedOn) else expected
            is_same = found is expected or (
                type(found) is type(expected) and not torch.is_tensor(found) and found == expected
            )
            if not is_same and not any(path[: len(start)] == start for start in self.ignored):
                raise _changed(path, found, expected)

    def _result(
        self, given: Leaves, path: Path, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor:
        result = given.get(path)
        if result is None and may_be_left_out(path, self.invocation):
            result = torch.zeros(shape, dtype=dtype, device=device)
        elif result is not None and path in self.selections:
            result = result.new_zeros(shape).index_put((given[self.selections[path]],), result)
        if not isinstance(result, torch.Tensor) or (result.shape != shape and not self.has_rule):
            raise _changed(path, result, torch.empty(shape, dtype=dtype, device="meta"))
        if result.requires_grad and path in self.without_gradient:
            raise Unfit(f"its {_named(path)} has a gradient, which it had not when the model was captured.")
        if result.dtype != dtype and not (result.is_floating_point() and dtype.is_floating_point):
            raise _changed(path, result, result.to("meta", dtype))
        return result.to(dtype)  # autocast has other rules on a GPU than in a rehearsal

    @property
    def python_call(self) -> PythonCall:
        paths = self.invocation.paths[: self.tensor_count]
        return PythonCall(self.invocation.callee.target, paths, [path[1:] for path in self.results])

    def relations(self, operator: Operator) -> Relation | None:
        return operator.rule and operator.rule(operator)

    def variants(self, operator: Operator, sizes: Sizes, heads: int) -> Sequence[str]:
        """A layer that ran again would write its buffers again, or call torch's own FlexAttention."""
        state = self.invocation.state
        may_recompute = self.measured.with_recomputed_layers and not (
            state.written_buffers or state.uses_flex_attention
        )
        return ("", RECOMPUTED_LAYERS) if may_recompute else ("",)

    def lent(self, operator: Operator) -> Sequence[Sequence[Value]]:
        return [[operator.inputs[at] for at in layer.positions] for layer in self.lent_layers]

    def saved(self, operator: Operator) -> Collection[int]:
        return range(len(operator.inputs))

    def flops(self, site: Site) -> tuple[float, float]:
        work: Any = self.work(site._replace(variant=""))
        return sum(each.flops for each in work.forward), sum(each.flops for each in work.backward)

    def work(self, site: Site) -> Work:
        operator = site.operator
        tensor_bytes = sum(map(site.sizes.bytes, (*operator.args["tensors"], *operator.outputs)))
        last = {name: math.prod(site.sizes.shape(value)) for name, value in operator.operands if name in site.shapes}
        part = min((math.prod(site.shapes[name]) / whole for name, whole in last.items() if whole), default=1)
        return self.measured.at(part * tensor_bytes, site)


def _named(path: Path) -> str:
    return f"{path[0]} {spelt(path[2:] if path[0] == FOR_TRUNK else path[1:])}".strip()


def _changed(path: Path, found: object, expected: object) -> Unfit:
    found, expected = (
        f"a tensor of {each.dtype} and shape {tuple(each.shape)}" if isinstance(each, torch.Tensor) else repr(each)
        for each in (found, expected)
    )
    return Unfit(
        f"its {_named(path)} is {found}, where the rest of the model was traced for {expected}. Keep the form of that "
        "the same for all values, or give parallelize an example in which it differs from row to row."
    )


def without_unused_results(graph: Graph) -> Graph:
    """Then they need not keep their form, nor keep the rows apart."""

    def narrowed(builder: Builder, operator: Operator) -> Replacement:
        if not operator.is_a(Trait.EAGER):
            return None
        call = operator.target
        kept = [at for at, value in enumerate(operator.outputs) if value in graph.consumers or value in graph.results]
        results = [call.results[at] for at in kept]
        call = dataclasses.replace(call, results=results, ignored={*call.ignored, *set(call.results) - set(results)})
        args = {**operator.args, **{name: [operator.args[name][at] for at in kept] for name in ("shape", "dtype")}}
        builder.add(
            dataclasses.replace(operator, target=call, args=args, outputs=tuple(operator.outputs[at] for at in kept))
        )
        return operator.outputs

    return rewrite(graph, narrowed) if any(operator.is_a(Trait.EAGER) for operator in graph.operators) else graph
