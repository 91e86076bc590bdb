"""A folder of plans and of measured clusters, each under a hash of everything that it depended on."""

import contextlib
import hashlib
import os
import time
import warnings
from pathlib import Path

from stageplan.cluster.cluster import Cluster
from stageplan.errors import InputError
from stageplan.plan.plan import FORMAT_VERSION, Plan
from stageplan.version import __version__

_MEASUREMENTS_HOLD_SECONDS = 7 * 24 * 3600


class CacheEntry:
    def __init__(self, folder: str | os.PathLike[str] | None, *key: object) -> None:
        """Without a folder it keeps nothing. Each part of the key has a `repr` that says all about it."""
        self._path = _path(folder, key, ".json")

    def read(self) -> Plan | None:
        """The plan, or None if there is none or its file is damaged."""
        try:
            return Plan.load(self._path) if self._path else None
        except InputError:
            return None

    def write(self, plan: Plan) -> None:
        """Store the plan, if it is proven best."""
        if self._path and plan.proven_best:
            _store(plan, self._path, "The plan was")


class MeasuredEntry:
    """For a job whose cluster is detected as `base`."""

    def __init__(self, folder: str | os.PathLike[str] | None, base: Cluster) -> None:
        self._path = _path(
            folder, (base.name, base.nodes, base.devices_per_node, round(base.device.memory_gib)), ".toml"
        )

    def read(self) -> Cluster | None:
        """None also if it is old or damaged."""
        with contextlib.suppress(OSError, InputError):
            if self._path and time.time() - self._path.stat().st_mtime < _MEASUREMENTS_HOLD_SECONDS:
                return Cluster.load(self._path)
        return None

    def write(self, measured: Cluster) -> None:
        if self._path:
            _store(measured, self._path, "The measurements were")


def _path(folder: str | os.PathLike[str] | None, key: object, suffix: str) -> Path | None:
    name = hashlib.sha256(repr((FORMAT_VERSION, __version__, key)).encode()).hexdigest()[:32] + suffix
    return None if folder is None else Path(folder).expanduser() / name


def _store(item: Plan | Cluster, path: Path, what: str) -> None:
    """A cache that cannot be written is no reason to lose the work."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        item.save(path)
    except (OSError, InputError) as error:
        warnings.warn(f"{what} not cached: {error}", stacklevel=4)
