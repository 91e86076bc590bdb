"""A planned model as a trainer's code holds it: calls of its modules, and its `generate`, lead to the plan."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from stageplan.api.parallel_model import ParallelModel
from stageplan.capture.batch import as_inputs
from stageplan.capture.task import cast_floats
from stageplan.modules import layers_of
from stageplan.runtime.calls.generation import gathered_parameters
from stageplan.runtime.calls.whole_weight import whole_weight
from stageplan.torch_internals import CALL_WITH_HOOKS, own_tensors

Serve = Callable[[str, Sequence[Any], Mapping[str, Any]], Any]
"""Makes a call in a module's place, given its path and its arguments."""


def outer_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Those with parameters, down to the repeated layers."""
    layers = tuple(f"{path}." for path in layers_of(model))
    outer = ((path, module) for path, module in model.named_modules() if not path.startswith(layers))
    return {path: module for path, module in outer if any(True for _ in module.parameters())}


def served_by(serve: Serve, path: str, module: nn.Module) -> Callable[..., Any]:
    """What to call in the module's place.

    Trainers put a method of their own in the place of its `forward` for a while, to get that past DDP's hooks. Such a
    method runs as it is, and what it calls is served.
    """
    forward, own = module.forward, getattr(module, CALL_WITH_HOOKS)
    return lambda *args, **kwargs: serve(path, args, kwargs) if module.forward == forward else own(*args, **kwargs)


def outside_of(model: nn.Module, entry: str) -> list[tuple[nn.Module, str]]:
    """The places of the parameters that lie outside the module with that path."""
    inner = set(model.get_submodule(entry).modules())
    tables = ((module, own_tensors(module)[0]) for module in model.modules() if module not in inner)
    return [(module, key) for module, table in tables for key, each in table.items() if each is not None]


def cast_inputs(args: Any, kwargs: Mapping[str, Any], dtype: torch.dtype | None, labels: Sequence[str]) -> Any:
    """As under accelerate's autocast, labels keep their dtype."""
    cast = {name: item if name in labels else cast_floats(item, dtype) for name, item in kwargs.items()}
    return cast_floats(args, dtype), cast


class Served:
    def __init__(self, parallel: ParallelModel, entry: str, dtype: torch.dtype | None, labels: Sequence[str]) -> None:
        """The plan is for the module at `entry`. If it computes in `dtype`, outputs come back in float32."""
        self.parallel, self._runtime, self._dtype, self._labels = parallel, parallel._runtime, dtype, labels
        self._model, self._routed = self._runtime.state.model, contextlib.ExitStack()
        self.routes, self._outside = self._runtime.routes, outside_of(self._model, entry)
        for path, module in outer_modules(self._model).items():
            if f"{entry}.".startswith(f"{path}.") or not path or path.startswith(f"{entry}." * bool(entry)):
                self._route(module, CALL_WITH_HOOKS, served_by(self.call, path, module))
        self._route(parallel, "forward", lambda *args, **kwargs: self.call("", args, kwargs))
        for module in (self._model, parallel) if hasattr(self._model, "generate") else ():
            self._route(module, "generate", self._generate)

    def _route(self, module: nn.Module, name: str, function: Callable[..., Any]) -> None:
        self._routed.enter_context(self.routes.having(vars(module), name, function))

    def call(self, path: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        output = self._runtime.call_model(path, as_inputs(*cast_inputs(args, kwargs, self._dtype, self._labels)))
        return cast_floats(output, torch.float32) if self._dtype else output

    def _generate(self, *args: Any, **kwargs: Any) -> Any:
        return self._runtime.generate(*cast_inputs(args, kwargs, self._dtype, ()))

    @contextlib.contextmanager
    def with_outer_weights(self) -> Iterator[None]:
        """Around a loss. What lies outside the planned module runs as it is, on whole weights."""
        state = self._runtime.state
        whole = functools.cache(lambda name: whole_weight(state, name, self._runtime.call))
        with contextlib.ExitStack() as stack:
            for module, key in self._outside:
                table = own_tensors(module)[0]
                if table[key] in state.names:  # and not whole already
                    stack.enter_context(self.routes.having(table, key, whole(state.names[table[key]])))
            yield

    @contextlib.contextmanager
    def as_one_process(self, parameters: Sequence[torch.Tensor] | None = None) -> Iterator[None]:
        """For a while, each rank has the model as it was made, with a copy of these parameters or of all."""
        state = self._runtime.state
        with self._runtime.call("a use of the whole model"):
            wholes = gathered_parameters(state, lambda each: each.dtype, parameters or list(state.names))
        tensors = {state.names[each]: whole for each, whole in wholes.items()} | state.buffers.tensors
        with self.routes.lifted(), state.holding(tensors):
            yield

    def close(self) -> None:
        self._routed.close()
        self.parallel.close()
