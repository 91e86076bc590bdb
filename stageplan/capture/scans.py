"""Within a trace, puts a marker in the place of each call of a known scan. Its reference would be unrolled."""

import contextlib
import functools
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from stageplan.capture.tracing.markers import MarkedCall, mark_region
from stageplan.integrations.kernels import KernelFunction, kernel_functions
from stageplan.regions.scans.kinds import FINAL_STATES, KINDS, WHOLE_LAYERS
from stageplan.regions.scans.region import Scan
from stageplan.torch_internals import pytree

_PLAIN = (type(None), bool, int, float, str)


@contextlib.contextmanager
def marking_scans(model: nn.Module, device: torch.device, marked: list[MarkedCall]) -> Iterator[None]:
    """Around the export."""

    def stub(kernel: KernelFunction, *args: Any, **kwargs: Any) -> Any:
        is_traced = torch.compiler.is_exporting()  # and not rehearsed, within an eager region
        if is_traced and kernel.name in WHOLE_LAYERS:
            return None
        if not is_traced or not (found := _scan_for(kernel, device, args, kwargs)):
            return kernel.function(*args, **kwargs)
        scan, tensors = found
        like = torch.empty(tensors[scan.kind.like].shape, dtype=scan.dtype, device=device)
        result = mark_region(marked, scan, tensors, like)
        return (result, None) if scan.kind.returns_pair else result

    with contextlib.ExitStack() as stack:
        for names, name, kernel in list(kernel_functions(model)):
            if kernel.name in (*KINDS, *WHOLE_LAYERS):
                stack.callback(operator.setitem, names, name, kernel.function)
                names[name] = functools.partial(stub, kernel)
        yield


def _scan_for(
    kernel: KernelFunction, device: torch.device, args: Any, kwargs: Any
) -> tuple[Scan, dict[str, torch.Tensor]] | None:
    """With its operands. None for a call that no scan stands for, such as one that reads or fills a cache."""
    kind, parameters = KINDS[kernel.name], kernel.signature.parameters
    positional = dict(zip(parameters, args))
    named = positional | {name: item for name, item in kwargs.items() if name in parameters}
    tensors = {name: item for name, item in named.items() if isinstance(item, torch.Tensor)}
    settings = {name: item for name, item in named.items() if name not in tensors}
    if any(len(kind.patterns.get(name, "").split()) != tensor.ndim for name, tensor in tensors.items()):
        return None
    if any(map(settings.get, FINAL_STATES)) or any(type(leaf) not in _PLAIN for leaf in pytree.tree_leaves(settings)):
        return None
    dtype = functools.reduce(torch.promote_types, (tensors[name].dtype for name in kind.promoted if name in tensors))
    lacks_kernel = device.type != "cpu" and kernel.kernel_parameters(device.type, settings) is None
    scan = Scan(kernel, settings, (*positional,), dtype, lacks_kernel)
    return scan, tensors | _own_borders(kwargs, tensors[kind.like])


def _own_borders(kwargs: Any, like: torch.Tensor) -> dict[str, torch.Tensor]:
    """The number of each position's document, if the call is told them."""
    if isinstance(numbers := kwargs.get("seq_idx"), torch.Tensor):
        return {"documents": numbers}
    if isinstance(ends := kwargs.get("cu_seqlens"), torch.Tensor):
        places = torch.arange(like.shape[1], device=like.device)
        return {"documents": torch.bucketize(places, ends, right=True)[None]}
    return {}
