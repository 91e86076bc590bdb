"""Gives the tensors of a meta model their first values, a few at a time and without communication.

The initialisers are first run on meta tensors, to see which of the model's tensors each one touches and which depend on
each other. Then, for each group of dependent tensors that a rank needs, the initialisers that touch it are run again,
with that group whole on the CPU and all else still on meta. A run is seeded by the names of its module and its group,
so the values depend on neither the plan nor the rank. Unlike gathering all that a parent module touches, this also
works where the parent spans stages.
"""

import contextlib
import functools
import hashlib
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import networkx
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from stageplan.integrations.pretrained import enclosing_initialisers
from stageplan.modules import holding, in_place_of, named_tensors
from stageplan.torch_internals import RESET_METHODS, pytree
from stageplan.weights.rng import own_streams, seed_all

Initialiser = Callable[[nn.Module], object]
Settled = Callable[[str], torch.Tensor | None]


def own_initialiser(model: nn.Module) -> Initialiser:
    """What building the model would have run: each module's reset, then the initialiser of the model around it."""
    enclosing = enclosing_initialisers(model)

    def initialise(module: nn.Module) -> None:
        for name in RESET_METHODS:
            if reset := getattr(module, name, None):
                reset()
        if module in enclosing:
            enclosing[module](module)

    return initialise


def initial_values(
    model: nn.Module, initialise: Initialiser, wanted: Collection[str], seed: int, settled: Settled = lambda _: None
) -> Iterator[tuple[str, torch.Tensor | None]]:
    """Each wanted parameter or buffer, whole. None for one that the initialisers leave partly unset, or cannot repeat.

    `settled` gives a tensor that comes from elsewhere, or its first rows. That is what an initialiser reads.
    """
    if not wanted:
        return
    tensors, survey = named_tensors(model), _Survey(model, initialise)
    for group in survey.groups():
        if not any(name in wanted for name in group):
            continue
        runs = [run for run in survey.runs if not run.touched.isdisjoint(group)]
        fixed = {name: value for name in group if (value := settled(name)) is not None}
        replay = functools.partial(_replay, model, initialise, runs, fixed, seed)
        values = again = replay({name: _unset(tensors[name], 0) for name in group})
        # A float that was not set is NaN. Anything else shows by depending on what it held before. A second run also
        # shows numbers from a generator that is not ours to seed.
        if any(run.imports for run in runs) or not all(tensors[n].is_floating_point() for n in group):
            again = replay({name: _unset(tensors[name], 1) for name in group})
        for name in (name for name in group if name in wanted):
            is_set = not values[name].is_meta and values[name].shape == tensors[name].shape
            yield name, values[name] if is_set and bool((values[name] == again[name]).all()) else None


@dataclass
class _Run:
    """Of the initialiser, on one module."""

    name: str
    module: nn.Module
    touched: set[str] = field(default_factory=set)
    """The names of the model's tensors that it reads or writes."""
    imports: bool = False
    """Whether an operator took a tensor with values, such as one from NumPy."""


def _children_first(model: nn.Module) -> list[_Run]:
    names = {module: name for name, module in model.named_modules()}
    order: list[nn.Module] = []
    model.apply(order.append)
    return [_Run(names[module], module) for module in dict.fromkeys(order)]


def _unset(like: torch.Tensor, fill: int) -> torch.Tensor:
    return torch.full(like.shape, math.nan if like.is_floating_point() else fill, dtype=like.dtype, device="cpu")


@contextlib.contextmanager
def _only(model: nn.Module, real: Mapping[str, torch.Tensor]) -> Iterator[None]:
    """The model with these tensors, and meta ones in place of any other that has values."""
    replacements = {}
    for name, tensor in named_tensors(model).items():
        if name in real:
            replacements[tensor] = in_place_of(tensor, real[name])
        elif not tensor.is_meta:
            replacements[tensor] = in_place_of(tensor, torch.empty_like(tensor, device="meta"))
    with holding(model, replacements), torch.no_grad(), own_streams(), torch.device("cpu"):
        yield


def _replay(
    model: nn.Module,
    initialise: Initialiser,
    runs: Sequence[_Run],
    fixed: Mapping[str, torch.Tensor],
    seed: int,
    real: Mapping[str, torch.Tensor],
) -> dict[str, torch.Tensor]:
    with _only(model, real):
        for run in runs:
            for other in run.touched.intersection(fixed):
                tensor, value = named_tensors(model)[other], fixed[other]
                (tensor[: len(value)] if value.ndim else tensor).copy_(value)
            digest = hashlib.sha256(repr((seed, run.name, min(real))).encode()).digest()
            seed_all(int.from_bytes(digest[:7], "big"))
            initialise(run.module)
        after = named_tensors(model)
    return {name: after.get(name, tensor).detach().to(tensor.dtype) for name, tensor in real.items()}


class _Survey(TorchFunctionMode):
    """Runs the initialisers on meta tensors, and notes which tensors each touches, and which meet in an operator."""

    def __init__(self, model: nn.Module, initialise: Initialiser) -> None:
        super().__init__()
        self.runs = _children_first(model)
        with _only(model, {}):
            self._names = {tensor: name for name, tensor in named_tensors(model).items()}
            self._meetings = networkx.empty_graph(self._names)
            for run in self.runs:
                self._follow(run, initialise)

    def _follow(self, run: _Run, initialise: Initialiser) -> None:
        self._run, module = run, run.module
        below = {*module.parameters(), *module.buffers()}
        with holding(module, {}):
            try:
                with self:
                    initialise(module)
            except (RuntimeError, TypeError):  # it needs values, so all below the module must be real at once
                run.touched.update(self._names[tensor] for tensor in below)
                networkx.add_star(self._meetings, below)
            replaced = below - {*module.parameters(), *module.buffers()}
            run.touched.update(self._names[tensor] for tensor in replaced)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        inputs = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        self._run.touched.update(self._names[tensor] for tensor in inputs if tensor in self._names)
        self._run.imports |= any(not tensor.is_meta for tensor in inputs)
        result = func(*args, **(kwargs or {}))
        if inputs:
            results = [leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, torch.Tensor)]
            networkx.add_star(self._meetings, inputs + results)
        return result

    def groups(self) -> Iterator[list[str]]:
        """The names of the model's tensors that meet, directly or through other tensors."""
        for tensors in networkx.connected_components(self._meetings):
            yield sorted(self._names[tensor] for tensor in tensors if tensor in self._names)
