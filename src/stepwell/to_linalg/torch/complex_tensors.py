"""PyTorch's operators on complex tensors, and its Fourier transforms.

These take the place of the real lowerings wherever an argument or a result is complex.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from stepwell.ir.loops import poly
from stepwell.ir.loops.expr import Expr, apply
from stepwell.ir.loops.poly import Size
from stepwell.to_linalg.builder import dtypes
from stepwell.to_linalg.builder.complex_arrays import Complex, as_pairs, from_pairs, of_parts, pairs_type, part_of
from stepwell.to_linalg.builder.op import Array, Op, scalar
from stepwell.to_linalg.ops import complex_math, contractions, fourier
from stepwell.to_linalg.ops.complex_math import Number, equal, pointwise
from stepwell.to_linalg.ops.lowering import Lowering, lowering_of, lowers

COMPLEX_LOWERINGS: dict[str, Callable[..., Any]] = {}
COMPLEX_NUMBER = "stepwell.complex_number"  # a constant from its two parts, since the dialect has none
lowers(COMPLEX_NUMBER)(lambda op, real, imag: complex(real, imag))


def _lowers(*names: str) -> Callable[[Lowering], Lowering]:
    return lowers(*names, table=COMPLEX_LOWERINGS)


def _by_parts(name: str, places: Sequence[int], op: Op, *arguments: Any) -> Complex | Array:
    """Lower an operator that is linear in the arguments at some places, for one part after the other."""

    def read(value: Any, part: int) -> Any:
        if op.dtype == "i1" and isinstance(value, Complex):
            return pointwise(op.giving((value.shape, "i1")), lambda z: ~equal(z, z.like(0)), value)
        return part_of(op, value, part)

    def lower(part: int) -> Any:
        own = [read(value, part) if place in places else value for place, value in enumerate(arguments)]
        return lowering_of(name, own)(of_parts(op), *own)

    return Complex(lower(0), lower(1)) if op.dtype in dtypes.COMPLEX else lower(0)


_LINEAR = {
    (): """empty.memory_format empty_like empty_permuted empty_strided new_empty_strided new_zeros zeros zeros_like
        _efficientzerotensor""",
    (0,): """_neg_view _to_copy _unsafe_index.Tensor _unsafe_view alias as_strided cat clone cumsum detach diagonal
        embedding expand flip gather index.Tensor index_select lift_fresh_copy masked_select mean mean.dim neg permute
        prims.convert_element_type repeat scalar_tensor select.int slice.Tensor squeeze squeeze.dim squeeze.dims sum
        sum.dim_IntList t transpose.int unfold unsqueeze view""",
    (1,): "copy fill.Scalar fill.Tensor full full_like",
    (0, 1): "select_scatter slice_scatter",
    (0, 2): "_unsafe_index_put constant_pad_nd index_put masked_fill.Scalar masked_fill.Tensor masked_scatter",
    (0, 3): "scatter.src scatter.value scatter_add",
    (1, 2): "where.self",
}
for _places, _names in _LINEAR.items():
    for _name in _names.split():
        _lowers(_name)(functools.partial(_by_parts, _name, _places))


def _as_pairs(name: str, op: Op, *arguments: Any) -> tuple[Any, ...]:
    """Lower a branch, a loop or the call of a layer, through which complex tensors pass as their pairs."""
    given = [[as_pairs(op, item) for item in x] if isinstance(x, list) else as_pairs(op, x) for x in arguments]
    results = lowering_of(name, given)(op.giving(*(pairs_type(*type) for type in op.results)), *given)
    return tuple(from_pairs(op, result, dtype) for result, (_, dtype) in zip(results, op.results))


for _name in ("higher_order.cond", "higher_order.while_loop", "stepwell.call_layer"):
    _lowers(_name)(functools.partial(_as_pairs, _name))


def _register(names: str, function: Callable[..., Number | Expr]) -> None:
    _lowers(*names.split())(lambda op, *operands: pointwise(op, function, *operands))


for _name, _function in complex_math.FUNCTIONS.items():
    _register(_name, _function)
_register("add.Tensor add.Scalar", lambda a, b, alpha: a + b * alpha)
_register("sub.Tensor sub.Scalar", lambda a, b, alpha: a - b * alpha)
_register("rsub.Tensor rsub.Scalar", lambda a, b, alpha: b - a * alpha)
_register("mul.Tensor mul.Scalar", operator.mul)
_register("div.Tensor div.Scalar true_divide.Tensor true_divide.Scalar", operator.truediv)
_register("reciprocal", lambda z: z.like(1) / z)
_register("pow.Tensor_Tensor pow.Scalar", complex_math.power)
_register("abs", abs)
_register("eq.Tensor eq.Scalar", equal)
_register("ne.Tensor ne.Scalar", lambda a, b: ~equal(a, b))
_register("isnan", lambda z: dtypes.is_nan(z.real) | dtypes.is_nan(z.imag))
_register("complex", lambda a, b: Number(a.real, b.real))
_register("_conj _conj_physical", lambda z: Number(z.real, -z.imag))
_lowers("ones", "ones_like", "new_ones")(lambda op, *options: _by_parts("scalar_tensor", [0], op, 1))
_lowers("view_as_real")(as_pairs)
_lowers("view_as_complex")(Complex.of_pairs)


@_lowers("pow.Tensor_Scalar")
def power(op: Op, base: Any, exponent: Any) -> Complex | Array:
    if exponent in (2, 3):
        return pointwise(op, lambda z: z * z * z if exponent == 3 else z * z, base)
    return pointwise(op, complex_math.power, base, exponent)


@_lowers("mm", "bmm")
def matmul(op: Op, a: Complex, b: Complex) -> Complex:
    return complex_math.product(op, functools.partial(contractions.matmul, of_parts(op)), a, b)


@_lowers("addmm", "baddbmm")
def addmm(op: Op, bias: Any, a: Complex, b: Complex, beta: Any, alpha: Any) -> Complex | Array:
    return pointwise(op, lambda z, x, p, q: z * p + x * q, matmul(op, a, b), 0 if beta == 0 else bias, alpha, beta)


def _transformed(op: Op, pairs: Array, dims: Sequence[int], normalization: int, is_inverse: bool, half: str) -> Array:
    """`normalization` is 1 to divide by the root of the number of points, 2 to divide by that number, and else 0."""
    dims = [dim % (pairs.rank - 1) for dim in dims]
    lengths = [(op.shape if half == "input" else pairs.shape)[dim] for dim in dims]
    points = scalar(poly.product(lengths), "f64")
    scale = (None, apply("math.rsqrt", points), 1 / points)[normalization]
    return fourier.transform_along(op, pairs, dims, lengths, is_inverse, half, scale)


@_lowers("_fft_c2c")
def complex_transform(op: Op, x: Complex, dims: Sequence[int], normalization: int, forward: bool) -> Complex:
    return Complex.of_pairs(op, _transformed(op, as_pairs(op, x), dims, normalization, not forward, ""))


@_lowers("_fft_r2c")
def real_transform(op: Op, x: Array, dims: Sequence[int], normalization: int, onesided: bool) -> Complex:
    pairs = _transformed(op, x.reshape((*x.shape, 1)), dims, normalization, False, "result" * onesided)
    return Complex.of_pairs(op, pairs.reshape((*op.shape, 2)))


@_lowers("_fft_c2r")
def inverse_real_transform(op: Op, x: Complex, dims: Sequence[int], normalization: int, length: Size) -> Array:
    return _transformed(op, as_pairs(op, x), dims, normalization, True, "input").reshape(op.shape)
