"""Remembers what a method has returned, for as long as its instance lives."""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any, TypeVar, cast

Method = TypeVar("Method", bound=Callable[..., Any])


def cached_method(method: Method) -> Method:
    """`functools.cache` on the method itself would keep every instance alive."""
    return cast(Method, functools.cached_property(lambda self: functools.cache(MethodType(method, self))))
