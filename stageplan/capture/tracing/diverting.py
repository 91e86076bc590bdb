"""Diverts all calls of a Python function for a while, whether it is reached by its name, a table or a decorator."""

import contextlib
import types
from collections.abc import Callable, Iterator
from typing import Any

_DIVERTED = """
def outer({cells}):
    def diverted(*args, **kwargs):
        cells, stub = [{cells}] if args is None else None, ...
        return stub(*args, **kwargs)
    return diverted
"""
"""A function's new code must have as many free variables as its own."""


def function_running(frame: types.FrameType) -> types.FunctionType | None:
    """If it is defined at the top of its module."""
    function = frame.f_globals.get(frame.f_code.co_name)
    while function is not None and getattr(function, "__code__", None) is not frame.f_code:
        function = getattr(function, "__wrapped__", None)
    return function if isinstance(function, types.FunctionType) and not function.__closure__ else None


@contextlib.contextmanager
def diverting(function: Any, stub_for: Callable[[Callable[..., Any]], Callable[..., Any]]) -> Iterator[None]:
    """`stub_for` is given a copy of the function, and returns what to call in its place."""
    code, names = function.__code__, dict[str, Any]()
    copy = types.FunctionType(
        code, function.__globals__, function.__name__, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    stub, cells = stub_for(copy), [f"cell{at}" for at in range(len(code.co_freevars))]
    exec(compile(_DIVERTED.format(cells=", ".join(cells)), __file__, "exec"), names)
    diverted = names["outer"](*cells).__code__
    function.__code__ = diverted.replace(co_consts=tuple(stub if each is ... else each for each in diverted.co_consts))
    try:
        yield
    finally:
        function.__code__ = code
