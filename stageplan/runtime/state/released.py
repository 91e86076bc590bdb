"""What the user's model holds in place of its parameters, once the ranks hold their shards.

Meta tensors would let every mistake succeed: an optimizer would train nothing, and a save would write no values.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import nn

from stageplan.cluster.detect import own_device
from stageplan.errors import WeightsReleased
from stageplan.modules import holding, on_meta, replace_tensors
from stageplan.torch_internals import GRADIENT_HOOK_TABLES, name_of_call, unobserved

_OF_FORM = frozenset({"shape", "size", "dim", "ndim", "numel", "nelement", "__len__", "__hash__", "layout"}) | {
    *("dtype", "element_size", "itemsize", "nbytes", "is_floating_point", "is_complex", "is_sparse", "is_quantized"),
    *("requires_grad", "requires_grad_", "is_leaf", "grad_fn", *GRADIENT_HOOK_TABLES),
}
_OF_PLACE = frozenset({"is_meta", "is_cpu", "is_cuda"})
_REMEDIES = (
    "After parallelize, the model no longer holds its weights: the ranks do. Make the optimizer from "
    "parallel.parameters(), and clear gradients with it. Run the model with parallel(...), or its step, evaluate, "
    "predict or generate, and save or read its weights with parallel.save_pretrained, save_checkpoint or "
    "full_state_dict. Under sp.trainer, parallel is trainer.parallel: call trainer.save_model(), and merge from that."
)


class ReleasedParameter(nn.Parameter):
    """It tells its shape and its dtype, and refuses any use of its values or its gradient."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        name = name_of_call(func).removesuffix("=")
        if name in _OF_PLACE:
            return func(torch.empty((), device="meta"))
        if name == "device":  # where its user puts the inputs
            return own_device()
        if name not in _OF_FORM:
            _refuse()
        with unobserved():
            return func(*args, **(kwargs or {}))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Parameter of shape {tuple(self.shape)}, whose values are with parallel.parameters()"

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        _refuse()


def _refuse(*_: object) -> NoReturn:
    raise WeightsReleased(_REMEDIES)


def release_parameters(model: nn.Module) -> None:
    """A trainable parameter stays the object that it is, since an optimizer may have it already.

    A frozen one is replaced. Its values are still right for whoever else holds it.
    """
    kept = [parameter for parameter in model.parameters() if not isinstance(parameter, ReleasedParameter)]
    replace_tensors(model, {parameter: on_meta(parameter) for parameter in kept if not parameter.requires_grad})
    for parameter in dict.fromkeys(model.parameters()):
        if not isinstance(parameter, ReleasedParameter):
            parameter.grad = None
            parameter.data = parameter.new_empty(()).expand(parameter.shape)
            parameter.__class__ = ReleasedParameter
    if kept:  # torch would wrap the refusal in an error of its own, after it has loaded the buffers
        model.register_load_state_dict_pre_hook(_refuse)


def as_meta_model(model: nn.Module) -> contextlib.AbstractContextManager[None]:
    """With plain meta tensors for its released parameters, so that its own initialisers and hooks can run."""
    return holding(model, {each: on_meta(each) for each in model.parameters() if isinstance(each, ReleasedParameter)})
