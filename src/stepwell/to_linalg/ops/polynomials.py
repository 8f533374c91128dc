"""The classical orthogonal polynomials, by their recurrences. Each element may have a degree of its own."""

import functools
from collections.abc import Callable
from typing import TypeAlias

from stepwell.ir.loops.expr import Expr, apply, compare, select
from stepwell.to_linalg.builder import control, dtypes
from stepwell.to_linalg.builder.op import Array, Op, Operand, element, scalar
from stepwell.to_linalg.ops.lowering import lowers

# From `x`, a degree `k`, and the polynomials of degrees `k` and `k - 1`, to that of degree `k + 1`.
Recurrence: TypeAlias = Callable[[Expr, Expr, Expr, Expr], Expr]


def _polynomial(
    first: Callable[[Expr], Expr], following: Recurrence, is_shifted: bool, op: Op, x: Operand, n: Operand
) -> Array:
    """Evaluate in f64 the polynomials that are 1 for degree 0, and `first` for degree 1. A negative degree gives 0."""
    places = op.map(op.shape, lambda i: element(x, i, "f64") * 2 - 1 if is_shifted else element(x, i, "f64"))
    degrees = op.map(op.shape, lambda i: dtypes.convert(element(n, i, op.compute), op.compute, "i64"))
    highest = op.reduce("max", (), op.shape, "i64", lambda _, i: degrees.at(i[: len(op.shape)]))

    def step(inner: Op, done: Expr, current: Array, previous: Array) -> list[Array]:
        k = scalar(done + 1, "f64")
        following_ones = inner.map(op.shape, lambda i: following(places.at(i), k, current.at(i), previous.at(i)))
        kept = inner.map(
            op.shape, lambda i: select(compare("gt", degrees.at(i), done + 1), following_ones.at(i), current.at(i))
        )
        return [kept, current]

    start = [op.map(op.shape, lambda i: first(places.at(i))), op.map(op.shape, lambda _: scalar(1, "f64"))]
    values, _ = control.repeat(op, apply("arith.maxsi", highest.at(()), scalar(1, "i64")) - 1, start, step)
    return op.result(
        lambda i: select(compare("gt", degrees.at(i), 0), values.at(i), scalar(compare("eq", degrees.at(i), 0), "f64"))
    )


def _register(name: str, first: Callable[[Expr], Expr], following: Recurrence, is_shifted: bool = False) -> None:
    names = (f"special_{name}{overload}" for overload in ("", ".x_scalar", ".n_scalar"))
    lowers(*names)(functools.partial(_polynomial, first, following, is_shifted))


def _chebyshev(x: Expr, k: Expr, current: Expr, previous: Expr) -> Expr:
    return 2 * x * current - previous


for _kind, (_slope, _constant) in {"t": (1, 0), "u": (2, 0), "v": (2, -1), "w": (2, 1)}.items():
    _first = functools.partial(lambda slope, constant, x: x * slope + constant, _slope, _constant)
    _register(f"chebyshev_polynomial_{_kind}", _first, _chebyshev)
    _register(f"shifted_chebyshev_polynomial_{_kind}", _first, _chebyshev, is_shifted=True)
_register("hermite_polynomial_h", lambda x: 2 * x, lambda x, k, p, q: 2 * (x * p - k * q))
_register("hermite_polynomial_he", lambda x: x, lambda x, k, p, q: x * p - k * q)
_register("laguerre_polynomial_l", lambda x: 1 - x, lambda x, k, p, q: ((2 * k + 1 - x) * p - k * q) / (k + 1))
_register("legendre_polynomial_p", lambda x: x, lambda x, k, p, q: ((2 * k + 1) * x * p - k * q) / (k + 1))
