"""A *routine* is a few operators as text, for a kernel to run. One that `torch.compile` must not look into can take
only tensors, numbers and text.
"""

import collections
import functools
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from stageplan.ir import Operator, Value, aten
from stageplan.ir.operator import unbind
from stageplan.ir.values import leaves, map_leaves


class Unreadable(Exception):
    """The operators are none that a region can run."""


def write(inputs: Sequence[Value | None], operators: Sequence[Operator], results: Sequence[Value]) -> str:
    """An operator is one of aten's, or a function that `run` will be given by its name."""
    numbers = {value: at for at, value in enumerate([*inputs, *(v for op in operators for v in op.outputs)])}

    def spelt(argument: object) -> object:
        if isinstance(argument, Value):
            return {"tensor": numbers[argument]}
        return {"dtype": str(argument).removeprefix("torch.")} if isinstance(argument, torch.dtype) else argument

    instructions = []
    for operator in operators:
        args = {name: map_leaves(arg, spelt) for name, arg in operator.args.items()}
        instructions.append([operator.target.__name__, [spelt(value.dtype) for value in operator.outputs], args])
    return json.dumps([len(inputs), instructions, [numbers[value] for value in results]])


def is_writable(operator: Operator) -> bool:
    """A kernel runs it again for backward, so it must not draw random numbers, nor cut the gradient off."""
    plain = Value | torch.dtype | bool | int | float | str | None
    has_plain_arguments = all(isinstance(leaf, plain) for leaf in leaves(list(operator.args.values())))
    is_aten = getattr(operator.target, "namespace", "") == "aten"
    return is_aten and has_plain_arguments and not operator.is_random and not operator.is_a("detach")


class Instruction(NamedTuple):
    target: Any
    positional: list[Any]
    keywords: dict[str, Any]
    inputs: list[int]
    outputs: dict[int, torch.dtype]


@functools.lru_cache(maxsize=256)
def parsed(routine: str) -> tuple[list[Instruction], list[int]]:
    """The instructions and the results. Tensors are numbered, the routine's inputs first."""
    count, listed, results = json.loads(
        routine, object_hook=lambda each: getattr(torch, each["dtype"]) if list(each) == ["dtype"] else each
    )
    instructions = []
    for name, dtypes, args in listed:
        target = functools.reduce(getattr, name.split("."), aten) if "." in name else name
        inputs = [leaf["tensor"] for leaf in leaves(list(args.values())) if isinstance(leaf, dict)]
        instructions.append(Instruction(target, *unbind(target, args), inputs, dict(enumerate(dtypes, count))))
        count += len(dtypes)
    return instructions, results


def run(routine: str, inputs: list[Any], **functions: Callable[..., Any]) -> list[torch.Tensor]:
    """Each tensor is freed after its last use. So that the inputs can be too, their list is emptied."""
    known = dict(enumerate(inputs))
    inputs.clear()
    instructions, results = parsed(routine)
    return run_instructions(instructions, results, known, **functions)


def run_instructions(
    instructions: Sequence[Instruction], results: Sequence[int], known: dict[int, Any], **functions: Callable[..., Any]
) -> list[torch.Tensor]:
    uses = collections.Counter([*results, *(at for each in instructions for at in each.inputs)])
    for each in instructions:
        known.update(_results(each, known, functions.get(each.target, each.target)))
        uses.subtract(each.inputs)
        for at in {at for at in each.inputs if not uses[at]}:
            del known[at]
    return [known[at] for at in results]


def _results(instruction: Instruction, known: dict[int, Any], target: Any) -> dict[int, torch.Tensor]:
    def filled(leaf: Any) -> Any:
        return known[leaf["tensor"]] if isinstance(leaf, dict) else leaf

    keywords = {name: map_leaves(argument, filled) for name, argument in instruction.keywords.items()}
    made = target(*map_leaves(instruction.positional, filled), **keywords)
    made = made if len(instruction.outputs) > 1 or isinstance(made, list | tuple) else [made]
    return {at: made[number].to(dtype) for number, (at, dtype) in enumerate(instruction.outputs.items())}
