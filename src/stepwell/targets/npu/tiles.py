"""Choose the largest tiles that the description allows and L1 holds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from stepwell.sdk.schedules import poly
from stepwell.targets.npu.runtime.chip import Chip
from stepwell.targets.npu.runtime.memories import ALIGNMENT

SUM_BYTES = 4
MOST_VECTORS = 6  # the most biases and scales that may follow a product


@dataclass(frozen=True)
class Window:
    """The geometry of a convolution, as pairs for the height and the width. The default describes a matrix product."""

    taps: Sequence[int] = (1, 1)
    stride: Sequence[int] = (1, 1)
    dilation: Sequence[int] = (1, 1)

    def reach(self, dim: int, positions: poly.Size, taps: poly.Size) -> poly.Size:
        return (positions - 1) * self.stride[dim] + (taps - 1) * self.dilation[dim] + 1


@dataclass(frozen=True)
class Problem:
    height: poly.Size
    width: poly.Size  # for a matrix product, this is M
    columns: poly.Size
    channels: poly.Size  # for a matrix product, this is K
    window: Window
    operand_bytes: int
    result_bytes: int = SUM_BYTES
    vectors: int = MOST_VECTORS


@dataclass(frozen=True)
class Tiles:
    height: int
    width: int
    columns: int
    taps: int  # rows of the window
    channels: int


def choose_tiles(problem: Problem, chip: Chip) -> Tiles | None:
    """Halve the longest of M, N and K until the tiles fit. Return None if even one step of the matrix unit does not."""
    limits = [chip.tile_k, chip.tile_m, chip.tile_n]
    depth = chip.depth(problem.operand_bytes)
    least = [problem.window.taps[1] * _capped(problem.channels, depth), chip.matrix_rows, chip.matrix_columns]
    room = min(chip.l1_bytes, chip.l2_bytes // (2 - chip.double_buffering))  # L2 always holds two of each tile
    while least[0] <= max(chip.tile_k, depth):
        k, m, n = limits
        if _l1_bytes(problem, tiles := _within(problem, k, m, n, depth), chip) <= room:
            return tiles
        if not (halvable := [dim for dim in range(3) if limits[dim] > least[dim]]):
            break
        dim = max(halvable, key=limits.__getitem__)
        limits[dim] = max(limits[dim] // 2, least[dim])
    return None


def _capped(size: poly.Size, limit: int) -> int:
    """The largest value that a size can have, kept between 1 and a limit."""
    return int(max(1, min(poly.interval(size)[1], limit)))


def _within(problem: Problem, k: int, m: int, n: int, depth: int) -> Tiles:
    """The largest tiles within limits on K, M and N.

    The reduction is cut where the matrix unit's steps end, and in their order, so that no sum depends on the tiles.
    """
    rows, row_taps = problem.window.taps
    channels = _capped(problem.channels, max(1, k // (rows * row_taps * depth)) * depth)
    is_open = not isinstance(problem.width, int) and problem.height != 1
    width = _capped(problem.width, math.isqrt(m) if is_open else m)
    taps = _capped(rows, k // (row_taps * channels))
    return Tiles(_capped(problem.height, m // width), width, _capped(problem.columns, n), taps, channels)


def _l1_bytes(problem: Problem, tiles: Tiles, chip: Chip) -> int:
    window, slots = problem.window, 1 + chip.double_buffering
    image = window.reach(0, tiles.height, tiles.taps) * window.reach(1, tiles.width, window.taps[1]) * tiles.channels
    filters, results = tiles.taps * window.taps[1] * tiles.channels * tiles.columns, tiles.height * tiles.width
    buffers = [slots * count * problem.operand_bytes for count in (poly.estimate(image), filters)]
    buffers += [results * tiles.columns * width for width in (SUM_BYTES, problem.result_bytes)]
    buffers += [slots * tiles.columns * SUM_BYTES] * problem.vectors
    return sum(size + -size % ALIGNMENT for size in buffers)
