"""ONNX Runtime's attention operators, as the products and the softmax that the graph passes recognise.

Queries, keys and values are `[batch, head, position, feature]`.
"""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Expr, apply, compare, select
from stepwell.ir.loops.poly import Shape, Size
from stepwell.to_linalg.builder import dtypes
from stepwell.to_linalg.builder.constants import expect, resolve
from stepwell.to_linalg.builder.op import Array, as_index, element, scalar, word
from stepwell.to_linalg.onnx.arguments import least, most, single
from stepwell.to_linalg.onnx.convolution import with_shape
from stepwell.to_linalg.onnx.fused_layers import plus, require_both
from stepwell.to_linalg.onnx.lowering import Node, broadcast, lowers
from stepwell.to_linalg.onnx.normalization import rms_norm
from stepwell.to_linalg.onnx.products import matmul
from stepwell.to_linalg.onnx.quantization import scaled_product
from stepwell.to_linalg.onnx.rotary import heads_joined, in_heads, rotated
from stepwell.to_linalg.onnx.sequences import stack
from stepwell.to_linalg.onnx.slicing import concatenate, part
from stepwell.to_linalg.ops.attention import AttentionSteps
from stepwell.to_linalg.ops.normalization import softmax_parts

# From a scaled score and its index, `[batch, head, query, key]`, to the score that the softmax gets.
Adjustment: TypeAlias = Callable[[Expr, Shape], Expr]
MASKED = -10000.0


def _attend(
    op: Node, query: Array, key: Array, value: Array, scale: float, adjust: Adjustment, sinks: Array | None = None
) -> Array:
    """The result as `[batch, position, hidden]`. A head's sink is one more score, which has no value."""
    key = with_shape(op, "its keys", key, (query.shape[0], *key.shape[1:3], query.shape[3]))
    value = with_shape(op, "its values", value, (*key.shape[:3], value.shape[3]))
    op.require_equal("query heads left over from its key heads", query.shape[1] % key.shape[1], 0)
    op = op.giving(((*query.shape[:3], value.shape[3]), query.dtype))
    steps = AttentionSteps.of(op, query, key, scale or None)
    dots, group = steps.dots(query, key), steps.heads[2]
    scores = op.map(dots.shape, lambda i: adjust(dots.at(i) * steps.scale, (i[0], i[1] * group + i[2], *i[3:])))
    weights, peak, factor = softmax_parts(op, scores, -1, zero_if_masked=False)
    mixed = steps.mix(weights, value)

    def with_sink(i: Shape) -> Expr:
        assert sinks
        power = apply("math.exp", sinks.at([i[1] * group + i[2]], op.compute) - element(peak, i, op.compute))
        return mixed.at(i) / (1 + power * element(factor, i, op.compute))

    return heads_joined(op, op.finish(op.map(mixed.shape, with_sink) if sinks else mixed))


def _bias_of(op: Node, bias: Array | None, shape: Shape) -> Adjustment:
    """Add an attention bias to scores of some shape."""
    if not bias:
        return lambda score, index: score
    bias = with_shape(op, "its attention_bias", bias, (*bias.shape[:2], *shape[2:]))
    for size, full in zip(bias.shape[:2], shape):
        expect(op, expr.equal(size, full) | expr.equal(size, 1), "has an attention_bias that fits no batch or heads")
    spread = broadcast(op, bias, shape)
    return lambda score, index: score + element(spread, index, score.type)


def _padding_of(op: Node, mask: Array, shape: Shape, fill: float, dtype: str) -> Array:
    """What a mask of padding adds to each score, as `[batch, 1, query or 1, key]`."""
    batch, _, queries, keys = shape
    if mask.rank > 3:
        raise op.unsupported("has a mask of 4 dimensions, which is not supported")
    if mask.rank > 1:
        rows = queries if mask.rank == 3 else 1
        if mask.rank == 2:  # it may have one value for all keys, and then for all sequences too
            one_key, one_row = expr.equal(mask.shape[1], 1), expr.equal(mask.shape[0], 1)
            fits = (one_key | expr.equal(mask.shape[1], keys)) & (expr.equal(mask.shape[0], batch) | one_key & one_row)
            expect(op, fits, "has a mask that does not fit its batch and its keys")
            mask = broadcast(op, mask, (batch, keys))
        else:
            mask = with_shape(op, "its mask", mask, (batch, queries, keys))
        flags = mask.reshape((mask.shape[0], 1, rows, mask.shape[-1]))
        return op.map(
            (batch, 1, rows, keys), lambda i: select(compare("gt", element(flags, i, "i64"), 0), 0, scalar(fill, dtype))
        )
    # The end of each sequence, and then perhaps the start of each.
    op.require_equal("dimensions in its mask", mask.rank, 1)
    (count,) = mask.shape
    expect(
        op,
        expr.equal(count, batch) | expr.equal(count, 2 * batch),
        "has a mask with neither one nor two bounds for a sequence",
    )

    def added(i: Shape) -> Expr:
        end, start = mask.at(i[:1], "i64"), mask.padded([batch + i[0]], [0], dtype="i64")
        return select(compare("ge", word(i[3]), start) & compare("lt", word(i[3]), end), 0, scalar(fill, dtype))

    return op.map((batch, 1, 1, keys), added)


def _attend_with_past(
    op: Node,
    parts: Sequence[Array],
    past: Sequence[Array],
    mask: Array | None,
    bias: Array | None,
    *,
    scale: float = 0,
    unidirectional: int = 0,
    mask_filter_value: float = MASKED,
) -> list[Array]:
    """The result, and all the keys and the values, from the new queries, keys and values and any earlier ones."""
    query, key, value = parts
    if past:
        key, value = (concatenate(op, old, new, axis=2) for old, new in zip(past, (key, value)))
    shape, earlier = (*query.shape[:3], key.shape[2]), past[0].shape[2] if past else 0
    padding = mask and _padding_of(op, mask, shape, mask_filter_value, dtypes.widened(query.dtype))
    with_bias = _bias_of(op, bias, shape)

    def adjust(score: Expr, index: Shape) -> Expr:
        score = with_bias(score + element(padding, index, score.type) if padding else score, index)
        is_future = expr.before(earlier + index[2], index[3])
        if key.shape[2] != earlier + query.shape[2]:  # the last query then sees all the keys
            is_future &= expr.before(index[2], query.shape[2] - 1)
        return select(is_future, -math.inf, score) if unidirectional else score

    return [_attend(op, query, key, value, scale, adjust), key, value]


def _self_attention(
    op: Node,
    project: Callable[[Size, Size], Array],
    width: Size,
    mask: Array | None,
    past: Array | None,
    bias: Array | None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    rotary_embedding_dim: int = 0,
    **options: float,
) -> list[Array]:
    """`project(start, count)` gives some of the `width` columns of the merged queries, keys and values."""
    if do_rotary or past_present_share_buffer:
        raise op.unsupported("has do_rotary or past_present_share_buffer, which is not supported")
    sizes: Sequence[Size] = qkv_hidden_sizes or [width // 3] * 3
    op.require_equal("hidden sizes", len(sizes), 3)
    op.require_equal("columns of weights", width, sum(sizes))
    parts = [in_heads(op, project(sum(sizes[:number]), size), num_heads) for number, size in enumerate(sizes)]
    if past:
        op.require_equal("dimensions in its past", past.rank, 5)
    earlier = [part(op, past, 0, number, 1).reshape(past.shape[1:]) for number in range(2)] if past else []
    result, *present = op.checked(_attend_with_past, parts, earlier, mask, bias, **options)
    return [result, *([stack(op, present, 0)] if op.outputs > 1 else [])]


@lowers("com.microsoft.Attention")
def attention(
    op: Node,
    x: Array,
    weights: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    past: Array | None = None,
    attention_bias: Array | None = None,
    **attributes: float,
) -> list[Array]:
    def project(start: Size, count: Size) -> Array:
        return plus(op, matmul(op, x, part(op, weights, 1, start, count)), bias and part(op, bias, 0, start, count))

    op.require_equal("dimensions in its weights", weights.rank, 2)
    results: list[Array] = op.checked(
        _self_attention, project, weights.shape[1], mask, past, attention_bias, **attributes
    )
    return results


@lowers("com.microsoft.QAttention")
def quantized_attention(
    op: Node,
    x: Array,
    weights: Array,
    bias: Array,
    x_scale: Array,
    weight_scale: Array,
    mask: Array | None = None,
    x_zero: Array | None = None,
    weight_zero: Array | None = None,
    past: Array | None = None,
    **attributes: float,
) -> list[Array]:
    def project(start: Size, count: Size) -> Array:
        def columns(y: Array) -> Array:
            return y if poly.product(y.shape) == 1 else part(op, y, y.rank - 1, start, count)

        return scaled_product(
            op,
            x,
            columns(weights),
            x_scale,
            columns(weight_scale),
            x_zero,
            weight_zero and columns(weight_zero),
            columns(bias),
        )

    op.require_equal("dimensions in its weights", weights.rank, 2)
    results: list[Array] = op.checked(_self_attention, project, weights.shape[1], mask, past, None, **attributes)
    return results


@lowers("com.microsoft.MultiHeadAttention")
def multi_head_attention(
    op: Node,
    query: Array,
    key: Array | None = None,
    value: Array | None = None,
    bias: Array | None = None,
    mask: Array | None = None,
    attention_bias: Array | None = None,
    past_key: Array | None = None,
    past_value: Array | None = None,
    *,
    num_heads: int,
    **options: float,
) -> list[Array]:
    if not key or not value:
        raise op.unsupported("has its queries, keys or values packed in one tensor, which is not supported")
    require_both(op, past_key=past_key, past_value=past_value)
    if bias:
        width = value.shape[-1] if value.rank == 3 else poly.product(value.shape[1::2])
        bias = with_shape(op, "its bias", bias, (2 * poly.product(query.shape[-1:]) + width,))

    def heads(x: Array, number: int) -> Array:
        if number and x.rank == 4:  # an earlier call's, which has its bias
            return x
        return in_heads(op, plus(op, x, bias and part(op, bias, 0, number * query.shape[-1], x.shape[-1])), num_heads)

    parts, past = list(map(heads, (query, key, value), range(3))), list(filter(None, (past_key, past_value)))
    results: list[Array] = op.checked(_attend_with_past, parts, past, mask, attention_bias, **options)
    return results


def _appended(op: Node, past: Array | None, new: Array, starts: Array, length: Size) -> Array:
    """A cache of some length with new keys or values from each sequence's start on, and zeros after them."""
    shape = (*new.shape[:2], length, new.shape[3])
    past = past and with_shape(op, "its past keys or values", past, (*shape[:2], *past.shape[2:3], shape[3]))

    def value(index: Shape) -> Expr:
        offset = word(index[2]) - starts.at(index[:1])
        fresh = new.at((*index[:2], as_index(least(most(offset, 0), new.shape[2] - 1)), index[3]))
        later = select(compare("lt", offset, word(new.shape[2])), fresh, 0)
        return select(compare("lt", offset, 0), past.padded(index, [2]), later) if past else later

    op.require(expr.before(0, new.shape[2]))
    return op.map(shape, value, new.dtype)


@lowers("com.microsoft.GroupQueryAttention")
def group_query_attention(
    op: Node,
    query: Array,
    key: Array | None,
    value: Array | None,
    past_key: Array | None,
    past_value: Array | None,
    last_positions: Array,
    total_length: Array,
    cosines: Array | None = None,
    sines: Array | None = None,
    places: Array | None = None,
    bias: Array | None = None,
    sinks: Array | None = None,
    key_scale: Array | None = None,
    value_scale: Array | None = None,
    query_norm: Array | None = None,
    key_norm: Array | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0,
    softcap: float = 0,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    local_window_size: int = -1,
    smooth_softmax: int = 0,
    qk_output: int = 0,
    qk_norm_epsilon: float = 1e-6,
) -> list[Array]:
    """Causal attention over a cache in which each sequence has a length of its own.

    A call whose queries are as many as `total_length` is a prompt, and starts every sequence anew.
    """
    if key_scale or value_scale or qk_output:
        raise op.unsupported("has a quantized cache or gives its scores, which is not supported")
    require_both(op, key=key, value=value)
    require_both(op, past_key=past_key, past_value=past_value)
    require_both(op, q_norm_weight=query_norm, k_norm_weight=key_norm)
    if local_window_size == 0:
        raise op.invalid("has a local_window_size of 0, which hides every key")
    if past_key and past_value:
        past_value = with_shape(op, "its past_value", past_value, (*past_key.shape[:3], *past_value.shape[-1:]))
    if key and value:
        query, key, value = (
            in_heads(op, query, num_heads),
            in_heads(op, key, kv_num_heads),
            in_heads(op, value, kv_num_heads),
        )
    else:
        packed = in_heads(op, query, num_heads + 2 * kv_num_heads)
        query = part(op, packed, 1, 0, num_heads)
        key, value = (part(op, packed, 1, num_heads + number * kv_num_heads, kv_num_heads) for number in range(2))
    if query_norm and key_norm:
        query, key = (
            rms_norm(op, x, weight, epsilon=qk_norm_epsilon) for x, weight in ((query, query_norm), (key, key_norm))
        )
    (batch, _, count, _), held = query.shape, past_key.shape[2] if past_key and past_key.rank == 4 else 0
    op.require_equal("new keys", key.shape[2], count)
    op.require_equal("lengths of sequences", poly.product(last_positions.shape), batch)
    (total,), lasts = (
        resolve(op, [single(op, total_length, "its total length", "i64")]),
        last_positions.reshape([batch]),
    )
    is_prompt = expr.equal(count, total)
    starts = op.map([batch], lambda i: select(is_prompt, 0, lasts.at(i, "i64") + 1 - word(count)))
    room = word(poly.minimum(held, total - count))
    message = "a sequence's length does not fit its total length or its cache"

    def fits(i: Shape) -> Expr:
        ends_inside = compare("lt", lasts.at(i, "i64"), word(total), unsigned=True)
        return ends_inside & compare("ge", starts.at(i), 0) & compare("le", starts.at(i), room)

    op.check([batch], fits, "InputError", message)
    if do_rotary:
        if not cosines or not sines:
            raise op.invalid("has do_rotary, and lacks its cos_cache or its sin_cache")
        places = _rotary_places(op, places, starts, is_prompt, count)
        query, key = (rotated(op, x, places, cosines, sines, bool(rotary_interleaved)) for x in (query, key))
    length = poly.maximum(total, held)
    caches = [_appended(op, old, new, starts, length) for old, new in ((past_key, key), (past_value, value))]
    with_bias = _bias_of(op, bias, (*query.shape[:3], total))

    def adjust(score: Expr, index: Shape) -> Expr:
        score = with_bias(apply("math.tanh", score / softcap) * softcap if softcap > 0 else score, index)
        # The padding of a prompt sees what its sequence's last token does.
        behind = least(starts.at(index[:1]) + word(index[2]), lasts.at(index[:1], "i64")) - word(index[3])
        is_hidden = compare("lt", behind, 0)
        return select(
            is_hidden | compare("ge", behind, local_window_size) if local_window_size >= 0 else is_hidden,
            -math.inf,
            score,
        )

    sinks = sinks or (op.map([num_heads], lambda _: scalar(0, query.dtype)) if smooth_softmax > 0 else None)
    sinks = sinks and with_shape(op, "its head_sink", sinks, (num_heads,))
    keys, values = (part(op, cache, 2, 0, total) for cache in caches)
    return [_attend(op, query, keys, values, scale, adjust, sinks), *caches]


def _rotary_places(op: Node, given: Array | None, starts: Array, is_prompt: Expr, count: Size) -> Array:
    """The position of each new token. A prompt's tokens follow the first position that is given."""
    shape = (starts.shape[0], count)
    if not given:
        return op.map(shape, lambda i: starts.at(i[:1]) + word(i[1]))
    given = with_shape(op, "its position_ids", given, shape)
    return op.map(shape, lambda i: select(is_prompt, given.at((0, 0), "i64") + word(i[1]), given.at(i, "i64")))
