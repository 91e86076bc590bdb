"""A folder of plans, each under a hash of everything that its search depended on."""

import hashlib
import os
import warnings
from pathlib import Path

from stageplan.errors import InputError
from stageplan.plan.plan import FORMAT_VERSION, Plan
from stageplan.version import __version__


class CacheEntry:
    def __init__(self, folder: str | os.PathLike[str] | None, *key: object) -> None:
        """Without a folder it keeps nothing. Each part of the key has a `repr` that says all about it."""
        name = hashlib.sha256(repr((FORMAT_VERSION, __version__, key)).encode()).hexdigest()[:32] + ".json"
        self._path = None if folder is None else Path(folder).expanduser() / name

    def read(self) -> Plan | None:
        """The plan, or None if there is none or its file is damaged."""
        try:
            return Plan.load(self._path) if self._path else None
        except InputError:
            return None

    def write(self, plan: Plan) -> None:
        """Store the plan, if it is proven best. A cache that cannot be written is no reason to lose a search."""
        if not self._path or not plan.proven_best:
            return
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            plan.save(self._path)
        except (OSError, InputError) as error:
            warnings.warn(f"The plan was not cached: {error}", stacklevel=3)
