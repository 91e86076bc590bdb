"""Writes a small file so that a failure, such as a full disk, leaves the earlier one as it was."""

import contextlib
import errno
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from stageplan.errors import InputError, described


def write_text(path: str | os.PathLike[str], text: str, what: str) -> None:
    """A reader sees the old file or the new one, never a part. `what` names it in an error."""
    target = Path(path).expanduser().resolve()
    staging = target.with_name(f".{target.name}.{uuid.uuid4().hex}")
    with failing_to(f"write {what} {path}", OSError):
        if target.exists() and not target.is_file():  # a device or a pipe must not be replaced
            target.write_text(text, "utf-8")
            return
        try:
            write_durably(staging, text.encode())
            if target.exists():
                shutil.copymode(target, staging)
            staging.replace(target)
        finally:
            staging.unlink(missing_ok=True)


def write_durably(path: Path, contents: bytes) -> None:
    with path.open("wb") as file:
        file.write(contents)
        file.flush()
        os.fsync(file.fileno())


def cause_of(error: BaseException) -> str:
    """Of a failure to read or write. safetensors tells of a full disk in an error of its own."""
    said = (error.strerror or str(error)) if isinstance(error, OSError) else described(error)
    is_full = any(os.strerror(number) in said for number in (errno.ENOSPC, errno.EDQUOT))
    return f"the disk is full ({said}). Free some space, or write elsewhere." if is_full else said


@contextlib.contextmanager
def failing_to(what: str, *kinds: type[Exception]) -> Iterator[None]:
    """Turns errors of these kinds into one that says what could not be done, and why."""
    try:
        yield
    except kinds as error:
        raise InputError(f"Cannot {what}: {error if isinstance(error, InputError) else cause_of(error)}") from error
