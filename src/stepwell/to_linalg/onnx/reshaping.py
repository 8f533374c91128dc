"""Operators that keep every element: reshapes, transposes, broadcasts and tiles."""

from collections.abc import Sequence

from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Expr, apply, compare, select
from stepwell.ir.loops.poly import Shape, Size
from stepwell.to_linalg.builder.constants import expect, folded, resolve
from stepwell.to_linalg.builder.op import Array, element, with_item, word
from stepwell.to_linalg.onnx.arguments import by_axis, checked_axes, every, listed, most, product, single
from stepwell.to_linalg.onnx.lowering import Node, broadcast, common_shape, lowers
from stepwell.to_linalg.ops import views

_MISFIT = "has a shape that does not hold the elements of its input"


@lowers("Reshape")
def reshape(
    op: Node,
    x: Array,
    given: Array | None = None,
    *,
    shape: list[int] | None = None,
    allowzero: int = 0,
) -> Array:
    wanted, count = folded(op, listed(op, given or shape, "shape")), poly.product(x.shape)
    for dim, size in enumerate(wanted):
        if allowzero or (dim < x.rank and size == x.shape[dim]):
            continue
        old = x.shape[dim] if dim < x.rank else -2
        if isinstance(size, Expr):
            wanted[dim] = select(compare("eq", size, 0), word(old), size)
        elif size == 0:
            wanted[dim] = old
        else:  # an open size is taken at its word, which is right unless it is a 0 that stands for another
            op.require(~expr.equal(size, 0) | expr.equal(old, 0))
    is_measured = any(isinstance(size, Expr) for size in wanted)
    new_shape = _measured(op, [word(size) for size in wanted], count) if is_measured else _inferred(op, wanted, count)
    return x.reshape(new_shape)


def _inferred(op: Node, shape: Sequence[Size], count: Size) -> Shape:
    if shape.count(-1) == 1:
        rest = poly.product(size for size in shape if size != -1)
        if poly.at_most(rest, 0):
            raise op.invalid(_MISFIT)
        shape = with_item(shape, shape.index(-1), count // rest)
    holds = every(expr.before(-1, size) for size in shape) & expr.equal(poly.product(shape), count)
    if isinstance(holds, expr.Const) and not holds.value:
        raise op.invalid(f"{_MISFIT}: {list(shape)} for {count}")
    op.require(holds)
    return tuple(shape)


def _measured(op: Node, shape: Sequence[Expr], count: Size) -> Shape:
    missing = [compare("eq", size, -1) for size in shape]
    rest = product(select(flag, 1, size) for flag, size in zip(missing, shape))
    filled = [
        select(flag, apply("arith.divui", word(count), most(rest, 1)), size) for flag, size in zip(missing, shape)
    ]
    is_settled = every(~(a & b) for n, a in enumerate(missing) for b in [*missing[:n], compare("eq", rest, 0)])
    # In floats, so that a product that wraps around is not taken for the right one.
    total = expr.const(1, "f64")
    for size in filled:
        total *= apply("arith.sitofp", size, type="f64")
    fits = compare("eq", total, apply("arith.sitofp", word(count), type="f64"))
    expect(op, is_settled & fits & every(compare("ge", size, 0) for size in filled), _MISFIT)
    return resolve(op, filled)


@lowers("Flatten")
def flatten(op: Node, x: Array, *, axis: int = 1) -> Array:
    axis = axis if axis == x.rank else op.axis(axis, x.rank)
    return x.reshape([poly.product(x.shape[:axis]), poly.product(x.shape[axis:])])


def _kept(axes: Sequence[Expr], rank: int) -> list[Expr]:
    """For each dimension, its number among those that are not in `axes`, or -1."""
    numbers = [sum((select(compare("lt", axis, dim), word(-1), 0) for axis in axes), word(dim)) for dim in range(rank)]
    return by_axis(axes, [-1] * len(axes), numbers)


@lowers("Squeeze")
def squeeze(op: Node, x: Array, given: Array | None = None, *, axes: list[int] | None = None) -> Array:
    if not given and axes is None:
        for size in x.shape:
            if not isinstance(size, int):  # the rank must not depend on it
                expect(op, ~expr.equal(size, 1), "has no axes, so it cannot take an open size that is 1")
        return x.reshape([size for size in x.shape if size != 1])
    chosen = checked_axes(op, listed(op, given or axes, "axes"), x.rank)
    if len(chosen) > x.rank:
        raise op.invalid(f"has {len(chosen)} axes for rank {x.rank}")
    ones = by_axis(chosen, [1] * len(chosen), x.shape)
    expect(op, every(compare("eq", a, word(b)) for a, b in zip(ones, x.shape)), "removes a size that is not 1")
    return x.reshape(resolve(op, by_axis(_kept(chosen, x.rank), x.shape, [1] * (x.rank - len(chosen)))))


@lowers("Unsqueeze")
def unsqueeze(op: Node, x: Array, given: Array | None = None, *, axes: list[int] | None = None) -> Array:
    chosen = listed(op, given or axes, "axes")
    rank = x.rank + len(chosen)
    sizes = []
    for source in _kept(checked_axes(op, chosen, rank), rank):
        sizes.append(word(1))
        for dim, size in enumerate(x.shape):
            sizes[-1] = select(compare("eq", source, dim), word(size), sizes[-1])
    return x.reshape(resolve(op, sizes))


@lowers("Transpose")
def transpose(op: Node, x: Array, *, perm: Sequence[int] | None = None) -> Array:
    order = range(x.rank)[::-1] if perm is None else perm
    if sorted(order) != list(range(x.rank)):
        raise op.invalid(f"has {list(order)} for a permutation of {x.rank} dimensions")
    return views.permute(op.giving(([x.shape[dim] for dim in order], x.dtype)), x, order)


def counts(op: Node, values: Sequence[Expr], what: str) -> Shape:
    """Check that some values are not negative, and return them as sizes."""
    expect(op, every(compare("ge", value, 0) for value in values), f"has a negative {what}")
    return resolve(op, values)


@lowers("Expand")
def expand(op: Node, x: Array, shape: Array) -> Array:
    full = common_shape(op, x.shape, counts(op, listed(op, shape, "shape"), "size"))
    spread = broadcast(op, x, full)
    if spread.shape == full[len(full) - x.rank :] and all(size == 1 for size in full[: len(full) - x.rank]):
        return spread.reshape(full)
    return op.map(full, lambda index: element(spread, index, x.dtype), x.dtype)


@lowers("Tile")
def tile(op: Node, x: Array, repeats: Array, axis: Array | None = None) -> Array:
    if axis:
        chosen = checked_axes(op, [single(op, axis, "axis", "i64")], x.rank)
        given = by_axis(chosen, [single(op, repeats, "tiles", "i64")], [1] * x.rank)
    else:
        given = listed(op, repeats, "repeats", x.rank)
    times = counts(op, given, "number of repeats")
    return views.repeat(op.giving(([a * b for a, b in zip(times, x.shape)], x.dtype)), x, times)


def _block(op: Node, x: Array, size: int, mode: str) -> None:
    if x.rank != 4 or size < 1 or mode not in ("DCR", "CRD"):
        raise op.invalid(f"cannot take rank {x.rank}, a block size of {size} and the mode {mode!r}")


@lowers("DepthToSpace")
def depth_to_space(op: Node, x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    _block(op, x, blocksize, mode)
    (batch, depth, height, width), block = x.shape, (blocksize, blocksize)
    channels = depth // blocksize**2
    split, order = ((*block, channels), (3, 4, 1, 5, 2)) if mode == "DCR" else ((channels, *block), (1, 4, 2, 5, 3))
    parts = x.reshape(_inferred(op, (batch, *split, height, width), poly.product(x.shape)))
    return transpose(op, parts, perm=(0, *order)).reshape([batch, channels, height * blocksize, width * blocksize])


@lowers("SpaceToDepth")
def space_to_depth(op: Node, x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    _block(op, x, blocksize, mode)
    batch, channels, height, width = x.shape
    rows, columns = height // blocksize, width // blocksize
    parts = x.reshape(_inferred(op, (batch, channels, rows, blocksize, columns, blocksize), poly.product(x.shape)))
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return transpose(op, parts, perm=order).reshape([batch, channels * blocksize**2, rows, columns])
