"""Pipeline schedules: what they keep in flight, and how long they take."""

from collections.abc import Sequence


def in_flight(schedule: str, stage: int, stages: int, microbatches: int) -> int:
    """How many microbatches have run forward but not backward, at most."""
    return microbatches if schedule == "gpipe" else min(stages - stage, microbatches)


def actions(schedule: str, stage: int, stages: int, microbatches: int) -> list[tuple[bool, int]]:
    """A stage's work in order, as (is backward, microbatch)."""
    ahead = in_flight(schedule, stage, stages, microbatches)
    order = [(False, microbatch) for microbatch in range(ahead)]
    for microbatch in range(microbatches):
        order.append((True, microbatch))
        if microbatch + ahead < microbatches:
            order.append((False, microbatch + ahead))
    return order


def finish_seconds(
    schedule: str, microbatches: int, forward: Sequence[float], backward: Sequence[float], send: Sequence[float]
) -> list[float]:
    """When each stage ends its last backward. `send[s]` is the time to cross the cut before stage s, either way."""
    stages = len(forward)
    pending = [actions(schedule, stage, stages, microbatches)[::-1] for stage in range(stages)]
    clock = [0.0] * stages
    arrivals: dict[tuple[int, bool, int], float] = {(0, False, microbatch): 0.0 for microbatch in range(microbatches)}
    awake = [0]
    while awake:
        stage = awake.pop()
        while pending[stage] and (stage, *pending[stage][-1]) in arrivals:
            is_backward, microbatch = pending[stage].pop()
            start = max(clock[stage], arrivals.pop((stage, is_backward, microbatch)))
            clock[stage] = start + (backward if is_backward else forward)[stage]
            receiver = stage - 1 if is_backward else stage + 1
            if receiver == stages:
                arrivals[stage, True, microbatch] = clock[stage]
            elif receiver >= 0:
                arrivals[receiver, is_backward, microbatch] = clock[stage] + send[max(stage, receiver)]
                awake.append(receiver)
    return clock


def least_seconds(microbatches: int, busy: Sequence[float]) -> float:
    """A lower bound under any schedule, from each stage's time for one microbatch.

    The first microbatch must reach a stage, the stage must run them all, and the last must travel back.
    """
    return max(sum(busy[:stage]) + microbatches * seconds for stage, seconds in enumerate(busy))


def least_seconds_for_any_cuts(microbatches: int, stages: int, busy: float) -> float:
    """The least of `least_seconds` over all ways to divide `busy`: when every stage's term is the same."""
    return busy / (1 - (1 - 1 / microbatches) ** stages)
