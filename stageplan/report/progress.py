"""Says what long work is doing: in a line that changes on the terminal, or in one that stays in a job's log."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.status import Status
from rich.text import Text

_QUIET_SECONDS, _QUIET_SECONDS_IN_A_JOB = 1.0, 3.0


@contextlib.contextmanager
def status(text: str, quiet_seconds: float = _QUIET_SECONDS) -> Iterator[Callable[[str], None]]:
    """Yields a function that changes the text. Nothing shows for quick work, or where stderr is not a terminal."""
    console, started = Console(stderr=True), time.monotonic()
    line, shown_at = Status(Text(text), console=console), started + quiet_seconds

    def report(text: str) -> None:
        nonlocal shown_at
        if time.monotonic() >= shown_at and console.is_terminal:
            shown_at = time.monotonic() + 0.1
            line.update(Text(text))
            line.start()

    report(text)
    try:
        yield report
    finally:
        line.stop()


def announce(text: str) -> None:
    """A line that stays, also in a job's log."""
    Console(stderr=True).print(Text(text), soft_wrap=True)


@contextlib.contextmanager
def announced_if_slow(text: str, is_wanted: bool) -> Iterator[None]:
    """For work that cannot report as it goes. A line that stays does not disturb the user's progress bar."""
    if not is_wanted:
        yield
        return
    timer = threading.Timer(_QUIET_SECONDS_IN_A_JOB, announce, [f"stageplan: {text} ..."])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
