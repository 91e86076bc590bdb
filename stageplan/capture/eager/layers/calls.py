"""Comes between a region's Python and the calls of its repeated layers."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import nn

from stageplan.capture.eager.callees import Callee
from stageplan.capture.eager.state import OwnState
from stageplan.modules import calling_instead, layers_of
from stageplan.torch_internals import CALL_WITH_HOOKS

Arguments = tuple[Any, Any]
"""The positional and the keyword ones."""
Around = Callable[[nn.Module, Callable[..., Any], Arguments], Any]
"""Makes a layer's call. It is given the layer, what would have been called, and the arguments."""


def layers_within(callee: Callee, modules: Mapping[str, nn.Module]) -> dict[nn.Module, OwnState]:
    """Those among a region's `modules`, with all that each can read."""
    found = layers_of(callee.module) if callee.module is not None else {}
    own = (Callee.of_module(path, layer) for path, layer in found.items() if layer in modules.values())
    return {layer.target: OwnState(layer, {}) for layer in own}


@contextlib.contextmanager
def calling_through(arounds: Sequence[Around], layers: Sequence[nn.Module]) -> Iterator[None]:
    """The last is the outermost."""

    def call(around: Around, layer: nn.Module, own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return around(layer, own, (args, kwargs))

    with contextlib.ExitStack() as stack:
        for around, layer in itertools.product(arounds, layers):
            own = getattr(layer, CALL_WITH_HOOKS)
            stack.enter_context(calling_instead(layer, functools.partial(call, around, layer, own)))
        yield
