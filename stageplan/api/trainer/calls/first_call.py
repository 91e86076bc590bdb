"""Finds the call of the model to plan for, by running a trainer's loss up to it."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from stageplan.api.trainer.calls.served import Serve, outer_modules, served_by
from stageplan.errors import InputError
from stageplan.modules import calling_instead, holding, in_place_of, named_tensors
from stageplan.torch_internals import CALL_WITH_HOOKS, pytree


class FirstCall(NamedTuple):
    entry: str
    """The path of the module that is called."""
    args: Sequence[Any]
    kwargs: Mapping[str, Any]

    def with_length(self, length: int) -> "FirstCall":
        """Its longest rows of ids and masks are padded to that."""
        own = longest_row((self.args, self.kwargs))

        def padded(tensor: torch.Tensor) -> torch.Tensor:
            is_shorter = 0 < longest_row(tensor) == own < length
            return nn.functional.pad(tensor, (0, length - own)) if is_shorter else tensor

        return FirstCall(self.entry, *pytree.tree_map_only(torch.Tensor, padded, _plain((self.args, self.kwargs))))


def longest_row(inputs: Any) -> int:
    tensors = (each for each in pytree.tree_leaves(_plain(inputs)) if isinstance(each, torch.Tensor))
    return max((each.shape[1] for each in tensors if each.ndim == 2 and not each.is_floating_point()), default=0)


def _plain(tree: Any) -> Any:
    """With dicts in the place of other mappings, such as a tokenizer's."""
    return pytree.tree_map(lambda leaf: _plain(dict(leaf)) if isinstance(leaf, Mapping) else leaf, tree)


@dataclasses.dataclass
class _Found(BaseException):
    """Ends the run. The user's `except Exception` lets it pass."""

    call: FirstCall


@contextlib.contextmanager
def intercepting(model: nn.Module, serve: Serve) -> Iterator[None]:
    """The calls of the model, and of each part that has most of its weights."""
    with contextlib.ExitStack() as stack:
        for path, module in _parts(model, are_large=True).items():
            stack.enter_context(calling_instead(module, served_by(serve, path, module)))
        yield


def _parts(model: nn.Module, are_large: bool) -> dict[str, nn.Module]:
    def size(module: nn.Module) -> int:
        return sum(each.numel() for each in module.parameters())

    whole = size(model)
    return {path: module for path, module in outer_modules(model).items() if (2 * size(module) >= whole) == are_large}


def first_call(model: nn.Module, device: torch.device, run: Callable[[], object]) -> FirstCall:
    """The model is still on the host, or has no values. A smaller part that is called before runs on a copy."""

    def stop(entry: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        raise _Found(FirstCall(entry, args, kwargs))

    def on_device(module: nn.Module, own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        copies = {
            each: in_place_of(
                each, torch.zeros_like(each, device=device) if each.is_meta else each.detach().to(device, copy=True)
            )
            for each in named_tensors(module).values()
        }
        with holding(module, copies):
            return own(*args, **kwargs)

    try:
        with intercepting(model, stop), contextlib.ExitStack() as stack:
            for module in _parts(model, are_large=False).values():
                call = functools.partial(on_device, module, getattr(module, CALL_WITH_HOOKS))
                stack.enter_context(calling_instead(module, call))
            run()
    except _Found as found:
        return found.call
    raise InputError("The trainer's loss calls neither the model nor a part of it that has most of its weights.")
