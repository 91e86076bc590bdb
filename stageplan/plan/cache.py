"""A folder of plans, each under a hash of everything that its search depended on."""

import hashlib
import os
import warnings
from pathlib import Path

from stageplan.cluster.cluster import Cluster
from stageplan.errors import InputError
from stageplan.plan.layout import Layout
from stageplan.plan.plan import FORMAT_VERSION, Plan, Subject
from stageplan.version import __version__


class CacheEntry:
    def __init__(
        self,
        folder: str | os.PathLike[str] | None,
        subject: Subject,
        cluster: Cluster,
        layout: Layout,
        stored_as: object,
        trials: int,
    ) -> None:
        """Without a folder it keeps nothing. How parameters are `stored_as` changes their cost, not the graph."""
        parts = (
            FORMAT_VERSION,
            __version__,
            subject.model_dump_json(),
            cluster.model_dump_json(),
            layout,
            stored_as,
            trials,
        )
        name = f"{hashlib.sha256(repr(parts).encode()).hexdigest()[:32]}.json"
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
