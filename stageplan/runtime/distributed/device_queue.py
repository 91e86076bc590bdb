"""How far a device has come. Its host runs ahead of it, so where the host is says little about a stall."""

import collections
import time

import torch


class DeviceQueue:
    """The host adds marks, and the watching thread asks about them. Neither waits for the device."""

    def __init__(self, device: torch.device) -> None:
        self._module = torch.get_device_module(device)
        self._stream = self._module.current_stream()
        self._marks: collections.deque[tuple[str, torch.cuda.Event]] = collections.deque()
        self._passed: tuple[str, float] | None = None

    def mark(self, place: str) -> None:
        self._stream, event = self._module.current_stream(), self._module.Event()
        event.record()
        self._marks.append((place, event))

    def working_since(self) -> tuple[str, float] | None:
        """The last place that the device has passed, and when that was first seen. None if it has nothing to do."""
        while self._marks and self._marks[0][1].query():
            self._passed = self._marks.popleft()[0], time.monotonic()
        return None if self._stream.query() else self._passed
