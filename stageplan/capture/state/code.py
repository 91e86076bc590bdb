"""Whose a function or a class is, and which names its code has in it."""

import dis
import functools
import os
import sys
import sysconfig
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from stageplan.modules import package_of

_INSTALLED = (*map(sysconfig.get_path, ("stdlib", "purelib", "platlib")), f"{torch.__path__[0]}{os.sep}", "<frozen")
_FOLDERS_OF_PACKAGES = frozenset({"site-packages", "dist-packages"})
"""An environment may see several, such as the user's, the system's or another environment's."""


def is_infrastructure(definition: Any) -> bool:
    """torch's and Python's own code names no attribute of the user's."""
    return (package := package_of(definition)) in ("torch", "stageplan") or package in sys.stdlib_module_names


@functools.lru_cache(4096)
def is_users(filename: str | None) -> bool:
    if filename is None or filename.startswith(_INSTALLED):
        return False
    return _FOLDERS_OF_PACKAGES.isdisjoint(Path(filename).parts)


def with_inner(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from with_inner(constant)


def names_in(code: types.CodeType) -> list[str]:
    """Strings count too, for `getattr`."""
    return [name for each in with_inner(code) for name in (*each.co_names, *each.co_consts) if isinstance(name, str)]


@functools.lru_cache(256)
def instructions_of(code: types.CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


@functools.lru_cache(4096)
def arguments_of(code: types.CodeType, *instruction_names: str) -> tuple[str, ...]:
    instructions = (instruction for each in with_inner(code) for instruction in dis.get_instructions(each))
    return tuple(dict.fromkeys(each.argval for each in instructions if each.opname in instruction_names))
