"""Matrix products, and sums of products by an equation."""

import functools
import operator
import re
from collections.abc import Sequence

from stepwell.ir.loops import poly
from stepwell.ir.loops.expr import Expr, is_float
from stepwell.ir.loops.poly import Shape, Size
from stepwell.to_linalg.builder import dtypes
from stepwell.to_linalg.builder.op import Array, element
from stepwell.to_linalg.onnx.lowering import Node, broadcast, common_shape, lowers
from stepwell.to_linalg.onnx.pointwise import same_type, stretched


def matrix_product(op: Node, a: Array, b: Array, dtype: str | None = None) -> Array:
    """NumPy's `matmul`, in the type that it is computed in. If `dtype` gives that, the inputs' types may differ."""
    if not a.rank or not b.rank:
        raise op.invalid("has an input of rank 0")
    if dtype is None:
        same_type(op, a, b)
    dtype, depth = dtype or dtypes.widened(a.dtype), a.shape[-1]
    op.same_size([depth, b.shape[-min(b.rank, 2)]], "inner dimensions")
    rows, columns = a.shape[-2:-1], b.shape[-1:] if b.rank > 1 else ()
    batch = common_shape(op, a.shape[:-2], b.shape[:-2])
    shape = (*batch, *rows, *columns)
    if b.rank <= 2:  # one tall product makes better tiles than a batch of short ones
        batch, rows = (), a.shape[:-1]
    m, n = poly.product(rows), poly.product(columns)
    a = broadcast(op, a.reshape((*(a.shape[:-2] if batch else ()), m, depth)), (*batch, m, depth))
    b = broadcast(op, b.reshape((*b.shape[:-2], depth, n)), (*batch, depth, n))

    def term(index: Shape, k: Shape) -> Expr:
        *outer, row, column = index
        return element(a, (*outer, row, *k), dtype) * element(b, (*outer, *k, column), dtype)

    return op.reduce("sum", (*batch, m, n), [depth], dtype, term).reshape(shape)


@lowers("MatMul")
def matmul(op: Node, a: Array, b: Array) -> Array:
    product = matrix_product(op, a, b)
    return op.giving((product.shape, a.dtype)).finish(product)


def transposed_product(op: Node, a: Array, b: Array, flip_a: int, flip_b: int) -> Array:
    def flipped(x: Array, flip: int) -> Array:
        if not flip or x.rank < 2:
            return x
        return op.map((*x.shape[:-2], x.shape[-1], x.shape[-2]), lambda i: x.at((*i[:-2], i[-1], i[-2])), x.dtype)

    if b.rank != 2:
        raise op.invalid(f"has a second input of rank {b.rank}, which is not a matrix")
    return matrix_product(op, flipped(a, flip_a), flipped(b, flip_b))


@lowers("Gemm")
def gemm(
    op: Node,
    a: Array,
    b: Array,
    c: Array | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    broadcast: int = 0,
) -> Array:
    same_type(op, a, b, c)
    product = transposed_product(op, a, b, transA, transB)
    bias = stretched(op, c, product) if c and beta else None
    dtype = product.dtype if is_float(a.dtype) or alpha % 1 == beta % 1 == 0 else "f64"

    def value(index: Shape) -> Expr:
        scaled = product.at(index, dtype) * alpha
        return dtypes.convert(scaled + element(bias, index, dtype) * beta if bias else scaled, dtype, a.dtype)

    return op.map(product.shape, value, a.dtype)


_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


def _labels(op: Node, term: str, rank: int | None, hidden: int = 0) -> list[str]:
    """The label of each dimension in one term of an equation.

    The dimensions of an ellipsis are numbered from the right. In the output's term it has `hidden` of them.
    """
    if not (match := _TERM.fullmatch(term)):
        raise op.invalid(f"has the term {term!r} in its equation")
    before, dots, after = match.groups()
    count = 0 if not dots else hidden if rank is None else rank - len(before + after)
    labels = [*before, *map(str, reversed(range(count))), *after]
    if rank not in (None, len(labels)):
        raise op.invalid(f"has the term {term!r} for an input of rank {rank}")
    return labels


def _contract(op: Node, factors: Sequence[tuple[Array, list[str]]], kept: list[str], sizes: dict[str, Size]) -> Array:
    dtype = dtypes.widened(factors[0][0].dtype)
    summed = list(dict.fromkeys(label for _, labels in factors for label in labels if label not in kept))

    def term(index: Shape, position: Shape) -> Expr:
        at = dict(zip(kept + summed, index + position))
        return functools.reduce(operator.mul, (element(x, [at[n] for n in labels], dtype) for x, labels in factors))

    shape = [sizes[label] for label in kept]
    if not summed:
        return op.map(shape, lambda index: term(index, ()), dtype)
    return op.reduce("sum", shape, [sizes[label] for label in summed], dtype, term)


@lowers("Einsum")
def einsum(op: Node, *operands: Array, equation: str) -> Array:
    """Lower an `Einsum` by contracting two inputs at a time, from the left."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    if len(terms := left.split(",")) != len(operands):
        raise op.invalid(f"has {len(operands)} inputs for the equation {equation!r}")
    same_type(op, *operands)
    inputs = [_labels(op, term, x.rank) for term, x in zip(terms, operands)]
    sizes: dict[str, Size] = {}
    for x, labels in zip(operands, inputs):
        for label, size in zip(labels, x.shape):
            (sizes[label],) = common_shape(op, [sizes.get(label, 1)], [size])
    once = "".join(sorted(label for label in sizes if label.isalpha() and left.count(label) == 1))
    output = _labels(op, right if arrow else f"...{once}", None, sum(map(str.isdigit, sizes)))
    if len(set(output) & set(sizes)) != len(output):
        raise op.invalid(f"has an output in {equation!r} that repeats a letter, or has one that no input has")
    factors = [(broadcast(op, x, [sizes[label] for label in labels]), labels) for x, labels in zip(operands, inputs)]
    while len(factors) > 2:
        needed = {*output, *(label for _, labels in factors[2:] for label in labels)}
        kept = [label for label in dict.fromkeys(factors[0][1] + factors[1][1]) if label in needed]
        factors[:2] = [(_contract(op, factors[:2], kept, sizes), kept)]
    result = _contract(op, factors, output, sizes)
    return op.giving((result.shape, operands[0].dtype)).finish(result)
