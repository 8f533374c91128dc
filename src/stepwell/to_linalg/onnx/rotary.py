"""ONNX Runtime's rotary embedding, and the view as heads in which it and attention work."""

from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Expr, select
from stepwell.ir.loops.poly import Shape, Size
from stepwell.to_linalg.builder import dtypes
from stepwell.to_linalg.builder.constants import expect
from stepwell.to_linalg.builder.op import Array, scalar
from stepwell.to_linalg.onnx.convolution import with_shape
from stepwell.to_linalg.onnx.lowering import Node, lowers
from stepwell.to_linalg.onnx.reshaping import transpose
from stepwell.to_linalg.onnx.slicing import concatenate, part
from stepwell.to_linalg.ops.indexing import positions


def in_heads(op: Node, x: Array, heads: Size) -> Array:
    """View `[batch, position, hidden]` as `[batch, head, position, feature]`."""
    op.require_equal("dimensions in a query, key or value", x.rank, 3)
    if poly.at_most(heads, 0):
        raise op.invalid(f"has {heads} heads")
    op.require_equal("features left over from its heads", x.shape[2] % heads, 0)
    return transpose(op, x.reshape((*x.shape[:2], heads, x.shape[2] // heads)), perm=[0, 2, 1, 3])


def heads_joined(op: Node, x: Array) -> Array:
    """The inverse of `in_heads`."""
    return transpose(op, x, perm=[0, 2, 1, 3]).reshape((x.shape[0], x.shape[2], x.shape[1] * x.shape[3]))


def rotated(op: Node, x: Array, places: Array, cosines: Array, sines: Array, is_interleaved: bool) -> Array:
    """Rotate the first features of `[batch, head, position, feature]` in pairs, by the tables' rows at some places."""
    op.require_equal("dimensions in its cos_cache", cosines.rank, 2)
    sines, half, dtype = (
        with_shape(op, "its sin_cache", sines, cosines.shape),
        cosines.shape[1],
        dtypes.widened(x.dtype),
    )
    expect(op, expr.before(2 * half, x.shape[3] + 1), "rotates more features than a head has")
    row = positions(op, places, cosines.shape[0], "IndexError")

    def value(index: Shape) -> Expr:
        pair, side = index[3:] if is_interleaved else index[3:][::-1]
        own, other = (
            x.at((*index[:3], 2 * pair + s if is_interleaved else s * half + pair), dtype) for s in (side, 1 - side)
        )
        cosine, sine = (table.at((row((index[0], index[2])), pair), dtype) for table in (cosines, sines))
        return own * cosine + other * select(expr.before(side, 1), -sine, sine)

    pairs = op.giving(((*x.shape[:3], *((half, 2) if is_interleaved else (2, half))), x.dtype)).result(value)
    turned, rest = pairs.reshape((*x.shape[:3], 2 * half)), x.shape[3] - 2 * half
    return turned if rest == 0 else concatenate(op, turned, part(op, x, 3, 2 * half, rest), axis=3)


@lowers("com.microsoft.RotaryEmbedding")
def rotary_embedding(
    op: Node,
    x: Array,
    places: Array,
    cosines: Array,
    sines: Array,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1,
) -> Array:
    if scale != 1:
        raise op.unsupported("has a scale, which is not supported")
    op.require_equal("dimensions in its cos_cache", cosines.rank, 2)
    heads = x if x.rank == 4 else in_heads(op, x, num_heads or poly.product(x.shape[2:]) // (2 * cosines.shape[1]))
    if rotary_embedding_dim and poly.at_most(rotary_embedding_dim + 1, 2 * cosines.shape[1]):
        # ONNX Runtime runs this, but reads the table's memory as if its rows were narrower.
        raise op.unsupported("has a cos_cache that is wider than half its rotary_embedding_dim, which is not supported")
    op.require_equal("rotated features", 2 * cosines.shape[1], rotary_embedding_dim or heads.shape[3])
    shape = (heads.shape[0], heads.shape[2])
    if places.rank < 2:  # the position of the first token
        op.require_equal("first positions", poly.product(places.shape), 1)
        places = op.map(shape, lambda index: places.reshape(()).at((), "i64") + scalar(index[1], "i64"))
    result = rotated(op, heads, with_shape(op, "its position_ids", places, shape), cosines, sines, bool(interleaved))
    return result if x.rank == 4 else heads_joined(op, result)
