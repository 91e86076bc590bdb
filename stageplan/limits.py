"""Limits far above real use. Past them stageplan refuses, where it would otherwise run out of time or memory."""

import os
from pathlib import Path

MOST_DEVICES = 2**20
MOST_MICROBATCHES = 2**14
MOST_ROWS = 2**24
"""In a whole batch."""
MOST_ROW_TOKENS = 2**20
"""On the command line."""
MOST_LAYERS = 10_000
MOST_EXPERTS_OR_LABELS = 2**20
"""These two are for a Hugging Face config, and are checked before transformers reads it."""
MOST_MODULES = 200_000
MOST_TRACED_CALLS = 100_000
"""A longer loop becomes an eager region."""
MOST_REHEARSED_CALLS = 1_000_000
"""In one run of an eager region, with its backward."""
MOST_OPERATORS = 200_000
"""With the copies of layers that were traced once."""
MOST_WATCHED_ITEMS = 10_000
"""A longer list or dict is taken for data, and a change within it is not noticed."""
MOST_COMPARED_BYTES = 2**20
"""A larger tensor that the model holds is not summed up at each call."""
MOST_TAIL_BYTES = 2**32
"""Of the part of a loss that runs on the whole batch. With a larger one, a step has only one microbatch."""
MOST_CLUSTER_FILE_BYTES = 2**20
MOST_CONFIG_FILE_BYTES = 2**24
MOST_PLAN_FILE_BYTES = 2**28


def read_within(path: str | os.PathLike[str], most_bytes: int) -> bytes:
    with Path(path).expanduser().open("rb") as file:
        contents = file.read(most_bytes + 1)
    if len(contents) > most_bytes:
        raise OSError(f"it is larger than the limit of {most_bytes // 2**20} MiB")
    return contents
