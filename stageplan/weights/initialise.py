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
from typing import Any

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
    tensors = named_tensors(model)
    modules = _children_first(model)
    touches, groups, importers = _survey(model, initialise, modules, tensors)
    for group in dict.fromkeys(groups[name] for name in tensors if name in wanted):
        runs = [(name, module, touches[module]) for name, module in modules if not touches[module].isdisjoint(group)]
        fixed = {name: value for name in group if (value := settled(name)) is not None}
        run = functools.partial(_run, model, initialise, runs, fixed, seed)
        values = again = run({name: _unset(tensors[name], 0) for name in group})
        # A float that was not set is NaN. Anything else shows by depending on what it held before. A second run also
        # shows numbers from a generator that is not ours to seed.
        if any(module in importers for _, module, _ in runs) or not all(tensors[n].is_floating_point() for n in group):
            again = run({name: _unset(tensors[name], 1) for name in group})
        for name in (name for name in group if name in wanted):
            is_set = not values[name].is_meta and values[name].shape == tensors[name].shape
            yield name, values[name] if is_set and bool((values[name] == again[name]).all()) else None


def _children_first(model: nn.Module) -> list[tuple[str, nn.Module]]:
    names = {module: name for name, module in model.named_modules()}
    order: list[nn.Module] = []
    model.apply(order.append)
    return [(names[module], module) for module in dict.fromkeys(order)]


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


def _run(
    model: nn.Module,
    initialise: Initialiser,
    runs: Sequence[tuple[str, nn.Module, set[str]]],
    fixed: Mapping[str, torch.Tensor],
    seed: int,
    real: Mapping[str, torch.Tensor],
) -> dict[str, torch.Tensor]:
    """Each run is a module, between its name and the tensors that it touches."""
    with _only(model, real):
        for name, module, touched in runs:
            for other in touched.intersection(fixed):
                tensor, value = named_tensors(model)[other], fixed[other]
                (tensor[: len(value)] if value.ndim else tensor).copy_(value)
            digest = hashlib.sha256(repr((seed, name, min(real))).encode()).digest()
            seed_all(int.from_bytes(digest[:7], "big"))
            initialise(module)
        after = named_tensors(model)
    return {name: after.get(name, tensor).detach().to(tensor.dtype) for name, tensor in real.items()}


class _Survey(TorchFunctionMode):
    """Notes the model's tensors that operators touch, and joins those that meet, directly or through other tensors."""

    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        self.touched: set[str] = set()
        self.imports = False
        """Whether an operator took a tensor with values, such as one from NumPy."""
        self.leaders: dict[Any, Any] = {tensor: name for name, tensor in tensors.items()}
        self._names = dict(self.leaders)

    def leader(self, item: Any) -> Any:
        while item in self.leaders:
            item = self.leaders[item]
        return item

    def join(self, items: Sequence[Any]) -> None:
        first, *others = dict.fromkeys(map(self.leader, items))
        self.leaders.update(dict.fromkeys(others, first))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        inputs = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        self.touched.update(self._names[tensor] for tensor in inputs if tensor in self._names)
        self.imports |= any(not tensor.is_meta for tensor in inputs)
        result = func(*args, **(kwargs or {}))
        if inputs:
            self.join([*inputs, *(leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, torch.Tensor))])
        return result


def _survey(
    model: nn.Module,
    initialise: Initialiser,
    modules: Sequence[tuple[str, nn.Module]],
    tensors: Mapping[str, torch.Tensor],
) -> tuple[dict[nn.Module, set[str]], dict[str, tuple[str, ...]], set[nn.Module]]:
    """The tensors that each module's initialiser touches, each tensor's group, and the modules that import values."""
    touches, importers = {}, set[nn.Module]()
    with _only(model, {}):
        on_meta_device = named_tensors(model)
        survey, names = _Survey(on_meta_device), {tensor: name for name, tensor in on_meta_device.items()}
        for _, module in modules:
            below = [*module.parameters(), *module.buffers()]
            survey.touched, survey.imports = set(), False
            with holding(module, {}):
                try:
                    with survey:
                        initialise(module)
                except (RuntimeError, TypeError):  # it needs values, so all below the module must be real at once
                    survey.touched.update(map(names.__getitem__, below))
                    survey.join([module, *below])
                survey.touched.update(
                    names[tensor] for tensor in set(below) - {*module.parameters(), *module.buffers()}
                )
            touches[module] = survey.touched
            if survey.imports:
                importers.add(module)
    members: dict[Any, list[str]] = {}
    for name in tensors:
        members.setdefault(survey.leader(name), []).append(name)
    return touches, {name: tuple(group) for group in members.values() for name in group}, importers
