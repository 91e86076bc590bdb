"""Puts things of ours into the user's model, for code that holds the model itself, as a trainer does."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from stageplan.capture.state.refs import Ref, key_ref


class _Route(NamedTuple):
    ref: Ref
    own: Any
    ours: Any

    @property
    def stands(self) -> bool:
        return self.ref.get() is self.ours


class Routes:
    """They are lifted while stageplan itself runs, so a trace finds the model as the user has made it."""

    def __init__(self) -> None:
        self._routes: dict[int, _Route] = {}

    @contextlib.contextmanager
    def having(self, table: dict[str, Any], key: str, item: Any) -> Iterator[None]:
        """The table has a module's attributes, or its parameters."""
        ref = key_ref(table, key)
        self._routes[id(ref)] = route = _Route(ref, ref.get(), item)
        ref.put(item)
        try:
            yield
        finally:
            del self._routes[id(ref)]
            if route.stands:
                ref.put(route.own)

    @contextlib.contextmanager
    def lifted(self) -> Iterator[None]:
        standing = [route for route in self._routes.values() if route.stands]
        for route in standing:
            route.ref.put(route.own)
        try:
            yield
        finally:
            for route in standing:
                route.ref.put(route.ours)
