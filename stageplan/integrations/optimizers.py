"""The optimizers that cannot update a DTensor, and the state that some of them keep in 8 bits."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import torch
from torch.nn import functional

from stageplan.errors import InputError
from stageplan.modules import package_of
from stageplan.plan.optimizers import OPTIMIZERS

Needs = Literal["whole tensors", "plain shards"]
_NEEDS: dict[tuple[str, str], Needs] = {
    ("torch", "Muon"): "whole tensors",
    ("torch", "Adafactor"): "whole tensors",
    ("transformers", "Adafactor"): "whole tensors",
    ("bitsandbytes", "Optimizer8bit"): "plain shards",
    ("torchao", "_AdamBase"): "plain shards",
}
_BLOCK = 256  # of bitsandbytes' elements with one scale
State = dict[str, Any]


def needs_of(kind: type) -> Needs | None:
    return next(filter(None, (_NEEDS.get((package_of(base), base.__name__)) for base in kind.__mro__)), None)


def stock_class(kind: type) -> type:
    """The library's own, of which one that has needs may be a subclass."""
    return next(base for base in kind.__mro__ if any(package_of(base) == library for library, _ in _NEEDS))


def kind_of(optimizer: object) -> str:
    """Its name in `OPTIMIZERS`, from that name, a class or an instance. One that is not known counts as AdamW."""
    if isinstance(optimizer, str) and (name := optimizer.strip().lower()) in OPTIMIZERS:
        return name
    kind = optimizer if isinstance(optimizer, type) else type(optimizer)
    if not issubclass(kind, torch.optim.Optimizer):
        raise InputError(
            f"optimizer must be an optimizer's class, or one of {', '.join(OPTIMIZERS)}, not {optimizer!r}."
        )
    name = stock_class(kind).__name__.lower()
    if "8bit" in name or getattr(getattr(optimizer, "args", None), "optim_bits", None) == 8:
        return "adamw-8bit"
    return name if name in OPTIMIZERS else "adamw"


def _is_of_bitsandbytes(optimizer: object) -> bool:
    return package_of(stock_class(type(optimizer))) == "bitsandbytes"


def prepare_for_step(optimizer: Any) -> None:
    """In its first, bitsandbytes would go through its groups twice more."""
    if _is_of_bitsandbytes(optimizer):
        if optimizer.args.max_unorm:
            raise InputError(
                f"bitsandbytes' {type(optimizer).__name__} scales each update by a whole tensor's norm, and this rank "
                "may have a part of it. Use an elementwise optimizer such as AdamW8bit."
            )
        optimizer.initialized = True


@contextlib.contextmanager
def with_settings_of(optimizer: Any, stand_in: torch.Tensor, parameters: Sequence[torch.Tensor]) -> Iterator[None]:
    """bitsandbytes finds a parameter's own settings by its `id`. A `Trainer` keeps embeddings in 32 bits that way."""
    if not _is_of_bitsandbytes(optimizer):
        yield
        return
    manager, ids = optimizer.mng, set(map(id, parameters))
    by_module = (own for module, name, own in manager.module_weight_config_triple if id(getattr(module, name)) in ids)
    given = [*by_module, *(manager.pid2config[each] for each in ids & manager.pid2config.keys())]
    manager.pid2config[id(stand_in)] = {key: setting for own in given for key, setting in own.items()}
    try:
        yield
    finally:
        del manager.pid2config[id(stand_in)]


def unpacked(state: State) -> State:
    """With each moment in float32, on the host, and without its scales."""
    state = _unstacked(state)
    found = {key: entry for key, entry in state.items() if not key.startswith(("qmap", "absmax"))}
    for key, entry in found.items():
        if (table := state.get(key.replace("state", "qmap"))) is not None and key.startswith("state"):
            scales = state[key.replace("state", "absmax")].cpu().repeat_interleave(_BLOCK)
            found[key] = table.cpu()[entry.cpu().int()] * scales[: entry.numel()].view(entry.shape)
        elif isinstance(entry, torch.Tensor) and entry.ndim:
            found[key] = (entry.dequantize() if hasattr(entry, "codes") else entry).to("cpu", torch.float32)
    return found


def _unstacked(state: State) -> State:
    """bitsandbytes' AdEMAMix stacks two moments. These are views of each, with its scales."""
    if "state2" not in state or state["state1"].ndim == state["state2"].ndim:
        return state
    stacked = {key: entry for key, entry in state.items() if key in ("state1", "absmax1", "qmap1")}
    parts = {f"{key}_{at}": entry if key == "qmap1" else entry[at] for key, entry in stacked.items() for at in (0, 1)}
    return {key: entry for key, entry in state.items() if key not in stacked} | parts


def packed(optimizer: Any, place: tuple[int, int], stand_in: torch.Tensor, saved: Mapping[str, Any]) -> State:
    """The inverse of `unpacked`, for the parameter at that `place` in the optimizer's groups."""
    tensors = {key: entry.to(stand_in.device) for key, entry in saved.items() if torch.is_tensor(entry) and entry.ndim}
    if _is_of_bitsandbytes(optimizer):
        optimizer.init_state(optimizer.param_groups[place[0]], stand_in, *place)
        state = optimizer.state.pop(stand_in)
    else:
        state = {key: optimizer._new_buffer(stand_in, signed=key == "exp_avg") for key in tensors if "exp_avg" in key}
    parts = _unstacked(state)
    for key in parts.keys() & tensors.keys():
        if (moment := parts[key]).dtype == torch.uint8:
            _quantise(tensors[key], parts[key.replace("state", "qmap")], moment, parts[key.replace("state", "absmax")])
        elif hasattr(moment, "qmap"):
            _quantise(tensors[key], moment.qmap, moment.codes, moment.scale, moment.block_size)
        else:
            moment.copy_(tensors[key])
    others = {key: entry for key, entry in {**saved, **tensors}.items() if key not in parts}
    return {**others, **state, "step": saved["step"]}


def _quantise(
    values: torch.Tensor, table: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor, block: int = _BLOCK
) -> None:
    """Blocks that are those of the save get their codes back. The table ends short of -1, so two scales are tried."""
    blocks = functional.pad(values.flatten(), [0, -values.numel() % block]).view(-1, block)
    largest, between = blocks.abs().amax(1, keepdim=True), (table[1:] + table[:-1]) / 2

    def nearest(scale: torch.Tensor) -> torch.Tensor:
        return torch.bucketize(blocks / scale.clamp(min=1e-38), between, out_int32=True)

    tried = largest, largest / (table[0].abs() or 1)
    errors = [(table[nearest(scale)] * scale - blocks).abs().sum(1, keepdim=True) for scale in tried]
    best = torch.where(errors[0] <= errors[1], *tried)
    found = nearest(best).flatten()[: values.numel()]
    codes.copy_((found[::2] << 4 | found[1::2] if len(table) == 16 else found).view(codes.shape))
    scales.copy_(best.flatten())
