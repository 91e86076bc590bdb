"""A schedule as data: the passes of all stages in one order, which each submesh follows for its own.

A pass comes after all that it needs. So a table cannot deadlock, and nor can its transfers: each send and its receive
are issued at the same place in that order, which is also how torch orders them.
"""

import itertools
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

Action = tuple[int, str, int]
"""A stage, a kind and a microbatch. The kinds are F for forward, B for backward, and I and W for its two halves.

Every stage takes its microbatches in order.
"""


@dataclass(frozen=True)
class Table:
    """What a custom schedule runs."""

    passes: str
    """Such as `0F0 1F0 1I0 0B0 1W0`, in the order in which they are expected to end."""
    is_v_shaped: bool = False
    """Whether stages go down the submeshes and come back. Otherwise they go round."""

    @classmethod
    def of(cls, order: Iterable[Action], is_v_shaped: bool) -> "Table":
        return cls(" ".join(f"{stage}{kind}{microbatch}" for stage, kind, microbatch in order), is_v_shaped)

    @cached_property
    def order(self) -> list[Action]:
        found = re.findall(r"(\d+)([FBIW])(\d+)", self.passes)
        return [(int(stage), kind, int(microbatch)) for stage, kind, microbatch in found]

    @cached_property
    def runs_forwards_first(self) -> bool:
        return not {"B", "I"}.intersection(self.passes[: self.passes.rfind("F")])

    def objection(self, stages: int, microbatches: int) -> str | None:
        """Why it cannot run, if it cannot."""
        forwards, backwards, deferred = Counter[int](), Counter[int](), [deque[int]() for _ in range(stages)]
        for stage, kind, microbatch in self.order:
            if stage >= stages:
                return f"the table has a stage {stage}"
            if kind == "F":
                is_due = microbatch == forwards[stage] < (forwards[stage - 1] if stage else microbatches)
                forwards[stage] += 1
            elif kind == "W":
                is_due = bool(deferred[stage]) and deferred[stage].popleft() == microbatch
            else:
                is_due = (
                    microbatch == backwards[stage] < (backwards[stage + 1] if stage + 1 < stages else forwards[stage])
                )
                backwards[stage] += 1
                deferred[stage] += [microbatch] if kind == "I" else []
            if not is_due:
                return f"the table has {stage}{kind}{microbatch} out of turn"
        is_whole = backwards[0] == microbatches and not any(deferred)
        return None if is_whole else f"the table does not finish {microbatches} microbatches"


def for_microbatches(order: Sequence[Action], have: int, wanted: int) -> list[Action]:
    """With fewer, the last are left out. For more, it runs several times. Neither takes more memory."""
    repeated = ((stage, kind, first + own) for first in range(0, wanted, have) for stage, kind, own in order)
    return [action for action in repeated if action[2] < wanted]


def with_transfers(order: Sequence[Action], homes: Sequence[int]) -> list[list[Action]]:
    """Each submesh's passes, sends and receives, in torch's terms. `homes` has the submesh of each stage."""
    actions: list[list[Action]] = [[] for _ in set(homes)]
    for stage, kind, microbatch in order:
        receiver, way = (stage + 1, "F") if kind == "F" else (stage - 1, "B")
        actions[homes[stage]].append((stage, kind, microbatch))
        if kind != "W" and 0 <= receiver < len(homes) and homes[receiver] != homes[stage]:
            actions[homes[stage]].append((stage, f"SEND_{way}", microbatch))
            actions[homes[receiver]].append((receiver, f"RECV_{way}", microbatch))
    return actions


def gradients_taken(order: Sequence[Action], stage: int) -> Iterator[range]:
    """For each forward of a stage, the backwards that it has run since the one before.

    When the next stage gets that forward's result, it knows that those gradients have arrived, and frees them.
    """
    kinds = (kind for at, kind, _ in order if at == stage and kind != "W")
    counts = (place - number for number, place in enumerate(at for at, kind in enumerate(kinds) if kind == "F"))
    return itertools.starmap(range, itertools.pairwise([0, *counts]))


def most_buffers(order: Sequence[Action], stages: int) -> tuple[list[int], list[int]]:
    """The most that each stage holds at once: of its inputs or their gradients, and of its outputs' gradients."""
    inputs, gradients, most_inputs, most_gradients, taken = ([0] * (stages + 1) for _ in range(5))
    freed = [deque[int]() for _ in range(stages + 1)]
    for stage, kind, _ in order:
        if kind == "F":
            inputs[stage] -= freed[stage].popleft() if stage else 0
            freed[stage + 1].append(taken[stage])
            taken[stage] = 0
            inputs[stage + 1] += 1
            most_inputs[stage + 1] = max(most_inputs[stage + 1], inputs[stage + 1])
        elif kind != "W":
            taken[stage] += 1
            gradients[stage] -= 1
            gradients[stage - 1] += 1
            most_gradients[stage - 1] = max(most_gradients[stage - 1], gradients[stage - 1])
    return most_inputs[:stages], most_gradients[:stages]
