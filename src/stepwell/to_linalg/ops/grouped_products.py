"""The product in a mixture of experts: each run of rows is multiplied by a matrix of its own."""

from collections.abc import Callable
from typing import Any

from stepwell.ir.loops import poly
from stepwell.ir.loops.expr import Expr, apply, compare, select
from stepwell.ir.loops.function import SCAN
from stepwell.ir.loops.poly import Shape, Size
from stepwell.to_linalg.builder import dtypes
from stepwell.to_linalg.builder.op import Array, Op, scalar
from stepwell.to_linalg.ops.lowering import lowers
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


@lowers("_grouped_mm", "transformers.grouped_mm_fallback")
def grouped_product(op: Op, x: Array, weights: Array, ends: Array, *options: Any) -> Array:
    """Multiply each run of rows by its group's matrix. Rows past the last run give zeros.

    Each run is filled up to whole blocks, and the work is a batch of products, each of one block with its group's
    matrix. So a matrix that no row needs is not read. The blocks are as many as any runs could need. Their rows that
    are left over are masked, so that a schedule can skip them.
    """
    rows, groups = x.shape[0], weights.shape[0]
    x, height = never_empty(op, x, 0), _block_height(rows, groups)
    count = poly.minimum(rows, (rows + groups * (height - 1)) // height)
    step = scalar(height, "i64")

    def start(group: Size) -> Expr:
        return apply("arith.minsi", ends.padded([group - 1], [0], dtype="i64"), scalar(rows, "i64"))

    def end(group: Size) -> Expr:
        return apply("arith.minsi", ends.at([group], "i64"), scalar(rows, "i64"))

    def blocks_of(group: Size) -> Expr:
        return apply("arith.divsi", end(group) - start(group) + (step - 1), step)

    def counted(size: Size, holds: Callable[[Expr, Size], Expr]) -> Array:
        """For each number below a size, how many groups meet a condition with it."""

        def term(index: Shape, group: Shape) -> Expr:
            return dtypes.convert(holds(scalar(index[0], "i64"), group[0]), "i1", "i64")

        return op.reduce("sum", [size], [groups], "i64", term)

    def is_in_order(group: Shape) -> Expr:
        return compare("le", ends.padded([group[0] - 1], [0], dtype="i64"), ends.at(group, "i64"))

    op.check([groups], is_in_order, "RuntimeError", "the offsets of groups must not fall")
    own_blocks = op.map([1, groups, 1], lambda index: blocks_of(index[1]))
    (last_blocks,) = op.opaque(SCAN, [own_blocks], [(own_blocks.shape, "i64")], combiner="arith.addi")
    last_blocks = last_blocks.reshape([groups])
    # What to add to the number of a row, for its place among the blocks' rows.
    shifts = op.map([groups], lambda g: (last_blocks.at(g) - blocks_of(g[0])) * step - start(g[0]))
    group_of_row = counted(rows, lambda row, group: compare("le", end(group), row))
    group_of_block = counted(count, lambda block, group: compare("le", last_blocks.at([group]), block))

    def first_row(block: Shape) -> Expr:
        return scalar(block[0] * height, "i64") - shifts.at([_as_index(group_of_block.at(block), groups)])

    def rows_left(block: Shape) -> Expr:
        """Of a block's run, from the block's first row on."""
        group = group_of_block.at(block)
        left = apply("arith.minsi", ends.at([_as_index(group, groups)], "i64"), scalar(rows, "i64")) - firsts.at(block)
        return select(compare("lt", group, scalar(groups, "i64")), left, 0)

    def gathered(index: Shape) -> Expr:
        return x.at([_as_index(firsts.at(index[:1]) + scalar(index[1], "i64"), rows), index[2]], op.compute)

    def masked(index: Shape) -> Expr:
        return select(compare("lt", scalar(index[1], "i64"), lengths.at(index[:1])), sums.at(index), 0)

    def term(index: Shape, k: Shape) -> Expr:
        matrix = _as_index(group_of_block.at(index[:1]), groups)
        return blocks.at([*index[:2], *k]) * weights.at([matrix, *k, index[2]], op.compute)

    def value(index: Shape) -> Expr:
        group = group_of_row.at(index[:1])
        place = _as_index(scalar(index[0], "i64") + shifts.at([_as_index(group, groups)]), count * height)
        total = products.reshape([count * height, op.shape[1]]).at([place, index[1]])
        return select(compare("lt", group, scalar(groups, "i64")), total, 0)

    firsts = op.map([count], first_row)
    lengths = op.map([count], rows_left)
    blocks = op.map([count, height, x.shape[1]], gathered)
    sums = op.reduce("sum", [count, height, op.shape[1]], x.shape[1:], op.compute, term)
    products = op.map(sums.shape, masked) if height != 1 else sums
    return op.result(value)
