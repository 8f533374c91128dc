"""Non-maximum suppression."""

from stepwell.ir.loops import poly
from stepwell.ir.loops.expr import Expr, compare
from stepwell.ir.loops.poly import Shape, Size
from stepwell.to_linalg.builder import control, dtypes
from stepwell.to_linalg.builder.op import Array, as_index, scalar
from stepwell.to_linalg.onnx.convolution import with_shape
from stepwell.to_linalg.onnx.lowering import Node, lowers
from stepwell.to_linalg.ops.data_dependent import Selection
from stepwell.to_linalg.ops.sorting import sort
from stepwell.to_linalg.ops.suppression import suppress


def _extremum(kind: str, a: Expr, b: Expr) -> Expr:
    return dtypes.extremum(kind, a, b, a.type)


@lowers("NonMaxSuppression")
def non_max_suppression(
    op: Node,
    boxes: Array,
    scores: Array,
    max_boxes: Array | None = None,
    overlap: Array | None = None,
    least_score: Array | None = None,
    *,
    center_point_box: int = 0,
) -> Array:
    op.require_equal("dimensions in its scores", scores.rank, 3)
    shape, count = scores.shape, scores.shape[2]
    boxes = with_shape(op, "its boxes", boxes, (shape[0], count, 4))
    if not max_boxes or 0 in shape:
        return op.map([0, 3], lambda _: scalar(0, "i64"))

    def number(x: Array) -> Expr:
        op.require_equal("elements in a threshold", poly.product(x.shape), 1)
        return x.reshape(()).at(())

    limit, threshold = number(max_boxes), number(overlap) if overlap else scalar(0, "f32")
    ranked, order = sort(op.giving((shape, scores.dtype), (shape, "i64")), scores, 2, True)

    def edges(index: Shape, rank: Size | Expr, axis: int) -> tuple[Expr, Expr]:
        a, b = (boxes.at([index[0], as_index(order.at([*index[:2], rank])), axis + k]) for k in (0, 2))
        return (a - b / 2, a + b / 2) if center_point_box else (_extremum("min", a, b), _extremum("max", a, b))

    lows, highs = ([op.map(shape, lambda i: edges(i, i[2], axis)[end]) for axis in (0, 1)] for end in (0, 1))

    candidates = op.map(
        shape, lambda i: compare("gt", ranked.at(i), number(least_score)) if least_score else scalar(1, "i1")
    )
    chosen = Selection(op, suppress(op, lows, highs, candidates, lambda ratio: compare("gt", ratio, threshold), limit))
    (total,) = control.measure(op, [chosen.count])
    offsets, flat = chosen.offsets(total), order.reshape([poly.product(shape)])

    def value(index: Shape) -> Expr:
        offset = offsets.at(index[:1])
        return control.pick(index[1], [*chosen.coordinates(offset)[:2], flat.at([as_index(offset)])])

    return op.map([total, 3], value)
