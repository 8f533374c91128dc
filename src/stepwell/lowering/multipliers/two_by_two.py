"""The multiplier for Arm's `smmla` and `bfmmla`, which multiply two rows by two columns, two words deep."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

from stepwell.ir.analysis.dots import ProductShape
from stepwell.ir.mlir import build
from stepwell.ir.mlir.build import Value
from stepwell.ir.mlir.vectors import element_type, shuffle
from stepwell.lowering.emit.words import parts_of
from stepwell.lowering.multipliers.multiplier import Multiplier, Tile

_HALVES = (0, 1, 4, 5), (2, 3, 6, 7)  # of two vectors: the first halves of both, and the second halves
_ZIPS = (0, 4, 1, 5), (2, 6, 3, 7)
_ROWS, _VECTORS = 6, 3  # 18 accumulators, since LLVM loads all of a step's operands before it starts


@dataclass(frozen=True)
class TwoByTwo(Multiplier):
    """An accumulator holds two columns of two rows, so two rows of a vector become its first and its second half.

    The tile has a list of the first halves and a list of the second ones for each pair of rows. An odd last row is
    paired with itself, and has all its halves in one list.
    """

    intrinsic: str = field(kw_only=True)
    tile: tuple[int, int] | None = (_ROWS, _VECTORS)

    def words(self, count: int) -> int:
        return 2 if count and count % 2 == 0 else 0

    def speed(self, shape: ProductShape) -> float:
        """A step also interleaves two words of each vector, and joins each pair of rows."""
        rows = min(shape.rows, _ROWS)
        pairs = (rows + 1) // 2
        operations = 2 * pairs * _VECTORS + 2 * _VECTORS + pairs
        return self.rate * rows * _VECTORS / operations if self.words(shape.run) else 0

    def start(self, totals: Tile) -> Tile:
        pairs = [[_mixed(a, b, picks) for picks in _HALVES for a, b in zip(*pair)] for pair in _pairs(totals)]
        return _as_tile(pairs, len(totals))

    def step(self, accumulators: Tile, lhs: Sequence[Value], rhs: Sequence[Value]) -> Tile:
        first, second = rhs[: len(rhs) // 2], rhs[len(rhs) // 2 :]
        columns = [parts_of(_mixed(a, b, picks), self.operands.rhs) for picks in _ZIPS for a, b in zip(first, second)]

        def updated(totals: list[Value], rows: Sequence[Value]) -> list[Value]:
            left = parts_of(_mixed(rows[0], rows[1], range(4)), self.operands.lhs)
            return [build.intrinsic(self.intrinsic, [t, left, right], t.type) for t, right in zip(totals, columns)]

        return _as_tile([updated(*each) for each in zip(_by_pair(accumulators), _pairs(lhs))], len(lhs))

    def finish(self, accumulators: Tile) -> Tile:
        halves = [(pair[: len(pair) // 2], pair[len(pair) // 2 :]) for pair in _by_pair(accumulators)]
        rows = [[_mixed(a, b, picks) for a, b in zip(*pair)] for pair in halves for picks in _HALVES]
        return rows[: len(accumulators)]


def _mixed(a: Value, b: Value, lanes: Sequence[int]) -> Value:
    return shuffle(a, b, lanes, element_type(a))


def _pairs(rows: Sequence[Value]) -> list[tuple[Value, Value]]:
    return [(rows[first], rows[min(first + 1, len(rows) - 1)]) for first in range(0, len(rows), 2)]


def _by_pair(accumulators: Tile) -> Tile:
    return [list(itertools.chain(*accumulators[first : first + 2])) for first in range(0, len(accumulators), 2)]


def _as_tile(pairs: Tile, rows: int) -> Tile:
    halves = [half for pair in pairs[: rows // 2] for half in (pair[: len(pair) // 2], pair[len(pair) // 2 :])]
    return halves + pairs[rows // 2 :]
