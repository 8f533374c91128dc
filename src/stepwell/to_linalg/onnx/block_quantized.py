"""ONNX Runtime's product and gather for weights of a few bits, which have a scale for each block of elements.

Each is one elementwise operation that dequantizes the weight, and then an ordinary product or gather.
"""

from collections.abc import Sequence

from stepwell.ir.loops import poly
from stepwell.ir.loops.expr import Expr, apply, compare, is_float, select
from stepwell.ir.loops.poly import Shape, Size
from stepwell.to_linalg.builder import dtypes
from stepwell.to_linalg.builder.op import Array, Position, as_index, element, scalar, with_item, word
from stepwell.to_linalg.onnx.arguments import wrapped
from stepwell.to_linalg.onnx.gathering import axis_of
from stepwell.to_linalg.onnx.lowering import Node, lowers
from stepwell.to_linalg.onnx.products import matrix_product
from stepwell.to_linalg.onnx.small_types import decode, integer_limits
from stepwell.to_linalg.ops.indexing import positions
from stepwell.to_linalg.ops.quantization import dequantized

_FLOATS = ("f32", "f16", "bf16")
_INDICES = ("i32", "i64")
_TABLES = ("u8", "int4", "uint4", "e2m1", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz")
_LEAST_BLOCK = 16  # as the operators' definitions have it


def _check_integers(op: Node, **attributes: object) -> None:
    """Check the type of some attributes, which no schema has done for an operator of this domain."""
    for name, value in attributes.items():
        if not isinstance(value, int):
            raise op.invalid(f"has an attribute {name} that is not an integer")


def _check_bits(op: Node, bits: int) -> None:
    if bits not in (2, 4, 8):
        raise op.unsupported(f"has codes of {bits} bits, and those supported have 2, 4 or 8")


def _check_block_size(op: Node, block_size: int) -> None:
    if block_size < _LEAST_BLOCK or block_size.bit_count() != 1:
        raise op.invalid(f"has the block size {block_size}, which must be a power of two of at least {_LEAST_BLOCK}")


def _check_dtype(op: Node, name: str, x: Array, allowed: Sequence[str]) -> None:
    if x.dtype not in allowed:
        names = " or ".join(dtypes.NAMES[dtype] for dtype in allowed)
        raise op.invalid(f"has {name} of type {dtypes.NAMES[x.dtype]}, which must be {names}")


def _in_shape(op: Node, name: str, x: Array, shape: Shape, may_be_flat: bool = False) -> Array:
    """An input in the shape that it must have. With `may_be_flat`, a vector of as many elements is accepted too."""
    needed = (poly.product(shape),) if may_be_flat and x.rank == 1 else shape
    pairs = list(zip(x.shape, needed))
    if x.rank != len(needed) or any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs):
        raise op.invalid(f"has {name} of shape {list(x.shape)}, which must be {list(shape)}")
    for pair in pairs:
        op.same_size(pair)
    return x.reshape(shape)


def _unpacked(packed: Array, index: Position, bits: int) -> Expr:
    """One code as an i32, from bytes that hold several along their last dimension, with the first in the low bits."""
    if bits == 8:
        return packed.at(index, "i32")
    *outer, last = index
    per_byte = 8 // bits
    column: Size | Expr
    if isinstance(last, Expr):
        number = apply("arith.index_cast", last, type="i32")
        column, shift = as_index(apply("arith.divui", number, number.like(per_byte))), (number & (per_byte - 1)) * bits
    else:
        column, shift = last // per_byte, scalar(last % per_byte * bits, "i32")
    return apply("arith.shrui", packed.at((*outer, column), "i32"), shift) & ((1 << bits) - 1)


def _weight_matrix(
    op: Node, shape: Shape, codes: Array, scales: Array, zeros: Array | None, groups: Array | None, bits: int
) -> Array:
    """The dequantized weights of a `MatMulNBits`, in f32. `shape` has their depth and their columns."""
    (depth, columns), (_, blocks, block_bytes) = shape, codes.shape
    block_size = block_bytes * (8 // bits)
    codes = codes.reshape((columns, blocks * block_bytes))
    scales = _in_shape(op, "scales", scales, (columns, blocks), may_be_flat=True)
    if zeros:
        _check_dtype(op, "zero_points", zeros, ["u8", scales.dtype])
        width = blocks if is_float(zeros.dtype) else poly.ceil_div(blocks * bits, 8)
        zeros = _in_shape(op, "zero_points", zeros, (columns, width), may_be_flat=True)
    if groups:
        _check_dtype(op, "g_idx", groups, _INDICES)
        is_padded = groups.shape == (blocks * block_size,)
        groups = groups if is_padded else _in_shape(op, "g_idx", groups, (depth,))
        used = op.map((depth,), groups.at, groups.dtype)
        group_of = positions(op, used, blocks, "IndexError")

    def weight(index: Shape) -> Expr:
        k, column = index
        block = (column, group_of((k,)) if groups else k // block_size)
        if not zeros:
            zero = scalar(2 ** (bits - 1), "i32")
        else:
            zero = zeros.at(block, "f32") if is_float(zeros.dtype) else _unpacked(zeros, block, bits)
        return dequantized(_unpacked(codes, (column, k), bits), zero, scales.at(block, "f32"))

    return op.map(shape, weight)


@lowers("com.microsoft.MatMulNBits")
def packed_product(
    op: Node,
    a: Array,
    b: Array,
    scales: Array,
    zeros: Array | None = None,
    groups: Array | None = None,
    bias: Array | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,  # only permits a lower precision than f32
    weight_prepacked: int = 0,
) -> Array:
    _check_integers(op, K=K, N=N, block_size=block_size, bits=bits)
    _check_bits(op, bits)
    _check_block_size(op, block_size)
    if weight_prepacked:
        raise op.unsupported("has weights that were packed for one of ONNX Runtime's GPU kernels")
    _check_dtype(op, "A", a, _FLOATS)
    _check_dtype(op, "B", b, ["u8"])
    _check_dtype(op, "scales", scales, [a.dtype])
    if min(K, N) < 0 or not a.rank:
        raise op.invalid(f"has K = {K} and N = {N}, for A of shape {list(a.shape)}")
    a = _in_shape(op, "A", a, (*a.shape[:-1], K))
    if bias:
        _check_dtype(op, "bias", bias, [a.dtype])
        bias = _in_shape(op, "bias", bias, (N,))
    op, packed = op.giving(((*a.shape[:-1], N), a.dtype)), (N, poly.ceil_div(K, block_size), block_size * bits // 8)
    if b.rank == 3 and 0 in b.shape and all(size in (0, full) for size, full in zip(b.shape, packed)):
        return op.result(lambda index: element(bias or 0, index, "f32"))  # an empty B stands for a layer of zeros
    weights = _weight_matrix(op, (K, N), _in_shape(op, "B", b, packed), scales, zeros, groups, bits)
    product = matrix_product(op, a, weights, "f32")
    return op.result(lambda i: product.at(i) + element(bias, i, "f32")) if bias else op.finish(product)


def _table(op: Node, data: Array, scales: Array, zeros: Array | None, axis: int, block_size: int, bits: int) -> Array:
    """The dequantized data of a `GatherBlockQuantized`, in f32. Its blocks lie along `axis`."""
    is_packed, has_integers = data.dtype == "u8", bool(integer_limits(data.dtype))
    shape = (*data.shape[:-1], data.shape[-1] * (8 // bits)) if is_packed else data.shape
    if is_packed and axis != data.rank - 1:
        raise op.unsupported(f"has uint8 data with blocks along axis {axis}, which must be its last")
    if has_integers or block_size:
        _check_block_size(op, block_size)
    blocks = with_item(shape, axis, poly.ceil_div(shape[axis], block_size) if block_size else 1)
    if not has_integers and scales.rank == data.rank:  # the scales of floats may be shared along the other axes
        blocks = tuple(1 if dim != axis and scales.shape[dim] == 1 else size for dim, size in enumerate(blocks))
    scales = _in_shape(op, "scales", scales, blocks)
    if zeros:
        if not has_integers:
            raise op.invalid(f"has zero points for data of type {dtypes.NAMES[data.dtype]}")
        _check_dtype(op, "zero_points", zeros, [data.dtype])
        needed = (*blocks[:-1], poly.ceil_div(blocks[-1] * bits, 8)) if is_packed else blocks
        zeros = _in_shape(op, "zero_points", zeros, needed)

    def code(x: Array, index: Shape) -> Expr:
        return _unpacked(x, index, bits) if is_packed else decode(x.at(index), x.dtype)

    def value(index: Shape) -> Expr:
        block = with_item(index, axis, index[axis] // block_size if block_size else 0)
        zero = code(zeros, block) if zeros else scalar(2 ** (bits - 1), "i32") if is_packed else None
        return dequantized(code(data, index), zero, element(scales, block, "f32"))

    return op.map(shape, value)


@lowers("com.microsoft.GatherBlockQuantized")
def packed_gather(
    op: Node,
    data: Array,
    indices: Array,
    scales: Array,
    zeros: Array | None = None,
    *,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    block_size: int = 128,
    bits: int = 4,
) -> Array:
    _check_integers(op, gather_axis=gather_axis, quantize_axis=quantize_axis, block_size=block_size, bits=bits)
    _check_dtype(op, "data", data, _TABLES)
    _check_dtype(op, "indices", indices, _INDICES)
    _check_dtype(op, "scales", scales, _FLOATS)
    if data.dtype == "u8":
        _check_bits(op, bits)
    elif integer_limits(data.dtype) and bits != 4:
        raise op.invalid(f"has bits = {bits} for data of type {data.dtype}")
    axis = axis_of(op, data, gather_axis)
    table = _table(op, data, scales, zeros, axis_of(op, data, quantize_axis), block_size, bits)
    size, end = table.shape[axis], axis + indices.rank
    op = op.giving(((*table.shape[:axis], *indices.shape, *table.shape[axis + 1 :]), scales.dtype))

    def row(index: Shape) -> Expr:
        return wrapped(indices.at(index[axis:end], "i64"), size)

    def is_inside(index: Shape) -> Expr:
        return compare("lt", row(index), word(size), unsigned=True)

    rows = op.map(op.shape, lambda i: table.at((*i[:axis], as_index(select(is_inside(i), row(i), 0)), *i[end:])))
    return op.result(lambda index: select(is_inside(index), rows.at(index), 0))  # unlike `Gather`, which would fail
