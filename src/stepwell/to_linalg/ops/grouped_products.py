"""The product in a mixture of experts, where each run of rows has a matrix of its own, and its gradients."""

from collections.abc import Callable
from typing import Any

from stepwell.ir.loops import poly
from stepwell.ir.loops.expr import Expr, apply, compare, select
from stepwell.ir.loops.function import SCAN
from stepwell.ir.loops.poly import Shape, Size
from stepwell.to_linalg.builder import dtypes
from stepwell.to_linalg.builder.op import Array, Op, scalar
from stepwell.to_linalg.ops.lowering import lowers
from stepwell.to_linalg.ops.scatter import scatter
from stepwell.to_linalg.ops.views import never_empty

TILE_ROWS = 6  # a block has one row, or a multiple of these, which is the height of most register tiles
MOST_TILES = 16  # so many rows reuse each weight enough to hide its way from memory


def _as_index(value: Expr, size: Size) -> Expr:
    return apply("arith.index_cast", select(compare("lt", value, scalar(size, "i64"), True), value, 0), type="index")


def _block_height(rows: Size, groups: Size) -> Size:
    """One row while hardly any group has more, and then enough for most runs to be one block."""
    few, per_tile = poly.maximum(groups // 4, 2), TILE_ROWS * poly.maximum(groups, 1)
    tiles = poly.minimum(poly.minimum(poly.ceil_div(3 * rows, 2 * per_tile), rows - few), MOST_TILES)
    return poly.maximum(tiles * TILE_ROWS, 1)


class _Blocks:
    """Runs of rows, each filled up to whole blocks of one height. The blocks are as many as any runs could need."""

    def __init__(self, op: Op, ends: Array, rows: Size, height: Size) -> None:
        self._op, self._ends, self._rows, self._groups, self.height = op, ends, rows, ends.shape[0], height
        groups, step = self._groups, scalar(height, "i64")
        self.count = poly.minimum(rows, (rows + groups * (height - 1)) // height)

        def is_in_order(group: Shape) -> Expr:
            return compare("le", ends.padded([group[0] - 1], [0], dtype="i64"), ends.at(group, "i64"))

        def blocks_of(group: Size) -> Expr:
            return apply("arith.divsi", self._end(group) - self._start(group) + (step - 1), step)

        def first_row(block: Shape) -> Expr:
            return scalar(block[0] * height, "i64") - self._shifts.at([self.group_at(block[0])])

        def rows_left(block: Shape) -> Expr:
            """Of a block's run, from the block's first row on."""
            left = self._end(self.group_at(block[0])) - self._firsts.at(block)
            return select(compare("lt", self.group_of_block.at(block), scalar(groups, "i64")), left, 0)

        op.check([groups], is_in_order, "RuntimeError", "the offsets of groups must not fall")
        own_blocks = op.map([1, groups, 1], lambda index: blocks_of(index[1]))
        (last_blocks,) = op.opaque(SCAN, [own_blocks], [(own_blocks.shape, "i64")], combiner="arith.addi")
        last_blocks = last_blocks.reshape([groups])
        # What to add to the number of a row, for its place among the blocks' rows.
        self._shifts = op.map([groups], lambda g: (last_blocks.at(g) - blocks_of(g[0])) * step - self._start(g[0]))
        # A block that no run needs has the number after the last group's.
        self.group_of_block = self._groups_ended(self.count, lambda group: last_blocks.at([group]))
        self._firsts = op.map([self.count], first_row)
        self._lengths = op.map([self.count], rows_left)

    def _start(self, group: Size) -> Expr:
        return apply("arith.minsi", self._ends.padded([group - 1], [0], dtype="i64"), scalar(self._rows, "i64"))

    def _end(self, group: Size | Expr) -> Expr:
        return apply("arith.minsi", self._ends.at([group], "i64"), scalar(self._rows, "i64"))

    def _groups_ended(self, size: Size, end: Callable[[Size], Expr]) -> Array:
        """For each number below a size, how many groups end at it or before."""

        def term(index: Shape, group: Shape) -> Expr:
            return dtypes.convert(compare("le", end(group[0]), scalar(index[0], "i64")), "i1", "i64")

        return self._op.reduce("sum", [size], [self._groups], "i64", term)

    def group_at(self, block: Size) -> Expr:
        """The index of a block's group, or 0 if no run needs the block."""
        return _as_index(self.group_of_block.at([block]), self._groups)

    def gathered(self, x: Array) -> Array:
        """The rows of a matrix, as `[block, row, column]`. Those that are left over in a block hold any other row."""
        x = never_empty(self._op, x, 0)

        def value(index: Shape) -> Expr:
            row = _as_index(self._firsts.at(index[:1]) + scalar(index[1], "i64"), self._rows)
            return x.at([row, index[2]], self._op.compute)

        return self._op.map([self.count, self.height, x.shape[1]], value)

    def masked(self, blocks: Array) -> Array:
        """The same blocks, with zeros in the rows that are left over."""

        def value(index: Shape) -> Expr:
            return select(compare("lt", scalar(index[1], "i64"), self._lengths.at(index[:1])), blocks.at(index), 0)

        return self._op.map(blocks.shape, value)

    def as_rows(self, blocks: Array) -> Array:
        """The operator's result, from its rows in blocks. Rows past the last run are zeros."""
        group_of_row, places = self._groups_ended(self._rows, self._end), self.count * self.height

        def value(index: Shape) -> Expr:
            group = group_of_row.at(index[:1])
            place = _as_index(scalar(index[0], "i64") + self._shifts.at([_as_index(group, self._groups)]), places)
            total = blocks.reshape([places, blocks.shape[2]]).at([place, index[1]])
            return select(compare("lt", group, scalar(self._groups, "i64")), total, 0)

        return self._op.result(value)


def _transposed(op: Op, x: Array) -> Array:
    shape = (*x.shape[:-2], x.shape[-1], x.shape[-2])
    return op.map(shape, lambda index: x.at([*index[:-2], index[-1], index[-2]]), x.dtype)


def _product_by_rows(op: Op, x: Array, weights: Array, ends: Array) -> Array:
    """Multiply each run of rows by its group's matrix.

    The work is a batch of products, each of one block with its group's matrix. So a matrix that no row needs is not
    read. The rows that are left over in a block are masked, so that a schedule can skip them.
    """
    blocks = _Blocks(op, ends, x.shape[0], _block_height(x.shape[0], weights.shape[0]))
    rows = blocks.gathered(x)

    def term(index: Shape, k: Shape) -> Expr:
        return rows.at([*index[:2], *k]) * weights.at([blocks.group_at(index[0]), *k, index[2]], op.compute)

    sums = op.reduce("sum", [*rows.shape[:2], op.shape[1]], x.shape[1:], op.compute, term)
    return blocks.as_rows(blocks.masked(sums) if blocks.height != 1 else sums)


def _product_by_depth(op: Op, x: Array, y: Array, ends: Array) -> Array:
    """For each group, the transpose of its run of `x`'s rows times the same run of `y`'s.

    A block is as high as the average run, so there are at most twice as many as groups. Each gives one product, which
    is added to its group's.
    """
    rows, (groups, *matrix) = x.shape[0], op.shape
    blocks = _Blocks(op, ends, rows, poly.maximum(poly.ceil_div(rows, poly.maximum(groups, 1)), 1))
    lhs, rhs = (blocks.masked(blocks.gathered(operand)) for operand in (x, y))

    def term(index: Shape, row: Shape) -> Expr:
        return lhs.at([index[0], *row, index[1]]) * rhs.at([index[0], *row, index[2]])

    products = op.reduce("sum", [blocks.count, *matrix], [blocks.height], op.compute, term)
    zeros = op.map([1, groups, poly.product(matrix)], lambda _: scalar(0, op.compute))
    where = blocks.group_of_block.reshape([1, blocks.count, 1])
    return op.finish(scatter(op, zeros, where, products.reshape([1, blocks.count, zeros.shape[2]]), "sum"))


@lowers("_grouped_mm", "transformers.grouped_mm_fallback")
def grouped_product(op: Op, lhs: Array, rhs: Array, ends: Array, *options: Any) -> Array:
    """The runs that `ends` marks are of the left operand's rows, of the right one's columns, or else of the depth."""
    if rhs.rank == 3:
        return _product_by_rows(op, lhs, rhs, ends)
    if lhs.rank == 2:
        return _product_by_depth(op, _transposed(op, lhs), rhs, ends)
    flipped = op.giving((op.shape[::-1], op.dtype))
    return _transposed(op, _product_by_rows(flipped, _transposed(op, rhs), _transposed(op, lhs), ends))


@lowers("transformers.grouped_mm_fallback_backward")
def grouped_product_gradients(op: Op, x: Array, weights: Array, ends: Array, gradient: Array) -> tuple[Array, Array]:
    of_x, of_weights = (op.giving(result) for result in op.results)
    return (
        _product_by_rows(of_x, gradient, _transposed(op, weights), ends),
        _product_by_depth(of_weights, x, gradient, ends),
    )
