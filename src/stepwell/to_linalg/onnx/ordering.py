"""Operators that go through a dimension in order, or put it in order."""

from stepwell.ir.loops.expr import Apply, compare, select
from stepwell.ir.loops.function import SCAN
from stepwell.ir.loops.poly import Shape
from stepwell.to_linalg.builder import dtypes
from stepwell.to_linalg.builder.constants import expect, resolve
from stepwell.to_linalg.builder.op import Array, with_item, word
from stepwell.to_linalg.onnx.arguments import checked_axes, product, single
from stepwell.to_linalg.onnx.gathering import axis_of
from stepwell.to_linalg.onnx.lowering import Node, lowers
from stepwell.to_linalg.onnx.reshaping import counts
from stepwell.to_linalg.ops import sorting


@lowers("TopK")
def top_k(
    op: Node, x: Array, given: Array | None = None, *, axis: int = -1, k: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Array, ...]:
    axis, wanted = axis_of(op, x, axis), single(op, given, "k", "i64") if given else word(k)
    expect(op, compare("le", wanted, word(x.shape[axis])), "has a k that is larger than its dimension")
    (count,) = counts(op, [wanted], "k")
    shape = with_item(x.shape, axis, count)
    return sorting.top_k(op.giving((shape, x.dtype), (shape, "i64")), x, count, axis, bool(largest), True)


def _register_scan(name: str, kind: str) -> None:
    @lowers(name)
    def lower(op: Node, x: Array, axis: Array, *, exclusive: int = 0, reverse: int = 0) -> Array:
        (chosen,) = checked_axes(op, [single(op, axis, "axis", "i64")], x.rank)
        parts = [
            product(select(compare(relation, chosen, dim), word(size), 1) for dim, size in enumerate(x.shape))
            for relation in ("gt", "eq", "lt")
        ]
        lines, dtype = x.reshape(resolve(op, parts)), dtypes.widened(x.dtype)

        def turned(index: Shape) -> Shape:
            return with_item(index, 1, lines.shape[1] - 1 - index[1]) if reverse else index

        terms = op.map(lines.shape, lambda index: lines.at(turned(index), dtype), dtype)
        if exclusive:
            shifted, start = terms, dtypes.neutral(kind, dtype)
            terms = op.map(lines.shape, lambda i: shifted.padded(with_item(i, 1, i[1] - 1), [1], start), dtype)
        combiner = dtypes.combine(kind, terms.at((0, 0, 0)), terms.at((0, 0, 0)), dtype)
        assert isinstance(combiner, Apply)
        (totals,) = op.opaque(SCAN, [terms], [(lines.shape, dtype)], combiner=combiner.name)
        return op.map(lines.shape, lambda index: totals.at(turned(index), x.dtype), x.dtype).reshape(x.shape)


_register_scan("CumSum", "sum")
_register_scan("CumProd", "prod")
