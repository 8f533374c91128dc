"""Non-maximum suppression of boxes."""

from collections.abc import Callable, Sequence

from stepwell.ir.loops import expr
from stepwell.ir.loops.expr import Expr, compare, select
from stepwell.ir.loops.poly import Shape
from stepwell.to_linalg.builder import control, dtypes
from stepwell.to_linalg.builder.constants import expect
from stepwell.to_linalg.builder.op import Array, Op, Position, as_index, scalar
from stepwell.to_linalg.ops.data_dependent import Selection, take
from stepwell.to_linalg.ops.lowering import lowers
from stepwell.to_linalg.ops.sorting import sort


def suppress(
    op: Op,
    lows: Sequence[Array],
    highs: Sequence[Array],
    candidates: Array,
    is_close: Callable[[Expr], Expr],
    limit: Expr,
) -> Array:
    """Return which boxes are kept. Along the last dimension of every array, the boxes go from the best to the worst.

    `lows` and `highs` have the edges along each axis, and `is_close` tests an intersection over a union. In each of
    at most `limit` rounds, every line of boxes keeps its best remaining one, and drops those that are close to it.
    """
    shape = candidates.shape

    def overlaps(a: Position, b: Shape) -> Expr:
        width, height = (
            dtypes.extremum("min", high.at(a), high.at(b), high.dtype)
            - dtypes.extremum("max", low.at(a), low.at(b), low.dtype)
            for low, high in zip(lows, highs)
        )
        first, second = ((highs[0].at(i) - lows[0].at(i)) * (highs[1].at(i) - lows[1].at(i)) for i in (a, b))
        shared = width * height
        return compare("gt", width, 0) & compare("gt", height, 0) & is_close(shared / (first + second - shared))

    def test(inner: Op, rounds: Array, remaining: Array, kept: Array) -> list[Array]:
        some = inner.reduce("max", (), shape, "i1", lambda _, i: remaining.at(i))
        return [inner.map((), lambda _: some.at(()) & compare("lt", rounds.at(()), limit))]

    def step(inner: Op, rounds: Array, remaining: Array, kept: Array) -> list[Array]:
        last = scalar(shape[-1] - 1, "i64")
        best = inner.reduce(
            "min", shape[:-1], shape[-1:], "i64", lambda i, k: select(remaining.at(i + k), scalar(k[0], "i64"), last)
        )

        def is_best(i: Shape) -> Expr:
            return compare("eq", best.at(i[:-1]), scalar(i[-1], "i64"))

        def remains(i: Shape) -> Expr:
            return remaining.at(i) & ~is_best(i) & ~overlaps((*i[:-1], as_index(best.at(i[:-1]))), i)

        return [
            inner.map((), lambda _: rounds.at(()) + 1),
            inner.map(shape, remains),
            inner.map(shape, lambda i: kept.at(i) | (remaining.at(i) & is_best(i))),
        ]

    start = [op.map((), lambda _: scalar(0, "i64")), candidates, op.map(shape, lambda _: scalar(0, "i1"))]
    return control.loop(op, start, test, step)[2]


@lowers("torchvision.nms")
def non_max_suppression(op: Op, boxes: Array, scores: Array, threshold: float) -> Array:
    if (boxes.rank, scores.rank) != (2, 1):
        raise op.invalid("needs a matrix of boxes and a vector of scores")
    expect(op, expr.equal(boxes.shape[1], 4), "needs 4 numbers for each box")
    expect(op, expr.equal(boxes.shape[0], scores.shape[0]), "needs as many scores as boxes")
    shape, dtype = scores.shape, dtypes.widened(boxes.dtype)
    _, order = sort(op.giving((shape, scores.dtype), (shape, "i64")), scores, 0, True)
    edges = [op.map(shape, lambda i: boxes.at((as_index(order.at(i)), corner), dtype)) for corner in range(4)]

    def is_close(ratio: Expr) -> Expr:
        return compare("gt", dtypes.convert(ratio, dtype, "f64"), threshold)

    everything = op.map(shape, lambda _: scalar(True, "i1"))
    chosen = Selection(op, suppress(op, edges[:2], edges[2:], everything, is_close, scalar(shape[0], "i64")))
    return take(op, order, chosen.offsets(control.bind(op, chosen.count, op.shape[0])))
