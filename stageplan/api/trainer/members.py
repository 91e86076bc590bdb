"""A first guess at what a trainer's method uses of it, which mostly spares a second capture."""

import inspect

from stageplan.capture.state.code import with_inner

_REFUSED_IN_A_CAPTURE = ("log",)


def names_used(kind: type, method: str) -> set[str]:
    """All the names in the method, and in the methods that it names."""
    pending, found = [method], set[str]()
    while pending:
        if (name := pending.pop()) in found or not is_watched(name):
            continue
        found.add(name)
        for member in (vars(owner)[name] for owner in kind.__mro__ if name in vars(owner)):
            code = getattr(inspect.unwrap(getattr(member, "fget", member)), "__code__", None)
            named = [each for inner in with_inner(code) for each in inner.co_names] if code else []
            pending += named
            if name not in named:  # it does not call the one that it overrides
                break
    return found


def is_watched(name: str) -> bool:
    return not name.startswith("__") and name not in _REFUSED_IN_A_CAPTURE
