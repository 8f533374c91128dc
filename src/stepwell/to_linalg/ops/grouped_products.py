"""The product in a mixture of experts, where each run of rows has a matrix of its own, and its gradients."""

from collections.abc import Callable
from typing import Any

from stepwell.ir.loops import poly
from stepwell.ir.loops.expr import Expr, apply, compare, select
from stepwell.ir.loops.function import SCAN
from stepwell.ir.loops.poly import Shape, Size
from stepwell.to_linalg.builder import dtypes
from stepwell.to_linalg.builder.op import Array, Op, as_index, scalar
from stepwell.to_linalg.ops.lowering import lowers
from stepwell.to_linalg.ops.scatter import scatter
from stepwell.to_linalg.ops.views import never_empty, transpose

TILE_ROWS = 6  # a block has one row, or a multiple of these, which is the height of most register tiles
MOST_TILES = 16  # so many rows reuse each weight enough to hide its way from memory


def _index_or_first(value: Expr, size: Size) -> Expr:
    return as_index(select(compare("lt", value, scalar(size, "i64"), True), value, 0))


def _block_height(rows: Size, groups: Size) -> Size:
    """One row while hardly any group has more, and then enough for most runs to be one block."""
    few, per_tile = poly.maximum(groups // 4, 2), TILE_ROWS * poly.maximum(groups, 1)
    tiles = poly.minimum(poly.minimum(poly.ceil_div(3 * rows, 2 * per_tile), rows - few), MOST_TILES)
    return poly.maximum(tiles * TILE_ROWS, 1)


class _Blocks:
    """Runs of rows, each filled up to whole blocks of one height. The blocks are as many as any runs could need."""

    def __init__(self, op: Op, ends: Array, rows: Size, height: Size, without_first: bool = False) -> None:
        """`without_first` leaves out the first block of each run, which `first_blocks` then gives."""
        self._op, self._ends, self._rows, self._groups, self.height = op, ends, rows, ends.shape[0], height
        groups, step = self._groups, scalar(height, "i64")
        self._skipped: Size = height if without_first else 0
        filling = 0 if without_first else groups * (height - 1)
        self.count = poly.minimum(rows * poly.minimum(groups, 1), (rows + filling) // height)

        def blocks_of(group: Size) -> Expr:
            return apply("arith.divsi", self._end(group) - self._start(group) + (step - 1), step)

        def first_row(block: Shape) -> Expr:
            return scalar(block[0] * height, "i64") - self._shifts.at([self.group_at(block[0])])

        def rows_left(block: Shape) -> Expr:
            """Of a block's run, from the block's first row on."""
            left = self._end(self.group_at(block[0])) - self._firsts.at(block)
            return select(compare("lt", self.group_of_block.at(block), scalar(groups, "i64")), left, 0)

        own_blocks = op.map([1, groups, 1], lambda index: blocks_of(index[1]))
        (last_blocks,) = op.opaque(SCAN, [own_blocks], [(own_blocks.shape, "i64")], combiner="arith.addi")
        last_blocks = last_blocks.reshape([groups])
        # What to add to the number of a row, for its place among the blocks' rows.
        self._shifts = op.map([groups], lambda g: (last_blocks.at(g) - blocks_of(g[0])) * step - self._start(g[0]))
        # A block that no run needs has the number after the last group's.
        self.group_of_block = self._groups_ended(self.count, lambda group: last_blocks.at([group]))
        self._firsts = op.map([self.count], first_row)
        self._lengths = op.map([self.count], rows_left)

    def _run_start(self, group: Size) -> Expr:
        return apply("arith.minsi", self._ends.padded([group - 1], [0], dtype="i64"), scalar(self._rows, "i64"))

    def _start(self, group: Size) -> Expr:
        """The first row of a run that these blocks hold."""
        if self._skipped == 0:
            return self._run_start(group)
        return apply("arith.minsi", self._run_start(group) + scalar(self._skipped, "i64"), self._end(group))

    def _end(self, group: Size | Expr) -> Expr:
        return apply("arith.minsi", self._ends.at([group], "i64"), scalar(self._rows, "i64"))

    def _groups_ended(self, size: Size, end: Callable[[Size], Expr]) -> Array:
        """For each number below a size, how many groups end at it or before."""

        def term(index: Shape, group: Shape) -> Expr:
            return dtypes.convert(compare("le", end(group[0]), scalar(index[0], "i64")), "i1", "i64")

        return self._op.reduce("sum", [size], [self._groups], "i64", term)

    def group_at(self, block: Size) -> Expr:
        """The index of a block's group, or 0 if no run needs the block."""
        return _index_or_first(self.group_of_block.at([block]), self._groups)

    def gathered(self, x: Array) -> Array:
        """The rows of a matrix, as `[block, row, column]`. Those that are left over in a block hold any other row."""
        x = never_empty(self._op, x, 0)

        def value(index: Shape) -> Expr:
            row = _index_or_first(self._firsts.at(index[:1]) + scalar(index[1], "i64"), self._rows)
            return x.at([row, index[2]], self._op.compute)

        return self._op.map([self.count, self.height, x.shape[1]], value)

    def first_blocks(self, x: Array) -> Array:
        """The first rows of each run, as `[group, row, column]`, with zeros after a run's end."""
        x = never_empty(self._op, x, 0)

        def value(index: Shape) -> Expr:
            row = self._run_start(index[0]) + scalar(index[1], "i64")
            element = x.at([_index_or_first(row, self._rows), index[2]], self._op.compute)
            return select(compare("lt", row, self._end(index[0])), element, 0)

        return self._op.map([self._groups, self.height, x.shape[1]], value)

    def masked(self, blocks: Array) -> Array:
        """The same blocks, with zeros in the rows that are left over."""

        def value(index: Shape) -> Expr:
            return select(compare("lt", scalar(index[1], "i64"), self._lengths.at(index[:1])), blocks.at(index), 0)

        return self._op.map(blocks.shape, value)

    def as_result(self, blocks: Array) -> Array:
        """The operator's result, from its rows in blocks. Rows past the last run are zeros."""
        group_of_row, places = self._groups_ended(self._rows, self._end), self.count * self.height

        def value(index: Shape) -> Expr:
            group = group_of_row.at(index[:1])
            place = _index_or_first(
                scalar(index[0], "i64") + self._shifts.at([_index_or_first(group, self._groups)]), places
            )
            total = blocks.reshape([places, blocks.shape[2]]).at([place, index[1]])
            return select(compare("lt", group, scalar(self._groups, "i64")), total, 0)

        return self._op.result(value)


def _check_order(op: Op, ends: Array) -> None:
    """Fail the call if a run ends before it starts, which `_Blocks` assumes that none does."""

    def is_in_order(group: Shape) -> Expr:
        return compare("le", ends.padded([group[0] - 1], [0], dtype="i64"), ends.at(group, "i64"))

    op.check(ends.shape, is_in_order, "RuntimeError", "the offsets of groups must not fall")


def _transposed(op: Op, x: Array) -> Array:
    return transpose(op.giving(((*x.shape[:-2], x.shape[-1], x.shape[-2]), x.dtype)), x, -2, -1)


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
    return blocks.as_result(blocks.masked(sums) if blocks.height != 1 else sums)


def _product_by_depth(op: Op, x: Array, y: Array, ends: Array) -> Array:
    """For each group, the transpose of its run of `x`'s rows times the same run of `y`'s.

    A block is half as high again as the average run, so that most runs are one block, whose product is the result.
    The products of any further blocks are added to it, and take at most two thirds as much memory as it does.
    """
    rows, (groups, *matrix) = x.shape[0], op.shape
    op.same_size([rows, y.shape[0]], "depths")  # tracing does not compare them
    height = poly.maximum(poly.ceil_div(3 * rows, 2 * poly.maximum(groups, 1)), 1)
    further = _Blocks(op, ends, rows, height, without_first=True)

    def products(lhs: Array, rhs: Array) -> Array:
        def term(index: Shape, row: Shape) -> Expr:
            return lhs.at([index[0], *row, index[1]]) * rhs.at([index[0], *row, index[2]])

        sums = op.reduce("sum", [lhs.shape[0], *matrix], [height], op.compute, term)
        return sums.reshape([1, lhs.shape[0], poly.product(matrix)])

    of_first = products(further.first_blocks(x), further.first_blocks(y))
    of_further = products(further.masked(further.gathered(x)), further.masked(further.gathered(y)))
    return op.finish(scatter(op, of_first, further.group_of_block.reshape([1, further.count, 1]), of_further, "sum"))


@lowers("_grouped_mm", "transformers.grouped_mm_fallback")
def grouped_product(op: Op, lhs: Array, rhs: Array, ends: Array, *options: Any) -> Array:
    """The runs that `ends` marks are of the left operand's rows, of the right one's columns, or else of the depth."""
    _check_order(op, ends)
    if rhs.rank == 3:
        return _product_by_rows(op, lhs, rhs, ends)
    if lhs.rank == 2:
        return _product_by_depth(op, _transposed(op, lhs), rhs, ends)
    flipped = op.giving((op.shape[::-1], op.dtype))
    return _transposed(op, _product_by_rows(flipped, _transposed(op, rhs), _transposed(op, lhs), ends))


@lowers("transformers.grouped_mm_fallback_backward")
def grouped_product_gradients(op: Op, x: Array, weights: Array, ends: Array, gradient: Array) -> tuple[Array, Array]:
    groups, depth, columns = weights.shape  # tracing does not compare the others' sizes with these
    op.require_equal("offsets", ends.shape[0], groups)
    op.require_equal("columns in its input", x.shape[1], depth)
    op.require_equal("rows in its gradient", gradient.shape[0], x.shape[0])
    op.require_equal("columns in its gradient", gradient.shape[1], columns)
    _check_order(op, ends)
    of_x, of_weights = (op.giving(result) for result in op.results)
    return (
        _product_by_rows(of_x, gradient, _transposed(op, weights), ends),
        _product_by_depth(of_weights, x, gradient, ends),
    )
