"""The flags that several commands share, and the reading of those that are more than a number or a name."""

import contextlib
import enum
import functools
import inspect
import math
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from stageplan.cluster.cluster import Cluster, preset_names
from stageplan.errors import InputError
from stageplan.limits import MOST_ROW_TOKENS, MOST_ROWS
from stageplan.plan.layout import Layout
from stageplan.plan.offload import OFFLOADS
from stageplan.plan.optimizers import OPTIMIZERS
from stageplan.plan.recomputation import recompute_levels
from stageplan.plan.schedule import SCHEDULES

_POWERS = {"K": "e3", "M": "e6", "B": "e9", "G": "e9", "T": "e12"}


class Dtype(str, enum.Enum):
    bfloat16 = "bfloat16"
    float16 = "float16"
    float32 = "float32"


Model = Annotated[
    str,
    Argument(
        help="A Hugging Face name, folder or config.json, or package.module:function that returns (model, inputs).",
    ),
]
Html = Annotated[Path | None, Option(help="Write the report to this file.")]


@dataclass(frozen=True)
class SearchFlags:
    """Those of both `plan` and `tune`."""

    nodes: Annotated[
        str | None,
        Option(metavar="N[,N...]", help="The default is 1, the file's, or the running job's. plan compares several."),
    ] = None
    batch: Annotated[int | None, Option(min=1, max=MOST_ROWS, help="Rows in a whole batch, over all devices.")] = None
    seq_len: Annotated[int | None, Option(min=1, max=MOST_ROW_TOKENS, help="Tokens in a row.")] = None
    output: Annotated[Path | None, Option("--output", "-o", help="Save the plan to this file.")] = None
    html: Html = None
    devices_per_node: Annotated[
        int | None, Option(help="The default is the preset's, the file's, or the running job's.")
    ] = None
    memory_gib: Annotated[float | None, Option(help="Of one device.")] = None
    inter_node_gbit: Annotated[float | None, Option(help="The network's rate, for one node.")] = None
    dtype: Annotated[
        Dtype | None, Option(case_sensitive=False, help="To compute in. The default is bfloat16 on GPUs.")
    ] = None
    compile: Annotated[bool, Option("--compile", help="Plan for torch.compile.")] = False
    lora: Annotated[
        int | None, Option(min=1, max=2**16, metavar="RANK", help="Plan for LoRA on all linear layers.")
    ] = None
    quantize: Annotated[str | None, Option(metavar="nf4", help="With --lora, plan for a base of 4 bits.")] = None
    optimizer: Annotated[str | None, Option(help=f"Leave room for one of {', '.join(OPTIMIZERS)}.")] = None
    time_limit: Annotated[float | None, Option(min=0, help="Seconds, after which the best so far will do.")] = None
    cache: Annotated[Path | None, Option(help="A folder of earlier plans.")] = None
    pp: Annotated[int | None, Option(help="Pin the number of submeshes.")] = None
    dp: Annotated[str | None, Option(metavar="N[,N...]", help="Pin the data axis, or each submesh's.")] = None
    cp: Annotated[int | None, Option(help="Pin how many ranks share the positions of a row.")] = None
    ep: Annotated[int | None, Option(help="Pin among how many ranks a layer's experts are divided.")] = None
    tp: Annotated[str | None, Option(metavar="N[,N...]", help="Pin the model axis, or each submesh's.")] = None
    microbatches: Annotated[int | None, Option(help="Pin their count in a step.")] = None
    schedule: Annotated[str | None, Option(help=f"Pin one of {', '.join(SCHEDULES)}.")] = None
    chunks: Annotated[int | None, Option(help="Pin the stages on each submesh.")] = None
    zero: Annotated[int | None, Option(help="Pin the ZeRO level, 0 to 3.")] = None
    shard_group: Annotated[int | None, Option(help="Pin how many data-axis ranks share one copy.")] = None
    recompute: Annotated[str | None, Option(help=f"Pin one of {', '.join(recompute_levels())}.")] = None
    offload: Annotated[str | None, Option(help=f"Pin what rests on the host: {', '.join(OFFLOADS)}.")] = None
    cuts: Annotated[str | None, Option(metavar="NAME[,NAME...]", help="Pin the modules that begin stages.")] = None
    shard: Annotated[
        list[str] | None, Option(metavar="PATTERN=DIM", help="Pin a split dimension, or none. May be repeated.")
    ] = None
    split_weights: Annotated[bool, Option("--split-weights", help="Split weights as Megatron does.")] = False


def with_search_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer the fields of `SearchFlags` in place of the command's first parameter, which gets them."""
    _, *own = inspect.signature(command).parameters.values()
    shared = inspect.signature(SearchFlags).parameters

    @functools.wraps(command)
    def run(**given: Any) -> None:
        command(SearchFlags(**{name: given.pop(name) for name in shared}), **given)

    run.__signature__ = inspect.Signature([*own, *shared.values()])  # type: ignore[attr-defined]
    return run


def layout(given: SearchFlags) -> Layout:
    return Layout(
        pp=given.pp,
        dp=widths("--dp", given.dp),
        tp=widths("--tp", given.tp),
        cp=given.cp,
        ep=given.ep,
        microbatches=given.microbatches,
        schedule=given.schedule and given.schedule.lower(),
        chunks=given.chunks,
        zero=given.zero,
        shard_group=given.shard_group,
        recompute=given.recompute and given.recompute.lower(),
        offload=given.offload and given.offload.lower(),
        cuts=None if given.cuts is None else items(given.cuts),
        shard=dimensions(given.shard) if given.shard else None,
        split_weights=given.split_weights,
    )


def items(text: str) -> list[str]:
    return text.replace(",", " ").split()


def widths(flag: str, text: str | None) -> int | list[int] | None:
    if text is None:
        return None
    if not items(text) or not all(item.isdecimal() for item in items(text)):
        raise InputError(f"{flag} takes a number, or one for each submesh with commas between, not {text!r}.")
    numbers = list(map(int, items(text)))
    return numbers if numbers[1:] else numbers[0]


def node_counts(text: str | None) -> list[int | None]:
    if text is None:
        return [None]
    if not items(text) or not all(item.isdecimal() for item in items(text)):
        raise InputError(f"--nodes takes a number, or several with commas between, not {text!r}.")
    return [*sorted(set(map(int, items(text))))]


def tokens(text: str | None) -> float | None:
    if text is None:
        return None
    number = re.sub(r",(?=\d{3}(?!\d))", "", text.strip().upper())  # a decimal comma stays, and is refused
    with contextlib.suppress(ValueError):
        if 1 <= (count := float(number[:-1] + _POWERS[number[-1:]] if number[-1:] in _POWERS else number)) < math.inf:
            return count
    raise InputError(f"--tokens takes a count, such as 300B, 1.5T or 2e10, not {text!r}.")


def dimensions(pins: Sequence[str]) -> dict[str, int | None]:
    found: dict[str, int | None] = {}
    for pattern, _, dim in (map(str.strip, pin.rpartition("=")) for pin in pins):
        if not pattern or not (dim.lower() == "none" or dim.removeprefix("-").isdecimal()):
            raise InputError("--shard takes a pattern and a dimension, as in '*.q_proj.weight=0' or 'lm_head.*=none'.")
        found[pattern] = None if dim.lower() == "none" else int(dim)
    return found


def cluster(name: str) -> Cluster:
    is_file = name.strip().lower() not in preset_names() and (Path(name).suffix or Path(name).expanduser().exists())
    return Cluster.load(name) if is_file else Cluster.preset(name)


def check_outputs(outputs: Sequence[Path | None], inputs: Sequence[str | Path]) -> None:
    """Before the long work, so that its result is not lost, and no input is written over."""
    taken = [Path(path).expanduser().resolve() for path in inputs]
    for path in filter(None, outputs):
        full = path.expanduser().resolve()
        if full in taken:
            raise InputError(f"{path} is named twice, and would be written over. Choose another name.")
        if full.is_dir() or not full.parent.is_dir() or not os.access(full.parent, os.W_OK):
            raise InputError(f"Cannot write {path}. Name a file in a folder that exists and that you may write to.")
        taken.append(full)
