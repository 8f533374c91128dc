"""Operators that make tensors from numbers."""

from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Expr, apply, compare, is_float, select
from stepwell.ir.loops.poly import Shape
from stepwell.to_linalg.builder import dtypes
from stepwell.to_linalg.builder.constants import expect, folded, resolve, vector
from stepwell.to_linalg.builder.op import Array, scalar, word
from stepwell.to_linalg.onnx.arguments import least, listed, most, single, step_count
from stepwell.to_linalg.onnx.lowering import Node, lowers, takes_sequences
from stepwell.to_linalg.onnx.reshaping import counts


@lowers("Constant")
def constant(
    op: Node,
    *,
    value: Array | None = None,
    value_int: int | None = None,
    value_ints: list[int] | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
) -> Array:
    for one, several, dtype in ((value_int, value_ints, "i64"), (value_float, value_floats, "f32")):
        if one is not None:
            return vector(op, [one], dtype).reshape(())
        if several is not None:
            return vector(op, several, dtype)
    if not value:
        raise op.invalid("has no value")
    return value


@lowers("Shape")
def shape(op: Node, x: Array, *, start: int = 0, end: int | None = None) -> Array:
    return vector(op, x.shape[start:end])


@takes_sequences
@lowers("Identity")
def identity(op: Node, x: Array) -> Array:
    return x


@lowers("Size")
def size(op: Node, x: Array) -> Array:
    return vector(op, [poly.product(x.shape)]).reshape(())


@lowers("ConstantOfShape")
def constant_of_shape(op: Node, shape: Array, *, value: Array | None = None) -> Array:
    fill = single(op, value, "value") if value else scalar(0, "f32")
    return op.map(counts(op, listed(op, shape, "shape"), "size"), lambda _: fill, value.dtype if value else "f32")


@lowers("Range")
def range_(op: Node, start: Array, limit: Array, delta: Array, *, stash_type: int = 1) -> Array:
    dtype = dtypes.widened(start.dtype) if is_float(start.dtype) else "i64"
    first, end, step = (single(op, x, "each of start, limit and delta", dtype) for x in (start, limit, delta))
    expect(op, compare("ne", step, 0), "has a delta of 0")
    if is_float(dtype):
        steps = apply("math.ceil", dtypes.convert(end - first, dtype, "f64") / dtypes.convert(step, dtype, "f64"))
        expect(op, compare("lt", steps, 2.0**50), "has a length that is too large, or is not a number")
        count = most(dtypes.convert(steps, "f64", "i64"), 0)
    else:
        count = step_count(end - first, step)
    origin, stride = folded(op, [first, step])

    def value(index: Shape) -> Expr:
        if is_float(dtype) or isinstance(origin, Expr) or isinstance(stride, Expr):
            return dtypes.convert(first + scalar(index[0], dtype) * step, dtype, start.dtype)
        return scalar(origin + index[0] * stride, start.dtype)

    return op.map(resolve(op, [count]), value, start.dtype)


@lowers("EyeLike")
def eye_like(op: Node, x: Array, *, dtype: int | None = None, k: int = 0) -> Array:
    if x.rank != 2:
        raise op.invalid(f"takes a matrix, not rank {x.rank}")
    name = x.dtype if dtype is None else op.element_type(dtype)
    return op.map(x.shape, lambda i: dtypes.convert(expr.equal(i[0] + k, i[1]), "i1", name), name)


@lowers("Trilu")
def triangle(op: Node, x: Array, k: Array | None = None, *, upper: int = 1) -> Array:
    if x.rank < 2:
        raise op.invalid(f"takes matrices, not rank {x.rank}")
    (offset,) = folded(op, [most(least(single(op, k, "k", "i64"), 2**60), -(2**60))]) if k else (0,)

    def value(index: Shape) -> Expr:
        row, column = index[-2:]
        if isinstance(offset, Expr):
            is_kept = compare("ge" if upper else "le", word(column - row), offset)
        else:
            is_kept = expr.before(row + offset, column + 1) if upper else expr.before(column, row + offset + 1)
        return select(is_kept, x.at(index), 0)

    return op.map(x.shape, value, x.dtype)
