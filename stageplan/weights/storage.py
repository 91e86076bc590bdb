"""torch's checkpoint files, read without trusting them: no code of theirs runs, and damage is found."""

import io
import pickle
import re
import warnings
import zipfile
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.tensor import DTensor

from stageplan.capture.state.reads import checksum as tensor_checksum
from stageplan.errors import InputError
from stageplan.files import cause_of
from stageplan.torch_internals import CHECKPOINT_RECORDS, is_registered, local, pytree

METADATA = ".metadata"
_DATA_FILE = re.compile(r"__\d+_\d+\.distcp")
_READ_BYTES = 2**24


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "pathlib" and name == "PosixPath":
            return PurePosixPath
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if is_dtype or name in CHECKPOINT_RECORDS.get(module, ()):
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"it refers to {module}.{name}, which is no part of a checkpoint, and was not run")


def read_metadata(folder: Path) -> Metadata:
    try:
        metadata = _MetadataUnpickler(io.BytesIO((folder / METADATA).read_bytes())).load()
        if not all(_DATA_FILE.fullmatch(item.relative_path) for item in metadata.storage_data.values()):
            raise pickle.UnpicklingError("it names a file that is no part of a checkpoint")
    except Exception as error:  # a damaged file can make an unpickler raise nearly anything
        raise InputError(f"Cannot read {folder / METADATA}: {error}") from error
    return metadata


class _Reader(dcp.FileSystemReader):
    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return read_metadata(Path(self.path))


class _Writer(dcp.FileSystemWriter):
    def write_data(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().write_data(*args, **kwargs)
        except RuntimeError as error:  # after a failed write, `torch.save` fails again to close its archive
            raise error.__context__ or error from None


def write_tensors(tensors: dict[str, torch.Tensor], folder: Path, group: dist.ProcessGroup) -> None:
    """For tensors on the host this may run on any thread: it touches neither a device nor the warnings' filters."""
    ahead: dict[str, Any] = {"per_thread_copy_ahead": 0} if all(each.is_cpu for each in tensors.values()) else {}
    try:
        _transfer(dcp.save, tensors, storage_writer=_Writer(folder, **ahead), process_group=group)
    finally:
        if not is_registered(group):  # torch then has each rank write as if it were the only one
            raise InputError(
                "the process group was destroyed before the save had ended. Wait for the future's result(), or call "
                "parallel.close(), before destroy_process_group."
            )


def read_tensors(tensors: dict[str, torch.Tensor], folder: Path, group: dist.ProcessGroup) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*TypedStorage")
        _transfer(dcp.load, tensors, storage_reader=_Reader(folder), process_group=group)


def _transfer(function: Any, tensors: dict[str, torch.Tensor], **options: object) -> None:
    try:
        function(tensors, **options)
    except CheckpointException as error:  # it is no `Exception`
        rank, (cause, _) = min(error.failures.items())
        raise InputError(f"on rank {rank}, {cause_of(cause)}") from error


def checksum(path: Path) -> str:
    """The file's CRC-32."""
    number = 0
    with path.open("rb") as file:
        while chunk := file.read(_READ_BYTES):
            number = zlib.crc32(chunk, number)
    return f"{number:08x}"


def tensor_checksums(tree: object) -> dict[str, int]:
    """By path. Unlike the bytes of `torch.save`, they do not depend on a rank's device."""
    checksums = {}
    for path, leaf in pytree.tree_leaves_with_path(tree):
        if isinstance(leaf, torch.Tensor):
            values = local(leaf) if isinstance(leaf, DTensor) else leaf
            checksums[pytree.keystr(path)] = tensor_checksum(values.detach().cpu().to_dense())
    return checksums


def check_files(folder: Path, checksums: Mapping[str, str]) -> None:
    for name, expected in checksums.items():
        if not (folder / name).is_file():
            raise InputError(f"{folder / name} is missing. Copy the checkpoint again, or load an earlier one.")
        if checksum(folder / name) != expected:
            raise damaged(folder / name)


def check_archives(path: Path, spans: Iterable[tuple[int, int]]) -> None:
    """For a file without a checksum. What `torch.save` wrote into it are zip archives, which have their own."""
    with path.open("rb") as file:
        for offset, length in spans:
            file.seek(offset)
            try:
                archive = zipfile.ZipFile(io.BytesIO(file.read(length)))
                has_checksums = any(member.CRC for member in archive.infolist())  # torch can be told to skip them
                is_damaged = has_checksums and archive.testzip() is not None
            except Exception as error:
                raise damaged(path) from error
            if is_damaged:
                raise damaged(path)


def damaged(path: Path) -> InputError:
    return InputError(
        f"{path} is damaged: it does not match its checksum. Copy the checkpoint again, or load an earlier one."
    )
