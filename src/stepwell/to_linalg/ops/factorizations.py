"""Cholesky's, the LU and the QR factorization, and triangular solves, with the conventions of LAPACK.

Each is a loop over the columns of a batch of matrices, `[batch, row, column]`, whose every step updates whole matrices.
"""

from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Expr, apply, compare, select
from stepwell.ir.loops.poly import Shape, Size
from stepwell.to_linalg.builder import control, dtypes
from stepwell.to_linalg.builder.op import Array, Op, as_index, element, scalar
from stepwell.to_linalg.ops.reductions import best_with_position


def _is(relation: str, position: Size, step: Expr) -> Expr:
    return compare(relation, scalar(position, "i64"), step)


def _zeros(op: Op, shape: Shape, dtype: str) -> Array:
    return op.map(shape, lambda _: scalar(0, dtype), dtype)


def _with_column(op: Op, table: Array, step: Expr, column: Array) -> Array:
    """A table `[batch, step]` with new values for one step."""
    return op.map(table.shape, lambda i: select(_is("eq", i[1], step), column.at(i[:1], table.dtype), table.at(i)))


def _first_failure(op: Op, info: Array, step: Expr, fails: Array) -> Array:
    """LAPACK's status: 0, or the first step that failed, counted from 1."""
    number = dtypes.convert(step + 1, "i64", "i32")
    return op.map(info.shape, lambda i: select(compare("eq", info.at(i), 0) & fails.at(i), number, info.at(i)))


def as_matrices(op: Op, x: Array, batch: Shape | None = None, transposes: bool = False) -> Array:
    """An array as a flat batch of matrices in the type to compute in, after it is broadcast to a `batch`."""
    batch, (rows, columns) = x.shape[:-2] if batch is None else batch, x.shape[-2:]
    shape, dtype = (columns, rows) if transposes else (rows, columns), dtypes.widened(x.dtype)
    whole = op.map((*batch, *shape), lambda i: element(x, (*i[:-2], i[-1], i[-2]) if transposes else i, dtype))
    return whole.reshape((poly.product(batch), *shape))


def cholesky(op: Op, a: Array) -> list[Array]:
    """The lower factor, from the lower triangle, and the status."""

    def eliminate(inner: Op, step: Expr, a: Array, info: Array) -> list[Array]:
        k = as_index(step)

        def scaled(i: Shape) -> Expr:
            root = apply("math.sqrt", a.at((i[0], k, k)))
            return select(_is("gt", i[1], step), a.at((*i, k)) / root, select(_is("eq", i[1], step), root, 0))

        def updated(i: Shape) -> Expr:
            rest = select(_is("gt", i[2], step), a.at(i) - column.at(i[:2]) * column.at((i[0], i[2])), a.at(i))
            return select(_is("eq", i[2], step), column.at(i[:2]), rest)

        column, fails = (
            inner.map(a.shape[:2], scaled),
            inner.map(info.shape, lambda i: ~compare("gt", a.at((*i, k, k)), 0)),
        )
        return [inner.map(a.shape, updated), _first_failure(inner, info, step, fails)]

    return control.repeat(op, a.shape[1], [a, _zeros(op, a.shape[:1], "i32")], eliminate)


def lu(op: Op, a: Array) -> list[Array]:
    """Both factors in one matrix, the row that each step swapped with its own, counted from 1, and the status."""
    batch, rows, columns = a.shape

    def eliminate(inner: Op, step: Expr, a: Array, pivots: Array, info: Array) -> list[Array]:
        k = as_index(step)

        def candidate(i: Shape, row: Shape) -> tuple[Expr, Size]:
            return select(_is("lt", row[0], step), -1, abs(a.at((*i, *row, k)))), row[0]

        def swapped(i: Shape, column: Size | Expr) -> Expr:
            below = select(_is("eq", i[1], best.at(i[:1])), displaced.at((i[0], column)), a.at((*i[:2], column)))
            return select(_is("eq", i[1], step), top.at((i[0], column)), below)

        def ratio(i: Shape) -> Expr:
            return swapped(i, k) / select(is_singular.at(i[:1]), 1, top.at((i[0], k)))

        def updated(i: Shape) -> Expr:
            old, factor = swapped(i, i[2]), ratios.at(i[:2])
            new = select(_is("eq", i[2], step), factor, old - factor * top.at((i[0], i[2])))
            return select(_is("gt", i[1], step) & _is("ge", i[2], step), new, old)

        _, best = best_with_position(inner, "max", (batch,), (rows,), a.dtype, candidate)
        top = inner.map((batch, columns), lambda i: a.at((i[0], as_index(best.at(i[:1])), i[1])))
        displaced = inner.map((batch, columns), lambda i: a.at((i[0], k, i[1])))
        is_singular = inner.map((batch,), lambda i: compare("eq", top.at((*i, k)), 0))
        ratios, from_one = inner.map((batch, rows), ratio), inner.map((batch,), lambda i: best.at(i) + 1)
        return [
            inner.map(a.shape, updated),
            _with_column(inner, pivots, step, from_one),
            _first_failure(inner, info, step, is_singular),
        ]

    steps = poly.minimum(rows, columns)
    return control.repeat(op, steps, [a, _zeros(op, (batch, steps), "i32"), _zeros(op, (batch,), "i32")], eliminate)


def permutation(op: Op, pivots: Array, rows: Size) -> Array:
    """For each row of an LU factorization, the row of the matrix that it came from."""

    def follow(index: Shape, position: Shape, row: Expr) -> list[Expr]:
        """Undo one swap, starting from the last."""
        step = pivots.shape[1] - 1 - position[0]
        row = select(expr.before(position[0], 1), scalar(index[1], "i64"), row)
        own, other = scalar(step, "i64"), pivots.at((index[0], step), "i64") - 1
        return [select(compare("eq", row, own), other, select(compare("eq", row, other), own, row))]

    shape = (pivots.shape[0], rows)
    (followed,) = op.fold(shape, pivots.shape[1:], [scalar(0, "i64")], follow)
    return op.map(shape, lambda i: select(expr.before(0, pivots.shape[1]), followed.at(i), scalar(i[1], "i64")))


def solve_triangular(op: Op, a: Array, b: Array, is_lower: bool, is_left: bool, has_unit_diagonal: bool) -> Array:
    """Solve `a x = b`, or else `x a = b`. The batches are broadcast to that of the operator's result."""
    a, b = (as_matrices(op, x, op.shape[:-2], transposes=not is_left) for x in (a, b))
    is_lower, order = is_lower == is_left, b.shape[1]

    def substitute(inner: Op, done: Expr, b: Array) -> list[Array]:
        step = done if is_lower else scalar(order - 1, "i64") - done
        k = as_index(step)

        def solved(i: Shape) -> Expr:
            return b.at((i[0], k, i[1])) if has_unit_diagonal else b.at((i[0], k, i[1])) / a.at((i[0], k, k))

        def updated(i: Shape) -> Expr:
            known = row.at((i[0], i[2]))
            rest = select(_is("gt" if is_lower else "lt", i[1], step), b.at(i) - a.at((*i[:2], k)) * known, b.at(i))
            return select(_is("eq", i[1], step), known, rest)

        row = inner.map((b.shape[0], b.shape[2]), solved)
        return [inner.map(b.shape, updated)]

    (x,) = control.repeat(op, order, [b], substitute)
    return op.finish(as_matrices(op, x, transposes=not is_left))


def _reflected(op: Op, x: Array, vector: Array, scale: Array) -> Array:
    """Apply Householder's reflection `1 - scale v v'` to the columns of matrices."""
    shape = (x.shape[0], x.shape[2])
    sums = op.reduce("sum", shape, x.shape[1:2], x.dtype, lambda i, k: vector.at((i[0], *k)) * x.at((i[0], *k, i[1])))
    return op.map(x.shape, lambda i: x.at(i) - scale.at(i[:1]) * vector.at(i[:2]) * sums.at((i[0], i[2])))


def _vector(op: Op, step: Expr, below: Array) -> Array:
    """A reflection's vector, which is 1 on the diagonal and 0 above it."""
    return op.map(
        below.shape, lambda i: select(_is("gt", i[1], step), below.at(i), scalar(_is("eq", i[1], step), below.dtype))
    )


def qr(op: Op, a: Array) -> list[Array]:
    """The triangular factor with the vectors of the reflections below it, and the scales of those."""
    (batch, rows, columns), dtype = a.shape, a.dtype

    def reflect(inner: Op, step: Expr, a: Array, scales: Array) -> list[Array]:
        k = as_index(step)
        column = inner.map((batch, rows), lambda i: select(_is("ge", i[1], step), a.at((*i, k)), 0))
        first = inner.map((batch,), lambda i: a.at((*i, k, k)))
        tail = inner.reduce(
            "max", (batch,), (rows,), dtype, lambda i, r: select(_is("gt", r[0], step), abs(column.at(i + r)), 0)
        )
        # The length is found from a scaled column, so that no square overflows.
        size = inner.map((batch,), lambda i: dtypes.extremum("max", tail.at(i), abs(first.at(i)), dtype))
        scaled = inner.map(column.shape, lambda i: column.at(i) / size.at(i[:1]))
        squares = inner.reduce("sum", (batch,), (rows,), dtype, lambda i, r: scaled.at(i + r) * scaled.at(i + r))

        def unless_done(i: Shape, value: Expr, otherwise: Expr | int) -> Expr:
            return select(compare("eq", tail.at(i[:1]), 0), otherwise, value)

        def turned(i: Shape) -> Expr:
            length = size.at(i) * apply("math.sqrt", squares.at(i))
            return unless_done(i, -apply("math.copysign", length, first.at(i)), first.at(i))

        def updated(i: Shape) -> Expr:
            stored = select(_is("eq", i[1], step), diagonal.at(i[:1]), vector.at(i[:2]))
            new = select(_is("eq", i[2], step), stored, reflected.at(i))
            return select(_is("ge", i[1], step) & _is("ge", i[2], step), new, a.at(i))

        diagonal = inner.map((batch,), turned)
        gap = inner.map((batch,), lambda i: first.at(i) - diagonal.at(i))
        scale = inner.map((batch,), lambda i: unless_done(i, -gap.at(i) / diagonal.at(i), 0))
        vector = _vector(
            inner, step, inner.map(column.shape, lambda i: unless_done(i, column.at(i) / gap.at(i[:1]), 0))
        )
        reflected = _reflected(inner, a, vector, scale)
        return [inner.map(a.shape, updated), _with_column(inner, scales, step, scale)]

    steps = poly.minimum(rows, columns)
    return control.repeat(op, steps, [a, _zeros(op, (batch, steps), dtype)], reflect)


def times_reflections(op: Op, reflections: Array, scales: Array, x: Array, transposes: bool) -> Array:
    """Multiply matrices, from the left, by the orthogonal factor that `qr` has stored, or by its transpose."""
    count = scales.shape[-1]
    reflections, scales = as_matrices(op, reflections), scales.reshape((x.shape[0], count))

    def reflect(inner: Op, done: Expr, x: Array) -> list[Array]:
        step = done if transposes else scalar(count - 1, "i64") - done
        vector = _vector(inner, step, inner.map(x.shape[:2], lambda i: reflections.at((*i, as_index(step)))))
        return [
            _reflected(inner, x, vector, inner.map(x.shape[:1], lambda i: scales.at((*i, as_index(step)), x.dtype)))
        ]

    return control.repeat(op, count, [x], reflect)[0]


def orthogonal_factor(op: Op, reflections: Array, scales: Array) -> Array:
    """As many columns of the orthogonal factor that `qr` has stored as `reflections` has."""
    shape, dtype = (poly.product(reflections.shape[:-2]), *reflections.shape[-2:]), dtypes.widened(reflections.dtype)
    identity = op.map(shape, lambda i: scalar(expr.equal(i[1], i[2]), dtype))
    return op.giving((reflections.shape, reflections.dtype)).finish(
        times_reflections(op, reflections, scales, identity, False)
    )
