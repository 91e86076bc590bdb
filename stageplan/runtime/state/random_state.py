"""All that a step's random numbers depend on, and so all of them that a checkpoint needs."""

from dataclasses import dataclass


@dataclass
class RandomState:
    seed: int
    steps: int = 0
    calls_since: int = 0
    """Of `evaluate` and `predict`, since the last step. They draw anew each time, and leave the steps' draws alone."""

    def next_call(self, is_step: bool) -> tuple[int, ...]:
        if is_step:
            self.steps, self.calls_since = self.steps + 1, 0
            return self.seed, self.steps - 1, 1
        self.calls_since += 1
        return self.seed, self.steps, 2 * (self.calls_since - 1)
