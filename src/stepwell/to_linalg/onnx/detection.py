"""Non-maximum suppression."""

from stepwell.ir.loops import poly
from stepwell.ir.loops.expr import Expr, apply, compare, select
from stepwell.ir.loops.poly import Shape, Size
from stepwell.to_linalg.builder import control, dtypes
from stepwell.to_linalg.builder.op import Array, Op, scalar
from stepwell.to_linalg.onnx.convolution import require_equal, with_shape
from stepwell.to_linalg.onnx.lowering import Node, lowers
from stepwell.to_linalg.ops.data_dependent import Selection
from stepwell.to_linalg.ops.sorting import sort


def _as_index(value: Expr) -> Expr:
    return apply("arith.index_cast", value, type="index")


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
    """Select boxes in rounds.

    In each round, every class of every image keeps its best remaining box and drops those that overlap it.
    """
    require_equal(op, "dimensions in its scores", scores.rank, 3)
    shape, count = scores.shape, scores.shape[2]
    boxes = with_shape(op, "its boxes", boxes, (shape[0], count, 4))
    if not max_boxes or 0 in shape:
        return op.map([0, 3], lambda _: scalar(0, "i64"))

    def number(x: Array) -> Expr:
        require_equal(op, "elements in a threshold", poly.product(x.shape), 1)
        return x.reshape(()).at(())

    limit, threshold = number(max_boxes), number(overlap) if overlap else scalar(0, "f32")
    ranked, order = sort(op.giving((shape, scores.dtype), (shape, "i64")), scores, 2, True)

    def edges(index: Shape, rank: Size | Expr, axis: int) -> tuple[Expr, Expr]:
        a, b = (boxes.at([index[0], _as_index(order.at([*index[:2], rank])), axis + k]) for k in (0, 2))
        return (a - b / 2, a + b / 2) if center_point_box else (_extremum("min", a, b), _extremum("max", a, b))

    lows, highs = ([op.map(shape, lambda i: edges(i, i[2], axis)[end]) for axis in (0, 1)] for end in (0, 1))

    def overlaps(a: tuple[Size | Expr, ...], b: Shape) -> Expr:
        sides = [
            _extremum("min", high.at(a), high.at(b)) - _extremum("max", low.at(a), low.at(b))
            for low, high in zip(lows, highs)
        ]
        first, second = ((highs[0].at(i) - lows[0].at(i)) * (highs[1].at(i) - lows[1].at(i)) for i in (a, b))
        shared = sides[0] * sides[1]
        meets = compare("gt", sides[0], 0) & compare("gt", sides[1], 0)
        return meets & compare("gt", shared / (first + second - shared), threshold)

    def test(inner: Op, rounds: Array, remaining: Array, kept: Array) -> list[Array]:
        some = inner.reduce("max", (), shape, "i1", lambda _, i: remaining.at(i))
        return [inner.map((), lambda _: some.at(()) & compare("lt", rounds.at(()), limit))]

    def step(inner: Op, rounds: Array, remaining: Array, kept: Array) -> list[Array]:
        last = scalar(count - 1, "i64")
        best = inner.reduce(
            "min", shape[:2], [count], "i64", lambda i, k: select(remaining.at(i + k), scalar(k[0], "i64"), last)
        )

        def is_best(i: Shape) -> Expr:
            return compare("eq", best.at(i[:2]), scalar(i[2], "i64"))

        return [
            inner.map((), lambda _: rounds.at(()) + 1),
            inner.map(
                shape, lambda i: remaining.at(i) & ~is_best(i) & ~overlaps((*i[:2], _as_index(best.at(i[:2]))), i)
            ),
            inner.map(shape, lambda i: kept.at(i) | (remaining.at(i) & is_best(i))),
        ]

    start = [
        op.map((), lambda _: scalar(0, "i64")),
        op.map(shape, lambda i: compare("gt", ranked.at(i), number(least_score)) if least_score else scalar(1, "i1")),
        op.map(shape, lambda _: scalar(0, "i1")),
    ]
    chosen = Selection(op, control.loop(op, start, test, step)[2])
    (total,) = control.measure(op, [chosen.count])
    offsets, flat = chosen.offsets(total), order.reshape([poly.product(shape)])

    def value(index: Shape) -> Expr:
        offset = offsets.at(index[:1])
        return control.pick(index[1], [*chosen.coordinates(offset)[:2], flat.at([_as_index(offset)])])

    return op.map([total, 3], value)
