"""Operations on complex tensors, and Fourier transforms.

These take the place of the real lowerings wherever an operand or a result is complex.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from stepwell.ir.loops import poly
from stepwell.ir.loops.expr import Expr, byte_width
from stepwell.to_linalg.builder import constants, dtypes
from stepwell.to_linalg.builder.complex_arrays import Complex, as_pairs, from_pairs, of_parts, pairs_type, part_of
from stepwell.to_linalg.builder.dense import complex_elements
from stepwell.to_linalg.builder.op import Array, scalar
from stepwell.to_linalg.ops import complex_math, fourier
from stepwell.to_linalg.ops.complex_math import Number
from stepwell.to_linalg.stablehlo.lowering import LOWERINGS, Node, Region

# Each takes a `Node`, the operands, and the attributes that the real lowering, or else itself, has parameters for.
COMPLEX_LOWERINGS: dict[str, Callable[..., Any]] = {}


def _only(results: Array | Sequence[Array]) -> Array:
    return results if isinstance(results, Array) else results[0]


def _by_parts(name: str, op: Node, *operands: Any, **attributes: Any) -> Complex:
    """Lower an operation that is linear in its complex operands, for one part after the other."""
    if len(op.results) != 1 or any(region.combiner != "add" and region.passes != [1] for region in op.regions):
        raise op.unsupported("combines complex numbers by anything but a sum, which is not supported")

    def add(inner: Node, a: Array, b: Array) -> list[Array]:
        return [inner.map((), lambda _: a.at(()) + b.at(()))]

    regions = [Region(add, "add", [None]) if r.combiner else Region(lambda _, a, b: [b], "", [1]) for r in op.regions]
    parts = replace(of_parts(op), regions=regions)
    given = ([part_of(op, x, part) if isinstance(x, Complex) else x for x in operands] for part in range(2))
    real, imag = (_only(LOWERINGS[name](parts, *own, **attributes)) for own in given)
    return Complex(real, imag)


def _as_pairs(name: str, op: Node, *operands: Any, **attributes: Any) -> list[Any]:
    """Lower a branch or a loop, through which complex tensors pass as their pairs."""
    paired = op.giving(*(pairs_type(*type) for type in op.results))
    results = LOWERINGS[name](paired, *(as_pairs(op, x) for x in operands), **attributes)
    return [from_pairs(op, result, dtype) for result, (_, dtype) in zip(results, op.results)]


def _product(name: str, op: Node, a: Any, b: Any, *others: Any, **attributes: Any) -> Complex:
    def multiply(x: Array, y: Array) -> Array:
        return _only(LOWERINGS[name](of_parts(op), x, y, *others, **attributes))

    return complex_math.product(op, multiply, *(Complex(part_of(op, x, 0), part_of(op, x, 1)) for x in (a, b)))


_LINEAR = """broadcast broadcast_in_dim concatenate dynamic_broadcast_in_dim dynamic_gather dynamic_pad dynamic_reshape
    dynamic_slice dynamic_update_slice gather pad real_dynamic_slice reduce reduce_window reshape reverse scatter select
    slice transpose"""
for _names, _lower in (
    (_LINEAR, _by_parts),
    ("case if optimization_barrier sdy.sharding_constraint while @Sharding", _as_pairs),
    ("convolution dot dot_general dynamic_conv", _product),
):
    COMPLEX_LOWERINGS |= {name: functools.partial(_lower, name) for name in _names.split()}


def _pointwise(function: Callable[..., Number | Expr], op: Node, *operands: Any) -> Complex | Array:
    return complex_math.pointwise(op.giving((op.common(*(x.shape for x in operands)), op.dtype)), function, *operands)


_SPELLINGS = {"cos": "cosine", "sin": "sine", "exp": "exponential", "expm1": "exponential_minus_one"}
_SPELLINGS |= {"log1p": "log_plus_one", "sigmoid": "logistic"}
_FUNCTIONS: dict[str, Callable[..., Number | Expr]] = {
    **{_SPELLINGS.get(name, name): function for name, function in complex_math.FUNCTIONS.items()},
    "abs": abs,
    "add": operator.add,
    "complex": lambda a, b: Number(a.real, b.real),
    "divide": operator.truediv,
    "imag": lambda z: z.imag,
    "multiply": operator.mul,
    "negate": operator.neg,
    "power": complex_math.power,
    "real": lambda z: z.real,
    "sign": complex_math.sign,
    "subtract": operator.sub,
}
COMPLEX_LOWERINGS |= {name: functools.partial(_pointwise, function) for name, function in _FUNCTIONS.items()}


def _compare(op: Node, a: Complex, b: Complex, *, comparison_direction: str, compare_type: str = "") -> Complex | Array:
    if comparison_direction not in ("EQ", "NE"):
        raise op.unsupported("orders complex numbers, which is not supported")
    return _pointwise(lambda x, y: complex_math.equal(x, y) ^ (comparison_direction == "NE"), op, a, b)


def _convert(op: Node, x: Any) -> Complex | Array:
    real, imag = (LOWERINGS["convert"](of_parts(op), part_of(op, x, part)) for part in range(2))
    return Complex(real, imag) if op.dtype in dtypes.COMPLEX else _only(real)


def complex_constant(op: Node, operation: Any) -> Complex:
    dtype, shape = dtypes.COMPLEX[op.dtype], operation.result.type.shape
    numbers = complex_elements(operation, byte_width(dtype))
    return Complex(*(constants.constant(op, part.copy(), shape, dtype) for part in (numbers.real, numbers.imag)))


def _iota(op: Node, shape: Array | None = None, *, iota_dimension: int) -> Complex | Array:
    return _convert(op, LOWERINGS["iota"](of_parts(op), shape, iota_dimension=iota_dimension))


def _transform(op: Node, x: Any, *, fft_type: str, fft_length: Sequence[int]) -> Complex | Array:
    half, is_inverse = {"RFFT": "result", "IRFFT": "input"}.get(fft_type, ""), fft_type.startswith("I")
    dims = range(len(x.shape) - len(fft_length), len(x.shape))
    pairs = as_pairs(op, x) if isinstance(x, Complex) else x.reshape((*x.shape, 1))
    scale = 1 / scalar(poly.product(fft_length), "f64") if is_inverse else None
    result = fourier.transform_along(op, pairs, dims, fft_length, is_inverse, half, scale)
    return result.reshape(result.shape[:-1]) if half == "input" else Complex.of_pairs(op, result)


COMPLEX_LOWERINGS |= {"compare": _compare, "convert": _convert, "fft": _transform}
COMPLEX_LOWERINGS |= {"iota": _iota, "dynamic_iota": _iota}
COMPLEX_LOWERINGS["get_dimension_size"] = lambda op, x, **given: LOWERINGS["get_dimension_size"](op, x.real, **given)
