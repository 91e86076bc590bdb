"""Notes where in the user's Python each operator is made: in which calls, and in which loops (`passes/loop_order`)."""

import dis
import functools
import itertools
import sys
import traceback
from collections.abc import Callable
from types import CodeType, FrameType

from torch import fx, nn

from stageplan.capture.state.code import instructions_of
from stageplan.ir.operator import LOOP, CallSite, CallStep
from stageplan.torch_internals import traced_graph

_CALL_OF_A_MODULE = nn.Module.__call__.__code__
_KEY = "stageplan_site"


class Sites:
    def __init__(self, is_users: Callable[[FrameType], bool]) -> None:
        """Only frames inside the caller's count."""
        self._is_users, self._graph = is_users, traced_graph()
        self._outside = {frame for frame, _ in traceback.walk_stack(sys._getframe())}
        self._calls: dict[FrameType, int] = {}
        self._sites: list[CallSite] = []

    def note_call(self) -> list[fx.Node]:
        """After a call of torch's. Returns the nodes that it has made."""
        new = list(itertools.takewhile(lambda node: _KEY not in node.meta, reversed(self._graph.nodes)))
        if new:
            self._sites.append(self._current())
        for node in new:
            node.meta[_KEY] = len(self._sites) - 1
        return new

    def _current(self) -> CallSite:
        stack = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        steps, call = list[CallStep](), len(self._sites) + 1
        for frame in filter(self._counts, itertools.takewhile(lambda frame: frame not in self._outside, stack)):
            steps.append(CallStep(frame.f_lasti, call))
            steps += _loops_around(frame.f_code, frame.f_lasti)
            call = self._calls.setdefault(frame, -len(self._calls) - 1)
        return tuple(reversed(steps))

    def _counts(self, frame: FrameType) -> bool:
        return frame.f_code is _CALL_OF_A_MODULE or frame.f_code.co_name == "forward" or self._is_users(frame)

    def finish(self) -> None:
        """The frames hold all of the trace's tensors."""
        self._outside, self._calls = set(), {}

    def of(self, node: fx.Node) -> CallSite | None:
        number = node.meta.get(_KEY)
        return None if number is None else self._sites[number]


@functools.lru_cache(4096)
def _loops_around(code: CodeType, offset: int) -> tuple[CallStep, ...]:
    """Innermost first. A loop is what a backward jump spans."""
    jumps = (each for each in instructions_of(code) if each.opcode in (*dis.hasjrel, *dis.hasjabs))
    starts = {jump.argval for jump in jumps if jump.argval < jump.offset and jump.argval <= offset <= jump.offset}
    return tuple(CallStep(start, LOOP) for start in sorted(starts, reverse=True))
