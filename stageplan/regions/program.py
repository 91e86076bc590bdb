"""A few operators as text, and running them. A kernel that `torch.compile` must not look into can take only tensors,
numbers and text.
"""

import collections
import functools
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from stageplan.ir.operator import Operator, aten, unbind
from stageplan.ir.values import Value, leaves, map_leaves


def write(inputs: Sequence[Value | None], operators: Sequence[Operator], results: Sequence[Value]) -> str:
    """An operator is one of aten's, or a function that `run` will be given by its name."""
    numbers = {value: at for at, value in enumerate([*inputs, *(v for op in operators for v in op.outputs)])}

    def spelt(argument: object) -> object:
        if isinstance(argument, Value):
            return {"tensor": numbers[argument]}
        return {"dtype": str(argument).removeprefix("torch.")} if isinstance(argument, torch.dtype) else argument

    steps = [
        [
            op.target.__name__,
            [spelt(v.dtype) for v in op.outputs],
            {n: map_leaves(a, spelt) for n, a in op.args.items()},
        ]
        for op in operators
    ]
    return json.dumps([len(inputs), steps, [numbers[value] for value in results]])


def is_writable(operator: Operator) -> bool:
    """A kernel runs it again for backward, so it must not draw random numbers, nor cut the gradient off."""
    plain = Value | torch.dtype | bool | int | float | str | None
    has_plain_arguments = all(isinstance(leaf, plain) for leaf in leaves(list(operator.args.values())))
    is_aten = getattr(operator.target, "namespace", "") == "aten"
    return is_aten and has_plain_arguments and not operator.is_random and not operator.is_a("detach")


class Step(NamedTuple):
    target: Any
    args: dict[str, Any]
    inputs: list[int]
    outputs: dict[int, torch.dtype]


@functools.lru_cache(maxsize=256)
def parsed(program: str) -> tuple[list[Step], list[int]]:
    """The steps and the results. Tensors are numbered, the program's inputs first."""
    count, listed, results = json.loads(
        program, object_hook=lambda each: getattr(torch, each["dtype"]) if list(each) == ["dtype"] else each
    )
    steps = []
    for name, dtypes, args in listed:
        target = functools.reduce(getattr, name.split("."), aten) if "." in name else name
        inputs = [leaf["tensor"] for leaf in leaves(list(args.values())) if isinstance(leaf, dict)]
        steps.append(Step(target, args, inputs, dict(enumerate(dtypes, count))))
        count += len(dtypes)
    return steps, results


def run(program: str, inputs: list[Any], **functions: Callable[..., Any]) -> list[torch.Tensor]:
    """Each tensor is freed after its last use. So that the inputs can be too, their list is emptied."""
    known = dict(enumerate(inputs))
    inputs.clear()
    steps, results = parsed(program)
    return run_steps(steps, results, known, **functions)


def run_steps(
    steps: Sequence[Step], results: Sequence[int], known: dict[int, Any], **functions: Callable[..., Any]
) -> list[torch.Tensor]:
    uses = collections.Counter([*results, *(at for step in steps for at in step.inputs)])
    for step in steps:
        known.update(_results(step, known, functions.get(step.target, step.target)))
        uses.subtract(step.inputs)
        for at in {at for at in step.inputs if not uses[at]}:
            del known[at]
    return [known[at] for at in results]


def _results(step: Step, known: dict[int, Any], target: Any) -> dict[int, torch.Tensor]:
    def filled(leaf: Any) -> Any:
        return known[leaf["tensor"]] if isinstance(leaf, dict) else leaf

    positional, keywords = unbind(target, {name: map_leaves(arg, filled) for name, arg in step.args.items()})
    made = target(*positional, **keywords)
    made = made if len(step.outputs) > 1 or isinstance(made, list | tuple) else [made]
    return {at: made[number].to(dtype) for number, (at, dtype) in enumerate(step.outputs.items())}
