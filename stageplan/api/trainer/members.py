"""What a trainer's methods read of it. A graph that was captured from them holds only while that stays the same."""

from collections.abc import Iterable
from types import FunctionType

from stageplan.capture.reads import with_inner

_REFUSED_IN_A_CAPTURE = ("log",)


def members_used(kind: type, names: Iterable[str]) -> tuple[list[str], dict[str, object]]:
    """All the names in those methods and in those that they name, and the members of the classes among them."""
    pending, seen, strings, members = list(names), dict[str, None](), dict[str, None](), dict[str, object]()
    while pending:
        if (name := pending.pop()) in seen or name.startswith("__") or name in _REFUSED_IN_A_CAPTURE:
            continue
        seen[name] = None
        for owner in (owner for owner in kind.__mro__ if name in vars(owner)):
            member = members[f"{owner.__module__}.{owner.__qualname__}.{name}"] = vars(owner)[name]
            function = getattr(member, "fget", getattr(member, "__func__", member))
            while hasattr(function, "__wrapped__"):
                function = function.__wrapped__
            codes = list(with_inner(function.__code__)) if isinstance(function, FunctionType) else []
            named = [each for code in codes for each in code.co_names]
            strings.update({each: None for code in codes for each in code.co_consts if isinstance(each, str)})
            pending += named
            if name not in named:  # it does not call the one that it overrides
                break
    return [name for name in {**seen, **strings} if name.isidentifier()], members
