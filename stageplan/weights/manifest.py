"""`checkpoint.json`: which save in a checkpoint's folder is complete, and what its files should hold."""

import json
import re
import zlib
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from stageplan.errors import InputError, described, name_fields
from stageplan.weights.storage import damaged

FORMAT_VERSION = 4
"""Format 2 added the checksums and modules' extra state, 3 meant a save without frozen parameters, and 4 says which it
is in `has_frozen`."""
MANIFEST = "checkpoint.json"
SAVE = re.compile(r"save-[0-9a-f]{32}")


class Manifest(BaseModel):
    model_config = ConfigDict(strict=True)

    save: Annotated[str, Field(pattern=f"^{SAVE.pattern}$")]
    seed: int
    steps: int
    files: dict[Annotated[str, Field(pattern=r"^[\w.]+$")], str] = {}
    """The checksum of each file of the save."""
    has_frozen: bool
    """Whether the save holds the frozen parameters too."""

    def to_bytes(self) -> bytes:
        fields = {"format_version": FORMAT_VERSION, **self.model_dump()}
        return json.dumps({**fields, "checksum": _checksum(fields)}, indent=1).encode()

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
            version = fields["format_version"]
            if version > FORMAT_VERSION:
                raise InputError(
                    f"The checkpoint {folder} has format_version {version}, which is newer than this "
                    f"release of stageplan reads ({FORMAT_VERSION}). Upgrade stageplan."
                )
            # Of the earlier formats, just the third leaves the frozen parameters out.
            manifest = cls.model_validate(fields | {"has_frozen": version < 3} if version < 4 else fields)
        except (ValueError, KeyError, TypeError) as error:
            cause = name_fields(error) if isinstance(error, ValidationError) else described(error)
            raise InputError(f"{path} is damaged: {cause}") from error
        stated = fields.pop("checksum", None)
        if (stated or version != 1) and stated != _checksum(fields):  # format 1 has none
            raise damaged(path)
        return manifest


def _checksum(fields: dict[str, object]) -> str:
    return f"{zlib.crc32(json.dumps(fields, sort_keys=True).encode()):08x}"
