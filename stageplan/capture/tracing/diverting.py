"""Diverts all calls of a Python function for a while, whether it is reached by its name, a table or a decorator."""

import contextlib
import types
from collections.abc import Callable, Iterator
from typing import Any


def _diverted(*args: Any, **kwargs: Any) -> Any:
    stub: Any = ...
    return stub(*args, **kwargs)


def function_running(frame: types.FrameType) -> types.FunctionType | None:
    """If it is defined at the top of its module."""
    function = frame.f_globals.get(frame.f_code.co_name)
    while function is not None and getattr(function, "__code__", None) is not frame.f_code:
        function = getattr(function, "__wrapped__", None)
    return function if isinstance(function, types.FunctionType) and not function.__closure__ else None


@contextlib.contextmanager
def diverting(function: Any, stub_for: Callable[[Callable[..., Any]], Callable[..., Any]]) -> Iterator[None]:
    """`stub_for` is given a copy of the function, and returns what to call in its place."""
    code = function.__code__
    copy = types.FunctionType(code, function.__globals__, function.__name__, function.__defaults__)
    copy.__kwdefaults__ = function.__kwdefaults__
    stub = stub_for(copy)
    constants = tuple(stub if each is ... else each for each in _diverted.__code__.co_consts)
    function.__code__ = _diverted.__code__.replace(co_consts=constants)
    try:
        yield
    finally:
        function.__code__ = code
