"""The order of a submesh's passes under each schedule that has a name. They are those of torch's pipelining.

A *pattern* lists passes as a chunk and a kind. W stands for the weights' half that has waited longest.
"""

from collections import deque
from collections.abc import Callable, Iterator

from stageplan.plan.schedule import V_SHAPED, Schedule
from stageplan.plan.table import Action

Pattern = list[tuple[int, str]]


def passes_of(schedule: Schedule, submesh: int) -> list[Action]:
    stages, count = schedule.stages_of(submesh), schedule.microbatches
    forwards, backwards, deferred = [0] * len(stages), [0] * len(stages), deque[Action]()
    actions: list[Action] = []
    for chunk, kind in _PATTERNS[schedule.name](schedule, submesh):
        counts = forwards if kind == "F" else backwards
        if kind == "W":
            if deferred:
                actions.append(deferred.popleft())
        elif (microbatch := counts[chunk]) < count:
            counts[chunk] += 1
            actions.append((stages[chunk], kind, microbatch))
            if kind == "I":
                deferred.append((stages[chunk], "W", microbatch))
    return [*actions, *deferred]


def fewest_alike(schedule: Schedule) -> Schedule:
    """With fewer microbatches, if that only shortens a steady state which repeats itself."""
    submeshes, count = schedule.submeshes, schedule.microbatches
    if schedule.name in ("1f1b", *V_SHAPED):
        count = min(count, schedule.stages + 2)
    elif schedule.name.startswith("interleaved") and count % submeshes == 0:
        count = min(count, (3 if schedule.chunks > 1 else 4) * submeshes)
    return schedule.with_microbatches(count)


def _spelt(letters: str) -> Pattern:
    """Small letters are for the second chunk."""
    return [(int(letter.islower()), letter.upper()) for letter in letters]


def _one_forward_one_backward(schedule: Schedule, submesh: int) -> Pattern:
    return _spelt("F") * (schedule.stages - submesh) + _spelt("BF") * schedule.microbatches


def _breadth_first(schedule: Schedule, submesh: int) -> Pattern:
    """With one chunk, this is GPipe."""
    chunks = [chunk for chunk in range(schedule.chunks) for _ in range(schedule.microbatches)]
    return [(chunk, "F") for chunk in chunks] + [(chunk, "B") for chunk in reversed(chunks)]


def _interleaved(schedule: Schedule, submesh: int) -> Pattern:
    """arXiv 2104.04473. Its zero-bubble form has a shorter warm-up, and later submeshes defer for longer."""
    rounds, defers = max(1, schedule.microbatches // schedule.submeshes), schedule.name != "interleaved-1f1b"
    in_a_round = schedule.microbatches // rounds
    chunks = [chunk for chunk in range(schedule.chunks) for _ in range(in_a_round)] * rounds
    warm_up = (schedule.chunks - 1) * in_a_round + (1 if defers else 2) * (schedule.submeshes - 1 - submesh)

    def steady() -> Iterator[tuple[int, str]]:
        for at, chunk in enumerate(chunks):
            if warm_up + at < len(chunks):
                yield chunks[warm_up + at], "F"
            yield schedule.chunks - 1 - chunk, "I" if defers else "B"
            if defers and at >= submesh:
                yield 0, "W"

    return [*((chunk, "F") for chunk in chunks[:warm_up]), *steady()]


def _zbv(schedule: Schedule, submesh: int) -> Pattern:
    """arXiv 2401.10241"""
    rest = schedule.submeshes - submesh
    steady = max(schedule.stages - 1, schedule.microbatches) - schedule.submeshes
    warm_up = _spelt("F" * (2 * rest - 1) + "fF" * submesh + "fiW" * rest)
    return warm_up + _spelt("FIWfiW") * steady + _spelt("Ii" * submesh + "IW" * rest)


def _dualpipe_v(schedule: Schedule, submesh: int) -> Pattern:
    """DeepSeek's DualPipe (arXiv 2412.19437), folded in half."""
    first, rest = submesh + 1, schedule.submeshes - submesh - 1
    warm_up = _spelt("FF" * rest + "Ff" * first + "iWf" * rest)
    turn = ("bB" * first)[:first] + ("iI" * first)[first:]
    steady = _spelt("FbfB") * (schedule.microbatches - schedule.stages + first)
    return warm_up + steady + _spelt("bfB" * rest + turn + "WI" * rest)


_PATTERNS: dict[str, Callable[[Schedule, int], Pattern]] = {
    "1f1b": _one_forward_one_backward,
    "gpipe": _breadth_first,
    "interleaved-1f1b": _interleaved,
    "looped-bfs": _breadth_first,
    "interleaved-zero-bubble": _interleaved,
    "zbv": _zbv,
    "dualpipe-v": _dualpipe_v,
}
