"""Notices that an attribute or a key is looked up, whatever is then done with it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from stageplan.capture.state.refs import ABSENT


class _SpyKey(str):
    """A dict that has it for a key must compare it with the name that is looked up."""

    on_lookup: Callable[[], object]
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        if is_equal := str.__eq__(self, other) is True:
            self.on_lookup()
        return is_equal


@contextlib.contextmanager
def spying(table: dict[Any, Any], name: str, on_lookup: Callable[[], object], stand_in: object) -> Iterator[None]:
    """The table has `stand_in` under that name meanwhile, also if it had nothing there."""
    entries = (entry for entry in table.items() if isinstance(entry[0], str) and str.__eq__(entry[0], name))
    key, item = next(entries, (name, ABSENT))
    spy = _SpyKey(name)
    spy.on_lookup = on_lookup
    if item is ABSENT:
        table[key] = item
    _replace_entry(table, key, spy, stand_in)
    try:
        yield
    finally:
        _replace_entry(table, spy, key, item)
        if table.setdefault(key, item) is ABSENT:
            del table[key]


def _replace_entry(table: dict[Any, Any], old_key: str, key: str, item: Any) -> None:
    """In its place in the order. A dict would keep its old key, if that is equal."""
    entries = [(key, item) if each is old_key else (each, own) for each, own in table.items()]
    table.clear()
    table.update(entries)
