"""Remembers results, for as long as their owner lives."""

import functools
from collections.abc import Callable, Hashable
from types import MethodType
from typing import Any, TypeVar, cast

T = TypeVar("T")
Method = TypeVar("Method", bound=Callable[..., Any])


def cached_method(method: Method) -> Method:
    """`functools.cache` on the method itself would keep every instance alive."""
    return cast(Method, functools.cached_property(lambda self: functools.cache(MethodType(method, self))))


class RecentResults:
    """Those of the keys that were used last."""

    def __init__(self, most: int) -> None:
        self._most = most
        self.by_key: dict[Hashable, Any] = {}
        """The latest is at the end."""

    def get(self, key: Hashable, compute: Callable[[], T]) -> T:
        result = self.by_key[key] = self.by_key.pop(key) if key in self.by_key else compute()
        if len(self.by_key) > self._most:
            del self.by_key[next(iter(self.by_key))]
        return result
