"""Reads the flags that are more than a number or a name."""

import enum
import os
from collections.abc import Sequence
from pathlib import Path

from stageplan.cluster.cluster import Cluster, preset_names
from stageplan.errors import InputError


class Dtype(str, enum.Enum):
    bfloat16 = "bfloat16"
    float16 = "float16"
    float32 = "float32"


def items(text: str) -> list[str]:
    return text.replace(",", " ").split()


def widths(flag: str, text: str | None) -> int | list[int] | None:
    if text is None:
        return None
    if not items(text) or not all(item.isdecimal() for item in items(text)):
        raise InputError(f"{flag} takes a number, or one for each submesh with commas between, not {text!r}.")
    numbers = list(map(int, items(text)))
    return numbers if numbers[1:] else numbers[0]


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
