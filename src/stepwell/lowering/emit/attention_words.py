"""Give an attention's two products their operands: the copies in f32 as they are, or those packed as pairs of bf16."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from stepwell.ir.analysis.dots import BF16, dot, nearly_rounded
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Expr, Load, Tensor, apply, select
from stepwell.ir.loops.nest import Store
from stepwell.ir.loops.poly import Shape, Size

ROW, LANE, STEP, WORD = poly.counters(4)  # in scratch, what is computed is indexed by these
EmitStore: TypeAlias = Callable[[Shape, Store], None]  # emits a store over some rows and lanes


class Summand(NamedTuple):
    term: Expr
    sizes: Shape  # of its reduction's loops, which are `STEP` and then `WORD`


def at(tensor: Tensor, row: Size = ROW, lane: Size = LANE) -> Load:
    return expr.load(tensor, tensor.shape, [row, lane])


def store_of(tensor: Tensor, value: Expr) -> Store:
    return Store(tensor, at(tensor).offset, value)


@dataclass(frozen=True)
class Floats:
    """The scratch in f32. Queries are a row for each feature, and the others a row for each key."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    weights: Tensor  # the scores of one panel, and then their powers
    features: int
    columns: int  # of the values

    @property
    def scratch(self) -> tuple[Tensor, ...]:
        return self.queries, self.keys, self.values, self.weights

    def take_queries(self, lines: EmitStore, count: Size) -> None:
        """Do what is needed once a block's queries are in `queries`."""

    def take_keys(self, lines: EmitStore, count: Size) -> None:
        """Do what is needed once a block's keys and values are in theirs."""

    def scoring(self) -> Summand:
        return Summand(at(self.keys, ROW, STEP) * at(self.queries, STEP), (self.features,))

    def mixing(self, lines: EmitStore, keys: Size, lane: Size) -> Summand:
        """The product of the values and a panel's weights, of which `lane` is the lane."""
        return Summand(at(self.values, STEP, ROW) * at(self.weights, STEP, lane), (keys,))


class Words:
    """The same for a multiplier of bf16. Both depths are filled with zeros up to whole runs of `run` words.

    A word pairs two neighbouring keys, or a feature with the one half their number later, so packing shuffles nothing.
    """

    def __init__(self, floats: Floats, run: int, height: int, has_strips: bool) -> None:
        self._floats, self._run = floats, run
        self._half = math.ceil(floats.features / (2 * run)) * run
        (key_block, width), across = floats.weights.shape, floats.queries.shape[1]
        pairs, columns = self._runs(key_block) * run, math.ceil(floats.columns / height) * height
        self._queries, self._keys = Tensor("i32", (self._half, across)), Tensor("i32", (key_block, self._half))
        self._values, self._weights = Tensor("i32", (pairs, columns)), Tensor("i32", (pairs, width))
        # A matrix unit reads the words of a row from neighbouring addresses.
        self._transposed = Tensor("i32", (columns, pairs)) if has_strips else None
        own = self._queries, self._keys, self._values, self._weights, self._transposed
        self.scratch = (*floats.scratch, *filter(None, own))

    def _runs(self, keys: Size) -> Size:
        return poly.ceil_div(keys, 2 * self._run)

    def take_queries(self, lines: EmitStore, count: Size) -> None:
        rows = (_row_or_zeros(self._floats.queries, ROW + start, self._floats.features) for start in (0, self._half))
        lines((self._half, count), store_of(self._queries, _word(*rows)))

    def take_keys(self, lines: EmitStore, count: Size) -> None:
        floats, pairs = self._floats, self._runs(count) * self._run
        # A row's lanes are cut where its features end, so nothing beyond them is read.
        lanes = (LANE, LANE + self._half)
        halves = (select(expr.before(lane, floats.features), at(floats.keys, ROW, lane), 0) for lane in lanes)
        lines((count, self._half), store_of(self._keys, _word(*halves)))
        lines((pairs, floats.columns), store_of(self._values, _word(*_neighbours(floats.values, count))))
        if self._transposed:
            lines((floats.columns, pairs), store_of(self._transposed, at(self._values, LANE, ROW)))

    def scoring(self) -> Summand:
        word = STEP * self._run + WORD
        return Summand(
            dot(BF16, at(self._keys, ROW, word), at(self._queries, word)), (self._half // self._run, self._run)
        )

    def mixing(self, lines: EmitStore, keys: Size, lane: Size) -> Summand:
        weights = (
            apply("arith.extf", nearly_rounded(each), type="f32") for each in _neighbours(self._floats.weights, keys)
        )
        lines((self._runs(keys) * self._run, self._weights.shape[1]), store_of(self._weights, _word(*weights)))
        word = STEP * self._run + WORD
        value = at(self._transposed, ROW, word) if self._transposed else at(self._values, word, ROW)
        return Summand(dot(BF16, value, at(self._weights, word, lane)), (self._runs(keys), self._run))


def _row_or_zeros(tensor: Tensor, row: Size, count: Size) -> Expr:
    """A row of a tensor that has only its first `count` rows filled."""
    return select(expr.before(row, count), at(tensor, poly.minimum(row, tensor.shape[0] - 1)), 0)


def _neighbours(tensor: Tensor, count: Size) -> list[Expr]:
    return [_row_or_zeros(tensor, 2 * ROW + second, count) for second in range(2)]


def _word(first: Expr, second: Expr) -> Expr:
    """Two floats that bf16 holds exactly, as one word."""
    low, high = (apply("arith.bitcast", part, type="i32") for part in (first, second))
    return apply("arith.shrui", low, low.like(16)) | high
