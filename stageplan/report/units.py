"""Numbers as people read them."""

import math
from collections.abc import Sequence


def format_bytes(count: float, round_up: bool = False) -> str:
    power = min(int(math.log2(max(count, 1))) // 10, 4)
    amount = count / 1024**power
    digits = 0 if power == 0 or amount >= 100 else 1 if amount >= 10 else 2
    if round_up:
        amount = math.ceil(amount * 10**digits) / 10**digits
    return f"{amount:.{digits}f} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def format_seconds(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    amount = seconds * scale
    return f"{amount:.{0 if amount >= 100 else 1 if amount >= 10 else 2}f} {unit}"


def format_count(count: int) -> str:
    for scale, unit in ((10**12, "T"), (10**9, "B"), (10**6, "M"), (10**3, "K")):
        if count >= scale:
            return f"{count / scale:.3g}{unit}"
    return str(count)


def format_amount(amount: float) -> str:
    """Hours or money."""
    return f"{amount:,.0f}" if amount >= 100 else f"{amount:.3g}"


def numbered(noun: str, numbers: Sequence[int]) -> str:
    """As in "stage 0" and "stages 0, 3"."""
    return f"{noun}{'s' if len(numbers) > 1 else ''} {', '.join(map(str, numbers))}"
