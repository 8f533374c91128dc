"""The product in a mixture of experts: each run of rows is multiplied by a matrix of its own."""

from collections.abc import Callable
from typing import Any

from stepwell.ir.loops import poly
from stepwell.ir.loops.expr import Expr, apply, compare, select
from stepwell.ir.loops.poly import Shape, Size
from stepwell.to_linalg.builder import dtypes
from stepwell.to_linalg.builder.op import Array, Op, scalar
from stepwell.to_linalg.ops.lowering import lowers
from stepwell.to_linalg.ops.views import never_empty

MOST_ROWS = 16  # the most rows in a block: enough to reuse each weight, with little waste where a run ends


def _as_index(value: Expr, size: Size) -> Expr:
    return apply("arith.index_cast", select(compare("lt", value, scalar(size, "i64"), True), value, 0), type="index")


@lowers("_grouped_mm", "transformers.grouped_mm_fallback")
def grouped_product(op: Op, x: Array, weights: Array, ends: Array, *options: Any) -> Array:
    """Multiply each run of rows by its group's matrix. Rows past the last run give zeros.

    The work is a batch of products, each of a block of rows with one group's matrix. A block that spans several groups
    is multiplied for each, and that of block `b` and group `g` is number `b + g`. With few rows, each is a block that
    has one group, so that the matrices which no row needs are not read.
    """
    rows, groups = x.shape[0], weights.shape[0]
    x = never_empty(op, x, 0)
    height = max(1, min(MOST_ROWS, poly.estimate(rows) // max(1, 2 * poly.estimate(groups))))
    stagger = int(height > 1)

    def end(group: Shape) -> Expr:
        return ends.at(group, "i64")

    def is_in_order(group: Shape) -> Expr:
        return compare("le", ends.padded([group[0] - 1], [0], dtype="i64"), end(group))

    def last_product(group: Shape) -> Expr:
        return apply("arith.divsi", end(group), scalar(height, "i64")) + scalar(group[0], "i64")

    def groups_before(count: Size, relation: str, bound: Callable[[Shape], Expr]) -> Array:
        def term(index: Shape, group: Shape) -> Expr:
            return dtypes.convert(compare(relation, bound(group), scalar(index[0], "i64")), "i1", "i64")

        return op.reduce("sum", [count], [groups], "i64", term)

    op.check([groups], is_in_order, "RuntimeError", "the offsets of groups must not fall")
    group_of_row = groups_before(rows, "le", end)
    count = rows // height + groups if stagger else rows
    group_of = groups_before(count, "lt", last_product) if stagger else group_of_row

    def gathered(index: Shape) -> Expr:
        block = scalar(index[0], "i64") - group_of.at(index[:1]) * stagger
        return x.at([_as_index(block * height + scalar(index[1], "i64"), rows), index[2]], op.compute)

    def term(index: Shape, k: Shape) -> Expr:
        matrix = _as_index(group_of.at(index[:1]), groups)
        return blocks.at([*index[:2], *k]) * weights.at([matrix, *k, index[2]], op.compute)

    def value(index: Shape) -> Expr:
        group = group_of_row.at(index[:1])
        position = _as_index(scalar(index[0], "i64") + group * (stagger * height), count * height)
        total = products.reshape([count * height, op.shape[1]]).at([position, index[1]])
        return select(compare("lt", group, scalar(groups, "i64")), total, 0)

    blocks = op.map([count, height, x.shape[1]], gathered)
    products = op.reduce("sum", [count, height, op.shape[1]], x.shape[1:], op.compute, term)
    return op.result(value)
