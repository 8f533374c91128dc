"""Draw a token from a row of logits."""

import math
import random
from numbers import Integral, Real
from typing import Any

import numpy as np

from stepwell.options import require_number


class Sampler:
    """Divides the logits by the temperature, keeps the `top_k` likeliest tokens, and of those the `top_p` nucleus."""

    def __init__(self, temperature: float | None, top_k: int | None, top_p: float | None, seed: int | None) -> None:
        require_number("temperature", temperature, Real, lambda value: 0 <= value < math.inf, "a number from 0")
        require_number("top_k", top_k, Integral, lambda value: value > 0, "a positive integer")
        require_number("top_p", top_p, Real, lambda value: 0 < value <= 1, "above 0 and at most 1")
        require_number("seed", seed, Integral, lambda value: value >= 0, "an integer from 0")
        self.is_greedy = temperature == 0 or top_k == 1 or (temperature is None and top_k is None and top_p is None)
        self._temperature, self._top_k, self._top_p = float(temperature or 1), top_k, float(top_p or 1)
        self._random = random.Random(seed if seed is None else int(seed))

    def draw(self, logits: Any) -> int:
        peak, tokens = logits.max(), np.arange(len(logits))
        if not math.isfinite(peak):
            return int(logits.argmax())
        if self._top_k and self._top_k < len(logits):
            tokens = np.flatnonzero(logits >= np.partition(logits, -self._top_k)[-self._top_k])
            logits = logits[tokens]
        with np.errstate(over="ignore", under="ignore"):
            weights = np.exp((logits - peak).astype(np.float64) / self._temperature)
        if self._top_p < 1:
            total = weights.sum()
            # The others together weigh less than what the nucleus leaves out, so they need no sorting.
            likely = np.flatnonzero(weights >= (1 - self._top_p) * total / len(weights))
            order = likely[np.argsort(-weights[likely], kind="stable")]
            nucleus = order[: np.searchsorted(weights[order].cumsum(), self._top_p * total) + 1]
            tokens, weights = tokens[nucleus], weights[nucleus]
        sums = weights.cumsum()
        return int(tokens[np.searchsorted(sums, (1 - self._random.random()) * sums[-1])])
