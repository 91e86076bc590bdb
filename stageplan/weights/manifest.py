"""`checkpoint.json`: which save in a checkpoint's folder is complete, and what its files should hold."""

import json
import re
import zlib
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from stageplan.errors import InputError, name_fields
from stageplan.weights.storage import damaged

WHOLE, WITHOUT_FROZEN = 2, 3
"""Format 3 differs only in leaving out the frozen parameters. A whole checkpoint stays one that older releases read."""
FORMAT_VERSION = WITHOUT_FROZEN
MANIFEST = "checkpoint.json"
SAVE = re.compile(r"save-[0-9a-f]{32}")


class Manifest(BaseModel):
    model_config = ConfigDict(strict=True)

    format_version: int
    save: Annotated[str, Field(pattern=f"^{SAVE.pattern}$")]
    seed: int
    steps: int
    files: dict[Annotated[str, Field(pattern=r"^[\w.]+$")], str] = {}
    """The checksum of each file of the save. Format 1 has none."""

    @property
    def has_frozen(self) -> bool:
        return self.format_version != WITHOUT_FROZEN

    def to_bytes(self) -> bytes:
        return json.dumps({**self.model_dump(), "checksum": self._checksum()}, indent=1).encode()

    def _checksum(self) -> str:
        return f"{zlib.crc32(json.dumps(self.model_dump(), sort_keys=True).encode()):08x}"

    @classmethod
    def load(cls, folder: Path) -> "Manifest":
        path = folder / MANIFEST
        if not folder.is_dir():
            raise InputError(f"There is no folder {folder}, so it holds no complete checkpoint.")
        if not path.is_file():
            raise InputError(
                f"{folder} holds no complete checkpoint: it has no {MANIFEST}. A save may have been cut short."
            )
        try:
            fields = json.loads(path.read_bytes())
            if fields["format_version"] > FORMAT_VERSION:
                raise InputError(
                    f"The checkpoint {folder} has format_version {fields['format_version']}, which is newer than this "
                    f"release of stageplan reads ({FORMAT_VERSION}). Upgrade stageplan."
                )
            manifest = cls.model_validate(fields)
        except (ValueError, KeyError, TypeError) as error:
            cause = name_fields(error) if isinstance(error, ValidationError) else f"{type(error).__name__}: {error}"
            raise InputError(f"{path} is damaged: {cause}") from error
        if manifest.format_version > 1 and fields.get("checksum") != manifest._checksum():
            raise damaged(path)
        return manifest
