"""Fit the coefficients in `stepwell/lowering/vector_math.py`, for the least greatest relative error."""

import math

import numpy as np


def fit(x, y, weight, top, bottom=0):
    """Fit `y = P(x) / Q(x)` with `Q(0) = 1`, by Lawson's reweighted least squares."""
    scale = np.abs(x).max()
    powers = (x / scale)[:, None] ** np.arange(max(top, bottom) + 1)
    system = np.hstack([powers[:, : top + 1], -y[:, None] * powers[:, 1 : bottom + 1]])
    emphasis, q = np.ones_like(x), np.ones_like(x)
    for _ in range(300):
        rows = np.sqrt(emphasis) * weight / q
        solution = np.linalg.lstsq(system * rows[:, None], y * rows, rcond=None)[0]
        p_terms, q_terms = solution[: top + 1], np.r_[1, solution[top + 1 :]]
        q = powers[:, : bottom + 1] @ q_terms
        error = np.abs(powers[:, : top + 1] @ p_terms / q - y) * weight
        emphasis = emphasis * np.sqrt(error / error.max()) + 1e-12
        emphasis /= emphasis.max()
    unscaled = [(terms / scale ** np.arange(len(terms))).astype(np.float32) for terms in (p_terms, q_terms)]
    return " / ".join(", ".join(f"{term:.9g}" for term in terms) for terms in unscaled) + f"; error {error.max():.1e}"


def points(low, high):
    return low + (high - low) * (1 - np.cos(np.pi * (np.arange(4000) + 0.5) / 4000)) / 2


if __name__ == "__main__":
    r = points(-0.347, 0.347)
    print("exp", fit(r, (np.expm1(r) - r) / r**2, r**2 / np.exp(r), 4))
    f = points(math.sqrt(0.5) - 1, math.sqrt(2) - 1)
    print("log", fit(f, (np.log1p(f) - f) / f**2, f**2 / np.abs(np.log1p(f)), 8))
    x = points(0, 9)
    print("tanh", fit(x**2, np.tanh(x) / x, x / np.tanh(x), 4, 4))
    x = points(0, 3.92)
    erf = np.vectorize(math.erf)(x)
    print("erf", fit(x**2, erf / x, x / erf, 5, 5))
