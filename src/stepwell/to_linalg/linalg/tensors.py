"""The tensor dialect."""

import functools
from collections.abc import Iterator, Sequence

from torch_mlir import ir

from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Const, Expr, select
from stepwell.ir.loops.function import SCATTER
from stepwell.ir.loops.poly import Shape, Size
from stepwell.to_linalg.builder import constants, control
from stepwell.to_linalg.builder.op import Array, Position, scalar, with_item
from stepwell.to_linalg.linalg.lowering import TRUE, Item, Node, as_size, lowers
from stepwell.to_linalg.ops.views import concatenate


def _shape(node: Node, dynamic: Sequence[Expr]) -> Shape:
    rest = iter(dynamic)
    return _sizes(node, [size if size >= 0 else next(rest) for size in node.source.results[0].type.shape])


def _sizes(node: Node, values: Sequence[Size | Expr]) -> Shape:
    sizes = tuple(map(node.size, values))
    for size in sizes:
        if poly.at_most(size, -1):
            raise node.invalid(f"has the size {size}")
        node.require(expr.before(-1, size))
    return sizes


def reshaped(node: Node, x: Array, shape: Sequence[Size]) -> Array:
    """Give an array another shape. This is a copy if only a check in the call shows that the counts are equal."""
    count = poly.product(shape)
    if count != x.tensor.count:
        node.same(count, x.tensor.count)
        flat = x.reshape([x.tensor.count])
        x = node.map([count], flat.at)
    return x.reshape(shape)


def fitted(node: Node, x: Array, shape: Sequence[Size]) -> Array:
    """Give an array other expressions for the same sizes, and require that they are equal."""
    if x.shape == tuple(shape):
        return x
    for old, new in zip(x.shape, shape):
        node.same(old, new)
    return node.map(shape, x.at)


def _typed(node: Node, x: Array) -> Array:
    return fitted(node, x, [new if new >= 0 else old for old, new in zip(x.shape, node.source.results[0].type.shape)])


def written(node: Node, base: Array, index: Position, value: Expr, combiner: str = "") -> Array:
    """A copy of an array, with a value written at an index for each iteration of the node's loops."""
    loops, offset = node.loops or (), scalar(0, "i64")
    for position, size in zip(index, base.shape):
        place = node.within(position, size)
        place = expr.apply("arith.index_cast", place, type="i64") if isinstance(place, Expr) else scalar(place, "i64")
        offset = offset * scalar(size, "i64") + place
    flat = base.reshape([1, base.tensor.count, 1])
    where, updates = (node.map(loops, lambda _: e).reshape([1, poly.product(loops), 1]) for e in (offset, value))
    (result,) = node.opaque(SCATTER, [flat, where, updates], [(flat.shape, base.dtype)], combiner=combiner)
    return result.reshape(base.shape)


lowers("tensor.cast")(_typed)


@lowers("tensor.empty")
def empty(node: Node, *sizes: Expr) -> Array:
    return node.splat(_shape(node, sizes), expr.const(0, node.type_of(node.source.results[0])))


@lowers("tensor.splat")
def splat(node: Node, value: Expr, *sizes: Expr) -> Array:
    return node.splat(_shape(node, sizes), value)


@lowers("tensor.from_elements")
def from_elements(node: Node, *items: Expr) -> Array:
    return constants.vector(node, items, node.type_of(node.source.results[0])).reshape(_shape(node, ()))


def _generated(node: Node, shape: Shape) -> Expr:
    (value,) = node.over(shape).run(node.block(), *(scalar(i, "i64") for i in poly.counters(len(shape))))
    assert isinstance(value, Expr)
    return value


@lowers("tensor.generate")
def generate(node: Node, *sizes: Expr) -> Array:
    shape = _shape(node, sizes)
    return node.map(shape, lambda _: _generated(node, shape))


@lowers("tensor.dim")
def dim(node: Node, x: Array, number: Expr) -> Expr:
    known = as_size(node.folded(number))
    if not isinstance(known, int):
        raise node.unsupported("takes a dimension that is not a constant")
    if not 0 <= known < x.rank:
        raise node.invalid(f"takes dimension {known} of {x.rank}")
    return scalar(x.shape[known], "i64")


@lowers("tensor.rank")
def rank(node: Node, x: Array) -> Expr:
    return scalar(x.rank, "i64")


@lowers("tensor.extract")
def extract(node: Node, x: Array, *index: Expr) -> Expr:
    return node.folded(node.read(x, [node.folded(position) for position in index]))


@lowers("tensor.insert")
def insert(node: Node, value: Expr, x: Array, *index: Expr) -> Array:
    return written(node, x, index, value)


@lowers("tensor.collapse_shape")
def collapse_shape(node: Node, x: Array) -> Array:
    groups = node.attribute("reassociation")
    return _typed(node, reshaped(node, x, [poly.product(x.shape[dim.value] for dim in group) for group in groups]))


@lowers("tensor.expand_shape")
def expand_shape(node: Node, x: Array, *sizes: Expr) -> Array:
    shape = _sizes(node, node.mixed("static_output_shape", iter(sizes)))
    for old, group in zip(x.shape, node.attribute("reassociation")):
        node.same(old, poly.product(shape[dim.value] for dim in group))
    return _typed(node, reshaped(node, x, shape))


@lowers("tensor.reshape")
def reshape(node: Node, x: Array, sizes: Array) -> Array:
    return _typed(node, reshaped(node, x, _sizes(node, constants.sizes(node, sizes))))


@lowers("tensor.concat")
def concat(node: Node, *pieces: Array) -> Array:
    along = node.attribute("dim").value
    shape = [
        sum(sizes) if dim == along else functools.reduce(node.same, sizes)
        for dim, sizes in enumerate(zip(*(x.shape for x in pieces)))
    ]
    parts = [fitted(node, x, with_item(shape, along, x.shape[along])) for x in pieces]
    return _typed(node, concatenate(node.giving((shape, parts[0].dtype)), parts, along))


def _placed(x: Array, shape: Shape, low: Sequence[Size], outside: Expr) -> Expr:
    """The element of an array that is placed at an offset in a larger shape, with `outside` around it."""
    index = [i - before for i, before in zip(poly.counters(x.rank), low)]
    dims = [dim for dim in range(x.rank) if low[dim] != 0 or shape[dim] != x.shape[dim]]
    if isinstance(outside, Const):
        return x.padded(index, dims, outside.value)
    inside = functools.reduce(Expr.__and__, (expr.in_bounds(index[dim], x.shape[dim]) for dim in dims), TRUE)
    return select(inside, x.padded(index, dims), outside)


@lowers("tensor.pad")
def pad(node: Node, x: Array, *amounts: Expr) -> Array:
    rest = iter(amounts)
    low, high = ([_signed_size(node, n) for n in node.mixed(name, rest)] for name in ("static_low", "static_high"))
    shape = _sizes(node, [a + b + c for a, b, c in zip(low, x.shape, high)])
    return _typed(node, node.map(shape, lambda _: _placed(x, shape, low, node.folded(_generated(node, shape)))))


def _signed_size(node: Node, amount: Size | Expr) -> Size:
    return control.measure(node, [amount], -(2**31), 2**31)[0] if isinstance(amount, Expr) else amount


def _slice(node: Node, dynamic: Iterator[Expr]) -> tuple[Shape, list[Size | Expr]]:
    """A slice's shape, and where its elements lie."""
    offsets, sizes, strides = (node.mixed(f"static_{name}", dynamic) for name in ("offsets", "sizes", "strides"))
    return _sizes(node, sizes), [
        scalar(offset, "i64") + scalar(i, "i64") * scalar(stride, "i64")
        if isinstance(offset, Expr) or isinstance(stride, Expr)
        else offset + i * stride
        for offset, i, stride in zip(offsets, poly.counters(len(offsets)), strides)
    ]


def _kept(node: Node, shape: Shape, type: ir.RankedTensorType) -> list[Size]:
    """A slice's shape, less the dimensions of 1 that a type leaves out."""
    static, wanted, kept = list(node.attribute("static_sizes")), list(type.shape), []
    for number, size in enumerate(shape):
        if wanted and (static[number] != 1 or wanted[0] == 1 or len(wanted) == len(shape) - number):
            kept.append(size)
            wanted.pop(0)
    return kept


@lowers("tensor.extract_slice")
def extract_slice(node: Node, x: Array, *dynamic: Expr) -> Array:
    shape, index = _slice(node, iter(dynamic))
    part = node.map(shape, lambda _: node.over(shape).read(x, index))
    return part.reshape(_kept(node, shape, node.source.results[0].type))


@lowers("tensor.insert_slice")
def insert_slice(node: Node, part: Array, x: Array, *dynamic: Expr) -> Item:
    shape, index = _slice(node, iter(dynamic))
    part = fitted(node, part, _kept(node, shape, node.source.operands[0].type)).reshape(shape)
    inner, counters = node.over(shape), poly.counters(x.rank)
    low = [position - i for position, i in zip(index, counters) if not isinstance(position, Expr)]
    if len(low) < x.rank or any(map(poly.loops_in, low)):
        return written(inner, x, index, inner.read(part, counters))
    for position, size in zip(index, x.shape):
        inner.within(position, size)
    return node.map(x.shape, lambda i: _placed(part, x.shape, low, node.over(x.shape).read(x, i)))
