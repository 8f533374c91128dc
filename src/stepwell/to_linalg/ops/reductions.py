"""Sums, products, extrema, variances and scans along dimensions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Apply, Expr, compare, is_float, select
from stepwell.ir.loops.function import SCAN
from stepwell.ir.loops.poly import Shape, Size
from stepwell.to_linalg.builder import dtypes
from stepwell.to_linalg.builder.op import Array, Op, Scalar, element, scalar
from stepwell.to_linalg.ops.lowering import lowers

Dims = int | Sequence[int] | None


@dataclass(frozen=True)
class Reduction:
    """Some dimensions of a shape, to be reduced. Results keep them with size 1, so that they broadcast back."""

    op: Op
    shape: Shape
    dims: tuple[int, ...]

    @staticmethod
    def of(op: Op, x: Array, dims: Dims) -> "Reduction":
        chosen = [dims] if isinstance(dims, int) else dims or range(x.rank)
        return Reduction(op, x.shape, tuple(sorted({x.axis(dim) for dim in chosen})[: x.rank]))

    @property
    def kept(self) -> Shape:
        return tuple(1 if dim in self.dims else size for dim, size in enumerate(self.shape))

    @property
    def window(self) -> Shape:
        return tuple(self.shape[dim] for dim in self.dims)

    def require_elements(self) -> None:
        self.op.require(expr.before(0, poly.product(self.window)))

    def count(self, dtype: str) -> Expr:
        return scalar(poly.product(self.window), dtype)

    def merge(self, index: Shape, position: Shape) -> Shape:
        return tuple(position[self.dims.index(dim)] if dim in self.dims else i for dim, i in enumerate(index))

    def apply(self, kind: str, dtype: str, term: Callable[[Shape], Expr]) -> Array:
        return self.op.reduce(
            kind, self.kept, self.window, dtype, lambda index, position: term(self.merge(index, position))
        )

    def then(self, array: Array, function: Callable[[Expr], Expr]) -> Array:
        return self.op.map(array.shape, lambda index: function(array.at(index)))

    def mean(self, dtype: str, term: Callable[[Shape], Expr]) -> Array:
        return self.then(self.apply("sum", dtype, term), lambda total: total / self.count(dtype))

    def moments(self, x: Array, dtype: str) -> tuple[Array, Array]:
        """The mean, and the sum of squared distances from it: two passes, since one would cancel badly."""
        mean = self.mean(dtype, lambda index: x.at(index, dtype))

        def square(index: Shape) -> Expr:
            distance = x.at(index, dtype) - element(mean, index, dtype)
            return distance * distance

        return mean, self.apply("sum", dtype, square)


def _reduce(op: Op, kind: str, x: Array, dims: Dims) -> Array:
    def term(index: Shape) -> Expr:
        return dtypes.convert(x.at(index, op.dtype), op.dtype, op.compute)

    reduction = Reduction.of(op, x, dims)
    if kind in ("max", "min"):
        reduction.require_elements()
    return op.finish(reduction.apply(kind, op.compute, term))


def _register(kind: str, whole: str, along: str) -> None:
    lowers(*whole.split())(lambda op, x, *options: _reduce(op, kind, x, None))
    lowers(*along.split())(lambda op, x, dims, *options: _reduce(op, kind, x, dims))


_register("sum", "sum", "sum.dim_IntList")
_register("prod", "prod", "prod.dim_int")
_register("max", "max", "amax")
_register("min", "min", "amin")


def _quantifier(kind: str) -> Callable[..., Array]:
    def lower(op: Op, x: Array, dims: Dims = None, keepdim: bool = False) -> Array:
        reduction = Reduction(op, x.shape, ()) if dims == [] else Reduction.of(op, x, dims)
        return op.finish(reduction.apply(kind, "i1", lambda index: x.at(index, "i1")))

    return lower


lowers("any", "any.dim", "any.dims", "_is_any_true")(_quantifier("max"))
lowers("all", "all.dim", "all.dims", "_is_all_true")(_quantifier("min"))


@lowers("_assert_async", "_assert_async.msg")
def assert_true(op: Op, x: Array, message: str = "an assertion failed") -> None:
    op.check(x.shape, lambda index: x.at(index, "i1"), "RuntimeError", message)


@lowers("mean.dim")
def mean(op: Op, x: Array, dims: Dims, *options: Any) -> Array:
    return op.finish(Reduction.of(op, x, dims).mean(op.compute, lambda index: x.at(index, op.compute)))


lowers("mean")(lambda op, x, dtype: mean(op, x, None))


@lowers("var.correction", "var_mean.correction")
def variance(op: Op, x: Array, dims: Dims, correction: Scalar | None, keepdim: bool) -> tuple[Array, ...]:
    reduction = Reduction.of(op, x, dims)
    average, squares = reduction.moments(x, op.compute)
    freedom = reduction.count(op.compute) - scalar(1 if correction is None else correction, op.compute)
    spread = reduction.then(squares, lambda total: total / select(compare("lt", freedom, 0), 0, freedom))
    return tuple(op.finish(array, number) for number, array in enumerate((spread, average)[: len(op.results)]))


def best_with_position(
    op: Op, kind: str, shape: Shape, window: Shape, dtype: str, candidate: Callable[[Shape, Shape], tuple[Expr, Size]]
) -> tuple[Array, Array]:
    """The extremum of candidates and the position of its first occurrence. The first NaN beats every number."""

    def step(index: Shape, position: Shape, best: Expr, where: Expr) -> list[Expr]:
        value, here = candidate(index, position)
        better = compare("gt" if kind == "max" else "lt", value, best, dtypes.is_unsigned(dtype))
        better |= dtypes.is_nan(value) & ~dtypes.is_nan(best)
        return [select(better, value, best), select(better, scalar(here, "i64"), where)]

    worst = scalar(dtypes.limits(dtype)[kind == "min"], dtype)
    values, positions = op.fold(shape, window, [worst, expr.const(0, "i64")], step)
    return Array(values.tensor, shape, dtype), positions


def _extremum(kind: str, with_values: bool) -> Callable[..., tuple[Array, ...]]:
    def lower(op: Op, x: Array, dim: int | None, keepdim: bool) -> tuple[Array, ...]:
        reduction, dtype = Reduction.of(op, x, dim), dtypes.widened(x.dtype)
        reduction.require_elements()

        def candidate(index: Shape, position: Shape) -> tuple[Expr, Size]:
            return x.at(reduction.merge(index, position), dtype), poly.linearize(position, reduction.window)

        _, positions = best_with_position(op, kind, reduction.kept, reduction.window, dtype, candidate)
        return (_reduce(op, kind, x, dim), op.finish(positions, 1)) if with_values else (op.finish(positions),)

    return lower


for _kind in ("max", "min"):
    lowers(f"{_kind}.dim")(_extremum(_kind, with_values=True))
    lowers(f"arg{_kind}")(_extremum(_kind, with_values=False))


def around(x: Array, dim: int) -> Array:
    """View an array as three dimensions, with `dim` in the middle."""
    dim = x.axis(dim)
    return x.reshape([poly.product(part) for part in (x.shape[:dim], x.shape[dim : dim + 1], x.shape[dim + 1 :])])


def _scan(for_floats: str, for_integers: str) -> Callable[..., Array]:
    def lower(op: Op, x: Array, dim: int, dtype: int | None) -> Array:
        wide = "f64" if op.dtype == "f32" else op.compute  # what PyTorch accumulates in
        x = around(x, dim)
        terms = op.map(x.shape, lambda index: dtypes.convert(x.at(index, op.dtype), op.dtype, wide), wide)
        combiner = f"arith.{for_floats if is_float(wide) else for_integers}"
        return op.finish(op.opaque(SCAN, [terms], [(x.shape, wide)], combiner=combiner)[0])

    return lower


def _running_extremum(kind: str) -> Callable[..., tuple[Array, Array]]:
    def lower(op: Op, x: Array, dim: int) -> tuple[Array, Array]:
        def running(terms: Array, kind: str) -> Array:
            combiner = dtypes.extremum(kind, terms.at((0, 0, 0)), terms.at((0, 0, 0)), terms.dtype)
            assert isinstance(combiner, Apply)
            return op.opaque(SCAN, [terms], [(terms.shape, terms.dtype)], combiner=combiner.name)[0]

        def latest(index: Shape) -> Expr:
            value = x.at(index, op.compute)
            return select(compare("eq", value, best.at(index)) | dtypes.is_nan(value), scalar(index[1], "i64"), 0)

        x = around(x, dim)
        best = running(op.map(x.shape, lambda index: x.at(index, op.compute), op.compute), kind)
        return op.finish(best), op.finish(running(op.map(x.shape, latest), "max"), 1)

    return lower


lowers("cummax")(_running_extremum("max"))
lowers("cummin")(_running_extremum("min"))
lowers("cumsum")(_scan("addf", "addi"))
lowers("cumprod")(_scan("mulf", "muli"))
