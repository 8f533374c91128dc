"""Time two programs in turns, and tell a gain from the machine's noise."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from stepwell.driver.tuning.runner import Runner, Timing
from stepwell.runtime.artifact import Launch

LEAST_TURNS = 5


def is_gain(old: Sequence[float], new: Sequence[float], least: float, doubt: float) -> bool:
    """Whether the new times are less by some share, in so many turns that chance would do it only with some `doubt`."""
    turns, wins = len(old), sum(b < a for a, b in zip(old, new))
    by_chance = sum(math.comb(turns, count) for count in range(wins, turns + 1)) / 2**turns
    return by_chance <= doubt and ratio(old, new) <= 1 - least


def ratio(old: Sequence[float], new: Sequence[float]) -> float:
    return float(np.median([b / a if a else 1 for a, b in zip(old, new)]))


@dataclass(frozen=True)
class Duel:
    """The timings of two programs, with one of each for every turn."""

    runners: tuple[Runner, Runner]
    turns: list[list[Timing]]

    @staticmethod
    def of(old: Runner, new: Runner, turns: int, deadline: float = math.inf) -> "Duel":
        duel = Duel((old, new), [])
        while len(duel.turns) < turns and (len(duel.turns) < LEAST_TURNS or time.monotonic() < deadline):
            step = -1 if len(duel.turns) % 2 else 1
            duel.turns.append([runner.burst() for runner in duel.runners[::step]][::step])
        return duel

    def whole(self) -> tuple[list[float], list[float]]:
        return [old.seconds for old, _ in self.turns], [new.seconds for _, new in self.turns]

    def part(self, is_in: Callable[[Launch], bool]) -> tuple[list[float], list[float]]:
        """The times of some launches together."""
        old, new = (
            [float(turn[side].launches[mask].sum()) for turn in self.turns]
            for side, runner in enumerate(self.runners)
            for mask in [np.array(list(map(is_in, runner.artifact.main.launches)), bool)]
        )
        return old, new
