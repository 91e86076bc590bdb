"""Stand-ins for the packages whose kernels need a GPU. They demand what the real ones do, and go token by token."""

import collections
import contextlib
import sys
import types
from unittest import mock

import torch
from torch.nn import functional
from transformers.integrations import hub_kernels

from stageplan.integrations.kernels import kernel_functions

CALLS = collections.Counter()
"""By the kernel's name, and whether it was told of documents."""


def goes_on(numbers, at, like):
    """For each row: 0 where a document begins, and else 1."""
    same = torch.ones_like(like[:, 0]) if numbers is None or not at else numbers[:, at] == numbers[:, at - 1]
    return same.reshape(len(like), -1)[:, :1].to(like.dtype)


def causal_conv1d_fn(x, weight, bias=None, seq_idx=None, initial_states=None, activation=None):
    CALLS["causal_conv1d_fn", seq_idx is not None] += 1
    assert x.stride(2) == 1 or (x.stride(1) == 1 and x.shape[1] % 8 == 0 and x.stride(2) % 8 == 0)
    assert seq_idx is None or (x.stride(1) == 1 and seq_idx.dtype == torch.int32 and seq_idx.is_contiguous())
    out = 0 if bias is None else bias[:, None]
    for back in range(min(weight.shape[1], x.shape[2])):
        earlier = x[..., : x.shape[2] - back]
        if seq_idx is not None:
            earlier = earlier * (seq_idx[:, back:] == seq_idx[:, : x.shape[2] - back])[:, None]
        out = out + functional.pad(earlier, (back, 0)) * weight[:, -1 - back, None]
    return functional.silu(out) if activation else out


def chunk_gated_delta_rule(q, k, v, g, beta, output_final_state=False, use_qk_l2norm_in_kernel=False, cu_seqlens=None):
    CALLS["chunk_gated_delta_rule", cu_seqlens is not None] += 1
    assert use_qk_l2norm_in_kernel and (cu_seqlens is None or (len(q) == 1 and cu_seqlens.device == q.device))
    q, k = (each * (each.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for each in (q, k))
    q, k = (each.repeat_interleave(v.shape[2] // each.shape[2], 2) for each in (q, k))
    places = torch.arange(q.shape[1], device=q.device)
    numbers = None if cu_seqlens is None else (places[:, None] >= cu_seqlens).sum(1)[None]
    state, outs = q.new_zeros(len(q), *k.shape[2:], v.shape[3]), []
    for at in range(q.shape[1]):
        state = state * (g[:, at].exp() * goes_on(numbers, at, g))[..., None, None]
        error = v[:, at] - (k[:, at, :, None] @ state)[:, :, 0]
        state = state + k[:, at, ..., None] * (beta[:, at, :, None] * error)[:, :, None]
        outs.append((q[:, at, :, None] @ state)[:, :, 0] / q.shape[3] ** 0.5)
    return torch.stack(outs, 1), None


def mamba_chunk_scan_combined(x, dt, A, B, C, chunk_size, D, dt_bias, dt_softplus, dt_limit, seq_idx=None):
    CALLS["mamba_chunk_scan_combined", seq_idx is not None] += 1
    dt = functional.softplus(dt + dt_bias).clamp(*dt_limit)
    B, C = (each.repeat_interleave(x.shape[2] // each.shape[2], 2) for each in (B, C))
    state, outs = x.new_zeros(len(x), *x.shape[2:], B.shape[3]), []
    for at in range(x.shape[1]):
        state = state * ((dt[:, at] * A).exp() * goes_on(seq_idx, at, dt))[..., None, None]
        state = state + (dt[:, at, :, None] * x[:, at])[..., None] * B[:, at, :, None]
        outs.append((state * C[:, at, :, None]).sum(-1) + D[:, None] * x[:, at])
    return torch.stack(outs, 1)


def mamba_split_conv1d_scan_combined(*args):
    raise AssertionError("It would hide the layer's projections.")


PACKAGES = {
    "causal_conv1d": [causal_conv1d_fn],
    "fla": [chunk_gated_delta_rule],
    "mamba_ssm": [mamba_chunk_scan_combined, mamba_split_conv1d_scan_combined],
}


@contextlib.contextmanager
def installed(model, device_type="cpu"):
    """As if they had been there when the model's file was imported."""
    CALLS.clear()
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(hub_kernels._KERNELS_INTERNAL_PATH_MAPPINGS, clear=True))
        stack.enter_context(
            mock.patch.dict(hub_kernels._PACKAGE_SUPPORTED_DEVICES, dict.fromkeys(PACKAGES, (device_type,)))
        )
        for package, kernels in PACKAGES.items():
            sys.modules[package] = types.SimpleNamespace(**{kernel.__name__: kernel for kernel in kernels})
            stack.callback(sys.modules.pop, package)
        for names, name, kernel in list(kernel_functions(model)):
            decorate = hub_kernels.use_kernel_func_from_hub_with_fallback(kernel.name, kernel.choice["package"])
            stack.enter_context(mock.patch.dict(names, {name: decorate(kernel.choice["torch_function"])}))
        yield CALLS
