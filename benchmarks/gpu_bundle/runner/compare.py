"""Judge a result against the same one in double precision, and say where the two differ."""

import math

import torch

# As a share of the largest expected value. Twice eager's own error is allowed too, and integers must be equal.
TOLERANCES = {"float64": 1e-12, "float32": 1e-5, "float16": 2e-3, "bfloat16": 1.6e-2}
SHOWN = 6  # of a result's wrong elements


def _distances(actual, exact):
    """How far each element is from the exact one. A NaN is infinitely far."""
    if not exact.is_floating_point():
        return (actual != exact).double()
    return (actual.double() - exact).abs().nan_to_num(math.inf, math.inf)


def _largest(values):
    return float(values.max()) if values.numel() else 0.0


def compare(actual, eager, exact, tolerance=None):
    """Return a result's error, eager's and the limit. If it is wrong, `wrong` says how, and `examples` where."""
    if (actual.dtype, actual.shape) != (eager.dtype, eager.shape):
        return {"wrong": f"it is {actual.dtype} {list(actual.shape)}, not {eager.dtype} {list(eager.shape)}"}
    actual, scale, limit = actual.to(exact.device), 1.0, 0.0
    eager_error = _largest(_distances(eager, exact))
    if exact.is_floating_point() and exact.numel():
        scale = _largest(exact.abs())
        if not (0 < scale < math.inf and eager_error < math.inf):
            return {"wrong": "the case proves nothing: PyTorch's own result is all zeros, or is not finite"}
        eager_error /= scale
        limit = max(tolerance or TOLERANCES[str(actual.dtype).removeprefix("torch.")], 2 * eager_error)
    distances = _distances(actual, exact) / scale
    verdict = {"error": _largest(distances), "eager_error": eager_error, "limit": limit}
    return verdict | _locate(actual, exact, distances, limit) if verdict["error"] > limit else verdict


def _locate(actual, exact, distances, limit):
    """Describe the wrong elements. Their range in each dimension often names the tile, the warp or the remainder."""
    places = torch.atleast_1d(distances > limit).nonzero()
    actual, exact, distances = torch.atleast_1d(actual, exact, distances)
    worst = [int(index) for index in torch.unravel_index(distances.argmax().cpu(), distances.shape)]
    box = ", ".join(f"{low}..{high}" for low, high in zip(places.amin(0).tolist(), places.amax(0).tolist()))
    examples = [
        {"index": index, "actual": actual[tuple(index)].item(), "expected": exact[tuple(index)].item()}
        for index in (worst, *places[:SHOWN].tolist())
    ]
    return {
        "wrong": f"{len(places)} of the {actual.numel()} elements of {list(actual.shape)} differ, within [{box}], and "
        f"{int(actual.isnan().sum())} are NaN; at {worst} it is {examples[0]['actual']}, not {examples[0]['expected']}",
        "examples": examples,
    }
