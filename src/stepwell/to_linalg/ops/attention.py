"""Scaled dot-product attention, as two contractions around a softmax."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from stepwell.ir.loops import expr
from stepwell.ir.loops.expr import Expr, apply, select
from stepwell.ir.loops.poly import Shape, Size
from stepwell.to_linalg.builder.op import Array, Op, element, scalar
from stepwell.to_linalg.ops.lowering import lowers
from stepwell.to_linalg.ops.normalization import softmax_parts


@dataclass(frozen=True)
class AttentionSteps:
    """The steps of one attention.

    Arrays are indexed as `[batch, key head, query head among those that share it, position, feature]`.
    """

    op: Op
    heads: Shape
    scale: Expr

    @staticmethod
    def of(op: Op, query: Array, key: Array, scale: float | None) -> "AttentionSteps":
        default = apply("math.rsqrt", scalar(query.shape[-1], op.compute))
        if isinstance(query.shape[-1], int):
            default = scalar(1 / math.sqrt(query.shape[-1] or 1), op.compute)
        heads = (query.shape[0], key.shape[1], query.shape[1] // key.shape[1])
        return AttentionSteps(op, heads, default if scale is None else scalar(scale, op.compute))

    def split(self, x: Array) -> Array:
        x = x.reshape((1,) * (4 - x.rank) + x.shape)
        shared: Shape = self.heads[1:] if x.shape[1] == self.heads[1] * self.heads[2] else (x.shape[1], 1)
        return x.reshape((x.shape[0], *shared, *x.shape[2:]))

    def product(self, rows: Size, columns: Size, depth: Size, term: Callable[[Shape, Size, Size, Size], Expr]) -> Array:
        """For each head, the sum over `k` of `term(head, row, column, k)`."""
        return self.op.reduce(
            "sum", (*self.heads, rows, columns), [depth], self.op.compute, lambda i, k: term(i[:3], i[3], i[4], k[0])
        )

    def at(self, x: Array, head: Shape, row: Size, column: Size) -> Expr:
        return element(self.split(x) if x.rank < 5 else x, (*head, row, column), self.op.compute)

    def dots(self, a: Array, b: Array) -> Array:
        return self.product(
            a.shape[-2], b.shape[-2], a.shape[-1], lambda h, i, j, k: self.at(a, h, i, k) * self.at(b, h, j, k)
        )

    def mix(self, weights: Array, x: Array) -> Array:
        return self.product(
            weights.shape[-2],
            x.shape[-1],
            x.shape[-2],
            lambda h, i, j, k: self.at(weights, h, i, k) * self.at(x, h, k, j),
        )

    def scores(self, query: Array, key: Array, is_causal: bool, mask: Array | None) -> Array:
        dots = self.dots(query, key)

        def value(index: Shape) -> Expr:
            score = dots.at(index) * self.scale
            score = score + self.at(mask, index[:3], *index[3:]) if mask else score
            return select(expr.before(index[3], index[4]), -math.inf, score) if is_causal else score

        return self.op.map(dots.shape, value)


@lowers("_scaled_dot_product_flash_attention_for_cpu")
def attention(
    op: Op,
    query: Array,
    key: Array,
    value: Array,
    dropout: float,
    is_causal: bool,
    mask: Array | None,
    scale: float | None,
) -> tuple[Array, Array]:
    heads = AttentionSteps.of(op, query, key, scale)
    weights, peak, factor = softmax_parts(op, heads.scores(query, key, is_causal, mask), -1, zero_if_masked=True)
    log_sum = op.map(peak.shape, lambda index: peak.at(index) - apply("math.log", factor.at(index)))
    return op.finish(heads.mix(weights, value)), op.finish(log_sum, 1)


@lowers("_scaled_dot_product_flash_attention_for_cpu_backward")
def attention_backward(
    op: Op,
    gradient: Array,
    query: Array,
    key: Array,
    value: Array,
    output: Array,
    log_sum: Array,
    dropout: float,
    is_causal: bool,
    mask: Array | None,
    scale: float | None,
) -> tuple[Array, ...]:
    heads, dtype = AttentionSteps.of(op, query, key, scale), op.compute
    scores = heads.scores(query, key, is_causal, mask)
    rows = (*scores.shape[:-1], 1)
    weights = op.map(scores.shape, lambda i: apply("math.exp", scores.at(i) - element(log_sum.reshape(rows), i, dtype)))
    mean = heads.product(
        rows[-2], 1, value.shape[-1], lambda h, i, _, k: heads.at(gradient, h, i, k) * heads.at(output, h, i, k)
    )
    dots = heads.dots(gradient, value)
    slopes = op.map(scores.shape, lambda i: weights.at(i) * (dots.at(i) - element(mean, i, dtype)) * heads.scale)

    def per_key(factors: Array, x: Array) -> Array:
        def term(index: Shape, window: Shape) -> Expr:
            head = (*index[:2], window[0])
            return heads.at(factors, head, window[1], index[2]) * heads.at(x, head, window[1], index[3])

        return op.reduce("sum", (*key.shape[:3], x.shape[-1]), (heads.heads[2], query.shape[2]), dtype, term)

    results = heads.mix(slopes, key), per_key(slopes, query), per_key(weights, gradient)
    return tuple(op.finish(array, number) for number, array in enumerate(results))
