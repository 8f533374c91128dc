"""What the matrix unit and the vector unit compute, and in how many cycles.

The matrix unit sums one depth of products exactly, and then rounds that into its accumulator. Tiles are cut at
multiples of the depth, so results do not depend on their sizes.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stepwell.targets.npu.runtime.chip import Chip

_erf = np.vectorize(math.erf, otypes=[float])
_ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * 0.5 * (1 + _erf(x * math.sqrt(0.5))),
    "gelu_tanh": lambda x: x * 0.5 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "silu": lambda x: x / (1 + np.exp(-x)),
}


def _accumulate(chip: Chip, total: Any, left: Any, right: Any, depth: int) -> int:
    """Add the product of two matrices to a total, and return the cycles that this takes.

    The operands are in f64, which holds the products and, for int8, their sums exactly.
    """
    product = (left @ right).reshape(total.shape)
    total[...] = total + (product.astype(np.int64) if total.dtype.kind == "i" else product)
    (m, k), n = left.shape, right.shape[1]
    return int(math.ceil(m / chip.matrix_rows) * math.ceil(n / chip.matrix_columns) * math.ceil(k / depth))


def matmul(chip: Chip, left: Any, right: Any, total: Any) -> int:
    depth, left, right = chip.depth(left.itemsize), left.astype(float), right.astype(float)
    return sum(
        _accumulate(chip, total[batch], left[batch, :, k : k + depth], right[batch, k : k + depth], depth)
        for batch in range(len(total))
        for k in range(0, left.shape[2], depth)
    )


def conv2d(chip: Chip, image: Any, filters: Any, total: Any, geometry: Sequence[int]) -> int:
    """Add a convolution to a total, and return its cycles. A step takes one row of the window, over one depth."""
    stride, dilation, padding, fill = geometry[0:2], geometry[2:4], geometry[4:6], geometry[6]
    depth, (height, width, channels, count) = chip.depth(image.itemsize), filters.shape
    if not total.size:
        return 0
    # One more row and column hold the padding, and every position outside the image reads those.
    padded = np.pad(image.astype(float), ((0, 0), (0, 1), (0, 1), (0, 0)), constant_values=fill)

    def positions(dim: int, taps: int) -> Any:
        at = np.add.outer(np.arange(total.shape[1 + dim]) * stride[dim], np.arange(taps) * dilation[dim]) - padding[dim]
        return np.where((at >= 0) & (at < image.shape[1 + dim]), at, -1)

    rows, columns, filters, cycles = positions(0, height), positions(1, width), filters.astype(float), 0
    for first in range(0, channels, depth):
        for tap in range(height):
            windows = padded[:, rows[:, tap, None, None], columns, first : first + depth]
            right = filters[tap, :, first : first + depth].reshape(-1, count)
            cycles += _accumulate(chip, total, windows.reshape(-1, len(right)), right, depth)
    return cycles


def elementwise(chip: Chip, kind: str, source: Any, result: Any, columns: Any = None) -> int:
    """Apply one of the vector unit's operations in f32 or i32, round to the result's type, and return the cycles."""
    value = source.astype(np.int32 if source.dtype.kind == "i" else np.float32)
    if kind in _ACTIVATIONS:
        value = _ACTIVATIONS[kind](value.astype(float)).astype(value.dtype)
    elif kind != "convert":
        value = value + columns if kind == "add" else value * columns
    result[...] = value
    return math.ceil(int(result.size) / chip.vector_lanes)
