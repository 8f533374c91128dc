"""One function for each kernel family and each way of multiplying. Its parameters are the dimensions that are swept.

A function's choices must not depend on its sizes, since one program may be compiled for all sizes of a dimension.
"""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
import transformers.integrations.moe  # noqa: F401  (registers its operator)

NARROW = (torch.bfloat16, torch.float16)
# However little it would gain, so that sizes from 1 take it.
ALWAYS_WINOGRAD = {"stepwell.graph.winograd.MOST_COST": math.inf}
ALWAYS_VERSIONS = {"stepwell.graph.versions.LEAST_ELEMENTS": 0}
ALWAYS_NARROW = {"stepwell.graph.narrow.matrices.LEAST_ELEMENTS": 0} | ALWAYS_VERSIONS
SHORT_BLOCKS = {"stepwell.graph.split_attention.BLOCK": 5}
SHORT_PARTS = {f"stepwell.graph.split_depth.{name}": 1 for name in ("LEAST_DEPTH", "LEAST_TERMS", "REUSE")}
ALWAYS_PIPELINES = {"stepwell.graph.fuse_producers._pays": lambda *sizes: True}
ALWAYS_BF16 = {"stepwell.lowering.schedules.attention.LEAST_SPEED": 0}


@dataclass(frozen=True)
class Family:
    function: Callable
    options: dict = field(default_factory=dict)  # of `stepwell.compile`
    constants: dict = field(default_factory=dict)  # of the compiler, to replace
    share: float = 0  # by which `bounds` moves operands, if more than their type's
    open_dimensions: tuple[str, ...] = ()  # those that are also swept as open sizes of one program

    @property
    def dimensions(self):
        return list(inspect.signature(self.function).parameters)[1:]


FAMILIES = {}


def family(**fields):
    def register(function):
        FAMILIES[function.__name__] = Family(function, **fields)
        return function

    return register


@family(constants=ALWAYS_VERSIONS, open_dimensions=("batch", "rows", "depth", "columns"))
def product(draw, batch, rows, depth, columns):
    draw.float_type(*NARROW, torch.float64)
    left, right = draw.data(batch, rows, depth), draw.choice(draw.weight, draw.weight, draw.data)
    return draw.epilogue(left @ right(*[batch] * draw.chance(0.3), depth, columns))


@family()
def reduced_products(draw, rows, depth, columns):
    """These index their operands as a matrix product does, but need not add."""
    products = draw.data(rows, depth, 1) * draw.weight(depth, columns)
    return draw.epilogue(draw.choice(torch.amax, torch.amin, torch.sum)(products, 1))


@family(open_dimensions=("rows", "blocks"))
def scaled_blocks(draw, rows, blocks, depth, columns):
    """A reduction of two levels: each block of the depth has its own sum, which is then scaled."""
    left, right = draw.data(blocks, rows, depth), draw.choice(draw.weight, draw.data)(blocks, depth, columns)
    scales = draw.weight(blocks, rows if draw.chance(0.3) else 1, columns)
    return draw.epilogue((left @ right * scales).sum(0))


@family(constants=SHORT_PARTS)
def split_depth(draw, rows, depth, columns):
    draw.float_type(torch.float64)
    x = draw.data(rows, draw.choice(1, 2), 4 * depth)
    steps = (
        lambda: draw.epilogue(x @ draw.weight(4 * depth, columns)),
        lambda: draw.choice(torch.sum, torch.amax)(x, draw.choice((2,), (0, 2), (0, 1, 2))),
        lambda: draw.epilogue(draw.data(4 * depth, columns).sum(0)),
    )
    return draw.choice(*steps)()


def _integer_operand(draw, make, *shape, type):
    dtype = draw.choice(torch.int8, torch.uint8)
    zero = draw.choice(0, 0, 7, torch.iinfo(dtype).max)
    widened = draw.widened(make(*shape, dtype=dtype), type)
    return widened - zero if zero else widened


@family(open_dimensions=("rows", "depth"))
def integer_product(draw, rows, depth, columns):
    left = _integer_operand(draw, draw.data, rows, depth, type=torch.int32)
    right = _integer_operand(draw, draw.choice(draw.weight, draw.data), depth, columns, type=torch.int32)
    sums = left @ right
    steps = (lambda: sums, lambda: 5 - sums, lambda: sums * 3 + sums.clamp(min=0), lambda: sums.T)
    return draw.choice(*steps)()


def _narrowed_layer(draw, rows, depth, columns, **properties):
    """Shallower layers keep their precision."""
    depth += 15
    if draw.chance(0.6):
        left = draw.data(rows, depth, **properties)
        return draw.epilogue(left @ draw.weight(depth, columns, is_frozen=True, **properties))
    size, image = draw.choice(1, 3), draw.data(1, depth, 3, rows, **properties)
    weights = draw.weight(columns, depth, size, size, is_frozen=True, **{"is_shared_scale": size == 3} | properties)
    return draw.epilogue(F.conv2d(image, weights, padding=size // 2), 1)


@family(
    options={"precision": "bf16"}, constants=ALWAYS_WINOGRAD | ALWAYS_NARROW, share=2**-7, open_dimensions=("rows",)
)
def layer_in_bf16(draw, rows, depth, columns):
    return _narrowed_layer(draw, rows, depth, columns)


@family(
    options={"precision": "int8"}, constants=ALWAYS_WINOGRAD | ALWAYS_NARROW, share=1 / 127, open_dimensions=("rows",)
)
def layer_in_int8(draw, rows, depth, columns):
    draw.patterns_left_out.add("NaN")  # it reaches all that shares its scale
    return _narrowed_layer(draw, rows, depth, columns, is_shared_scale=True)


@family(constants={"stepwell.targets.cpu.amx.multiplier.Amx.speed": lambda self, shape: 99}, open_dimensions=("rows",))
def products_of_words(draw, rows, words, columns):
    """Exact products and convolutions in bytes or bf16, on a matrix unit wherever it can take them."""
    depth, is_convolution = words * draw.choice(2, 4, 4, 16), draw.chance(0.4)
    size, arguments, sides = _window(draw, draw.choice(1, 3), rows)
    shapes = ((1, depth, *sides), (columns, depth, *size)) if is_convolution else ((rows, depth), (depth, columns))
    if draw.chance(0.5):
        left, right = draw.data(*shapes[0], dtype=torch.bfloat16), draw.weight(*shapes[1], dtype=torch.bfloat16)
        left, right = draw.widened(left, torch.float32), draw.widened(right, torch.float32)
    else:
        left = _integer_operand(draw, draw.data, *shapes[0], type=torch.float32) * 2**-12
        right = _integer_operand(draw, draw.weight, *shapes[1], type=torch.float32) * 0.5
    return F.conv2d(left, right, **arguments) if is_convolution else (left @ right).relu()


@family(options={"precision": "int4"}, constants=ALWAYS_NARROW, share=1 / 8, open_dimensions=("rows",))
def layer_in_int4(draw, rows, depth, columns):
    draw.patterns_left_out.add("NaN")
    return _narrowed_layer(draw, rows, 2 * depth, columns, is_shared_scale=True)


def _with_coded_weight(draw, rows, blocks, columns, **properties):
    """Products with a weight that is dequantized from codes of a few bits, and lookups in it."""
    bits, block = draw.choice(2, 4, 4, 8), draw.choice(16, 24, 32, 32, 64)
    depth, experts = blocks * block - draw.choice(0, 0, 0, 1, 6), draw.choice(1, 1, 3)
    codes = draw.weight(experts, columns, blocks, block, dtype=torch.uint8, is_frozen=True) & (2**bits - 1)
    codes, shape = draw.widened(codes, torch.float32), (experts, columns, blocks, 1)
    scales = draw.weight(*draw.choice(shape, shape, (experts, columns, 1, 1)), is_frozen=True)
    zeros = draw.widened(draw.weight(*shape, dtype=torch.uint8, is_frozen=True) & 3, torch.float32)
    formulas = (
        lambda: (codes - 2 ** (bits - 1)) * scales,
        lambda: (codes - zeros) * scales,
        lambda: codes * scales + draw.weight(*shape, is_frozen=True),
    )
    weights = draw.choice(*formulas)().flatten(2)[..., :depth]
    uses = (
        lambda: draw.epilogue(draw.data(rows, depth, **properties) @ weights[0].T),
        lambda: draw.epilogue(draw.data(2, rows, depth, **properties) @ weights[draw.indices(2, limit=experts)].mT),
        lambda: F.conv2d(draw.data(1, depth, 2, rows, **properties), weights.permute(1, 2, 0)[:, :, None], padding=1),
        lambda: (draw.data(rows, depth, **properties) @ weights[0].T, weights[0][draw.indices(rows, limit=columns)]),
        lambda: weights[0][draw.indices(rows, limit=columns)],
    )
    return draw.choice(uses[0], *uses)()


@family(constants=ALWAYS_NARROW, open_dimensions=("rows",))
def coded_weights(draw, rows, blocks, columns):
    return _with_coded_weight(draw, rows, blocks, columns)


@family(options={"precision": "int8"}, constants=ALWAYS_NARROW, share=1 / 127, open_dimensions=("rows",))
def coded_weights_as_integers(draw, rows, blocks, columns):
    draw.patterns_left_out.add("NaN")
    return _with_coded_weight(draw, rows, blocks, columns, is_shared_scale=True)


def _projections(draw, rows, depth, columns, **properties):
    """Products that share their input, which is often one row. They are independent, or one gates another."""
    x = draw.data(draw.choice(1, rows), depth, **properties)

    def projected(count):
        return x @ draw.weight(depth, count, is_frozen=True, **properties)

    uses = (
        lambda: (draw.epilogue(projected(columns)), projected(columns + 70), draw.epilogue(projected(columns))),
        lambda: projected(columns + 60).tanh() * projected(columns + 60),
        lambda: (first := projected(columns), projected(columns) + first.flip(1), projected(columns) + first),
    )
    return draw.choice(*uses)()


@family(constants=ALWAYS_VERSIONS, open_dimensions=("rows",))
def projections(draw, rows, depth, columns):
    return _projections(draw, rows, depth, columns)


@family(options={"precision": "int4"}, constants=ALWAYS_NARROW, share=1 / 8, open_dimensions=("rows",))
def projections_in_int4(draw, rows, depth, columns):
    draw.patterns_left_out.add("NaN")
    return _projections(draw, rows, 4 * depth + 28, columns, is_shared_scale=True)


def _ends_of_runs(draw, rows, groups):
    return draw.indices(groups, limit=rows + 1).sort().values.to(torch.int32)


def _experts(draw, rows, groups, depth, columns, **properties):
    ends = _ends_of_runs(draw, rows, groups)
    weights = draw.weight(groups, depth, columns, **properties)
    return torch.ops.transformers.grouped_mm_fallback(draw.data(rows, depth, **properties), weights, ends)


@family(open_dimensions=("rows",))
def experts_gradients(draw, rows, groups, depth, columns):
    x, weights, gradient = draw.data(rows, depth), draw.weight(groups, depth, columns), draw.data(rows, columns)
    return torch.ops.transformers.grouped_mm_fallback_backward(x, weights, _ends_of_runs(draw, rows, groups), gradient)


@family(constants=ALWAYS_VERSIONS, open_dimensions=("rows",))
def experts(draw, rows, groups, depth, columns):
    return _experts(draw, rows, groups, depth, columns)


@family(options={"precision": "int8"}, constants=ALWAYS_NARROW, share=1 / 127, open_dimensions=("rows",))
def experts_in_int8(draw, rows, groups, depth, columns):
    draw.patterns_left_out.add("NaN")
    return _experts(draw, rows, groups, depth + 31, columns, is_shared_scale=True)


def _window(draw, height, width):
    """A window's size, its other arguments, and the sides of an image that it fits into at `height` and `width` 1."""
    size, dilation = (draw.choice(1, 2, 3, 3, 5), draw.choice(1, 2, 3, 3, 5)), draw.choice(1, 1, 1, 2)
    padding = tuple(draw.choice(0, side // 2) for side in size)
    sides = [n + max((side - 1) * dilation - 2 * pad, 0) for n, side, pad in zip((height, width), size, padding)]
    return size, {"stride": draw.choice(1, 1, 2), "padding": padding, "dilation": dilation}, sides


def _filters(draw, *shape):
    """Winograd's method rounds relative to a filter's largest weight, and not to each."""
    return draw.weight(*shape, is_shared_scale=shape[2:] == (3, 3))


def _convolve(draw, batch, channels, filters, height, width):
    (size, arguments, sides), groups = _window(draw, height, width), draw.choice(1, 1, 1, 2)
    image, weights = draw.data(batch, channels * groups, *sides), _filters(draw, filters * groups, channels, *size)
    return draw.epilogue(F.conv2d(image, weights, groups=groups, **arguments), 1)


@family(open_dimensions=("batch", "height", "width"))
def convolution(draw, batch, channels, filters, height, width):
    draw.float_type(*NARROW)
    return _convolve(draw, batch, channels, filters, height, width)


@family(constants={"stepwell.graph.transpose_operands.LEAST_VECTORS_FOR_UNEVEN_ROWS": 0}, open_dimensions=("side",))
def strided_pointwise(draw, batch, channels, filters, side):
    """With an open side, the pixels that it reads are copied first."""
    draw.float_type(*NARROW)
    image, weights = draw.data(batch, channels, side + 2, side + 4), draw.weight(filters, channels, 1, 1)
    return draw.epilogue(F.conv2d(image, weights, stride=draw.choice(2, (1, 2), (3, 1)), padding=draw.choice(0, 1)), 1)


@family()
def convolution_gradients(draw, channels, filters, height, width):
    size, arguments, sides = _window(draw, height, width)
    image, weights = draw.data(draw.choice(1, 2), channels, *sides), _filters(draw, filters, channels, *size)
    result = F.conv2d(image, weights, **arguments)
    draw.patterns_left_out.add("NaN")  # eager multiplies a NaN by padding where a formula need not
    gradient = torch.where(result > 0, draw.data(*result.shape), 0)
    return (
        torch.nn.grad.conv2d_input(image.shape, weights, gradient, **arguments),
        torch.nn.grad.conv2d_weight(image, weights.shape, gradient, **arguments),
    )


def _three_by_three(draw, batch, channels, filters, height, width):
    padding = draw.choice(0, 1, 1)
    image = draw.data(batch, channels + 1, height + 2 - 2 * padding, width + 2 - 2 * padding)
    return draw.epilogue(F.conv2d(image, _filters(draw, filters + 1, channels + 1, 3, 3), padding=padding), 1)


@family(constants=ALWAYS_WINOGRAD, open_dimensions=("batch", "height", "width"))
def winograd(draw, batch, channels, filters, height, width):
    return _three_by_three(draw, batch, channels, filters, height, width)


@family(options={"opt_level": 3}, constants=ALWAYS_WINOGRAD, open_dimensions=("width",))
def winograd_in_large_tiles(draw, channels, filters, height, width):
    draw.patterns_left_out.update(("blank", "one-hot", "outlier", "NaN"))  # a result depends on its whole tile
    return _three_by_three(draw, 1, channels, filters, height, width)


@family(constants=ALWAYS_WINOGRAD, open_dimensions=("width",))
def integer_convolution(draw, channels, filters, height, width):
    """As quantized files have it: on floats that were bytes. The sums are exact, and are then rounded once."""
    size, arguments, sides = _window(draw, height, width)
    if draw.chance(0.4):
        size, arguments, sides = (3, 3), {"padding": 1}, (height, width)
    groups, shape = draw.choice(*[(1, (filters, channels))] * 2, (channels, (channels, 1)))
    image = _integer_operand(draw, draw.data, 1, channels, *sides, type=torch.float32)
    weights = _integer_operand(draw, draw.weight, *shape, *size, type=torch.float32)
    return F.conv2d(image * 0.25, weights * 0.5, groups=groups, **arguments)


@family(open_dimensions=("rows",))
def requantized_product(draw, rows, depth, columns):
    """A layer of a quantized file, perhaps with a sum after it. With powers of two as scales, nothing else rounds."""

    def quantized(real, scale, zero, dtype):
        whole, limits = (real / scale).round() + zero, torch.iinfo(dtype)
        whole = torch.where(whole > limits.min, whole, limits.min)
        return torch.where(whole < limits.max, whole, limits.max).to(torch.int32).to(dtype)

    left = _integer_operand(draw, draw.data, rows, depth, type=torch.float32)
    right = _integer_operand(draw, draw.weight, depth, columns, type=torch.float32)
    bias = draw.widened(draw.weight(columns, dtype=torch.int8, is_frozen=True), torch.float32)
    dtype, zero = draw.choice(torch.int8, torch.uint8), draw.choice(0, 3, 100)
    codes = quantized((left * 0.25) @ (right * 0.5) + bias, 64, zero, dtype)
    if draw.chance(0.5):
        return codes
    other = _integer_operand(draw, draw.data, rows, columns, type=torch.float32)
    return quantized(draw.widened(codes.to(torch.int32) - zero, torch.float32) * 64 + other * 16, 128, 5, dtype)


@family(open_dimensions=("height", "width"))
def depthwise(draw, channels, height, width):
    draw.float_type(*NARROW)
    size, arguments, sides = _window(draw, height, width)
    image, weights = draw.data(1, channels, *sides), _filters(draw, channels * draw.choice(1, 1, 2), 1, *size)
    return draw.epilogue(F.conv2d(image, weights, groups=channels, **arguments), 1)


@family(constants=ALWAYS_PIPELINES, open_dimensions=("batch",))
def fed_window(draw, batch, depth, channels, height, width):
    size, arguments, sides = _window(draw, height, width)
    taps, channels = draw.choice(1, 1, 2), channels * draw.choice(1, 1, 16) + 1
    image = draw.data(batch, depth + 1, *(side + taps - 1 for side in sides))
    wide = F.conv2d(image, _filters(draw, channels, depth + 1, taps, taps)) + draw.weight(channels, 1, 1)
    if draw.chance(0.3):
        return F.max_pool2d(wide, min(3, *sides), draw.choice(1, 2, 4), min(3, *sides) // 2)
    return draw.epilogue(F.conv2d(wide, _filters(draw, channels, 1, *size), groups=channels, **arguments), 1)


@family(constants=ALWAYS_WINOGRAD | ALWAYS_PIPELINES, open_dimensions=("batch", "height", "width"))
def winograd_in_one_kernel(draw, batch, channels, filters, height, width):
    return _three_by_three(draw, batch, channels, filters, 2 * height, width)


@family(open_dimensions=("channels",))
def pooling(draw, channels, height, width):
    draw.float_type(*NARROW)
    size, arguments, sides = _window(draw, height, width)
    image = draw.data(draw.choice(1, 2), channels, *sides)
    if draw.chance(0.5):
        return draw.epilogue(F.max_pool2d(image, size, **arguments), 1)
    counts_padding = draw.chance(0.5)
    return draw.epilogue(F.avg_pool2d(image, size, arguments["stride"], arguments["padding"], False, counts_padding), 1)


def _attend(draw, query, key, value, may_be_few):
    scores = query @ key.mT * 0.3
    queries, keys = scores.shape[-2:]
    position = torch.arange(queries)[:, None] - torch.arange(keys)
    plain = (lambda: scores, lambda: scores.tanh() * 5, lambda: scores + draw.weight(queries, keys))
    hiding = (
        lambda: scores.masked_fill(position < 0, -math.inf),
        lambda: scores + torch.where(position < 0, -math.inf, 0),
        lambda: scores.masked_fill(~draw.data(queries, keys, dtype=torch.bool), torch.finfo(torch.float32).min),
        lambda: scores.masked_fill((position + draw.indices(1, limit=9)).abs() > 3, -math.inf),
    )
    mask = draw.choice(*plain, *hiding)
    if (may_be_few or draw.is_for_gpu) and mask in hiding:
        draw.patterns_left_out.add("NaN")  # a hidden key is not read, where eager multiplies its NaN by 0
    return draw.epilogue(mask().softmax(-1) @ value)


@family(open_dimensions=("heads", "keys"))
def attention(draw, heads, queries, keys, features, values):
    """From 12 queries on they lie along the lanes, and more than 128 keys take several blocks."""
    more, keys, group = draw.choice(0, 11, 11, 11), keys + draw.choice(0, 0, 125), draw.choice(1, 1, 3)
    query = draw.data(heads, group, queries + more, features)
    key, value = draw.data(heads, 1, keys, features), draw.data(heads, 1, keys, values)
    return _attend(draw, query, key, value, may_be_few=not more)


@family(constants=SHORT_BLOCKS, open_dimensions=("heads", "queries", "keys"))
def decoding(draw, heads, queries, keys, features, values):
    """A few queries, or an open number that may be 1, and the filled part of a cache that may have 16 bits."""
    group, dtype = draw.choice(1, 3, 5), draw.choice(torch.float32, *NARROW)
    query = draw.data(heads, group, draw.choice(1, queries, queries), features + 7)
    key, value = (
        draw.widened(draw.data(heads, 1, keys + 2, size, dtype=dtype, is_in_order=True)[:, :, 1:-1], torch.float32)
        for size in (features + 7, values)
    )
    return _attend(draw, query, key, value, may_be_few=True)


@family(options={"precision": "bf16"}, constants=ALWAYS_BF16, share=2**-7, open_dimensions=("keys",))
def attention_in_bf16(draw, heads, queries, keys, features, values):
    draw.patterns_left_out.add("outlier")  # rounding a huge score decides which key wins
    return attention(draw, heads, queries, keys, features, values)


@family(open_dimensions=("rows", "length"))
def rows_and_norms(draw, rows, length):
    draw.float_type(*NARROW, torch.float64)
    x = draw.data(draw.choice(1, 3), rows, length)
    steps = (
        lambda: x.softmax(draw.choice(1, 2)),
        lambda: (x + draw.weight(length)).softmax(-1),
        lambda: F.layer_norm(x, x.shape[2:], draw.weight(length)),
        lambda: F.rms_norm(x, x.shape[1:], eps=1e-5),
        lambda: x - x.amax(-1, keepdim=True),
        lambda: F.rms_norm(torch.cat([x, x * 2, -x], -1), [3 * x.shape[-1]], eps=1e-5).unflatten(-1, (-1, 3)).amax(-1),
    )
    return draw.epilogue(draw.choice(*steps)())


@family(open_dimensions=("rows", "length"))
def reduction(draw, rows, length):
    draw.float_type(*NARROW, torch.float64)
    x, dim = draw.data(draw.choice(1, 3), rows, length), draw.choice(0, 1, 2)
    steps = (
        lambda: draw.epilogue(x.sum(dim)),
        lambda: x.mean((dim, dim - 1)),
        lambda: draw.epilogue(x.amax(dim)),
        lambda: (x * draw.data(rows, length)).sum(dim),
        lambda: x.argmax(dim),
        lambda: (x > 1).any(dim),
        lambda: draw.data(rows, length, dtype=draw.choice(torch.int8, torch.int16)).sum(dim - 1 if dim else 0),
        lambda: x.cumsum(dim),
    )
    return draw.choice(*steps)()


@family(open_dimensions=("rows", "length"))
def elementwise(draw, rows, length):
    draw.float_type(*NARROW, torch.float64)
    x, y = draw.data(rows, length), draw.data(rows, length)
    dim, row, shift = draw.choice(0, 1), torch.arange(x.shape[0])[:, None], draw.choice(1, 2, 3)
    steps = (
        lambda: x * y,
        lambda: x + draw.data(rows, 1),
        lambda: torch.cat([x, y.exp().clamp(max=9), x], dim),
        lambda: torch.stack([x + y, x - y, x * y], dim),
        lambda: torch.stack([x + y, x - y]).repeat_interleave(shift, 0),
        lambda: torch.stack([x + y, x - y]).repeat(shift, 1, 1),
        lambda: F.pad(x, (shift, 1, 0, shift), value=0.5),
        lambda: x.flip(dim) + y.roll(shift, dim),
        lambda: torch.where(row // 2 < shift, x, y),
        lambda: torch.where(x > y, x, y.flip(dim)),
        lambda: x.index_select(dim, draw.indices(rows + 1, limit=(rows, length)[dim])),
        lambda: x.gather(1, draw.indices(rows, length, limit=length)),
    )
    return draw.epilogue(draw.choice(*steps)())


@family(open_dimensions=("length",))
def short_strides(draw, rows, length):
    """Pairs of neighbours, which are taken apart or put together, and lines that are read backward."""
    draw.float_type(*NARROW, torch.float64)
    pairs, x = draw.data(rows, length, 2), draw.data(rows, length)
    real, imag = pairs[..., 0], pairs[..., 1]
    steps = (
        lambda: torch.stack([real * x - imag, real + imag * x], -1),
        lambda: pairs.flip(1) * x[..., None],
        lambda: pairs.flip(2) + pairs,
        lambda: real.flip(1) * imag + x.flip(1),
        lambda: F.pad(x[..., None], (1, 0), value=0.5),
    )
    return draw.epilogue(draw.choice(*steps)())


@family(open_dimensions=("rows",))
def ordering(draw, rows, length):
    """Only values are compared, since PyTorch leaves the order of equal ones open."""
    draw.float_type(*NARROW)
    x, count, is_largest = draw.data(rows, length), min(draw.choice(1, 2, 5, 20), length), draw.chance(0.5)
    steps = (
        lambda: x.sort(draw.choice(0, 1), descending=is_largest).values,
        lambda: x.topk(count, largest=is_largest).values,
        lambda: x.kthvalue(count).values,
        lambda: x.median(1).values,
    )
    return draw.choice(*steps)()


@family()
def scatter(draw, rows, length, updates):
    x, dim = draw.data(rows, length) * 2, draw.choice(0, 1)
    size, shape = (rows, length)[dim], (updates, length) if dim == 0 else (rows, updates)
    steps = (
        lambda: x.index_add(dim, draw.indices(updates, limit=size), draw.data(*shape)),
        lambda: x.scatter_add(dim, draw.indices(*shape, limit=size), draw.data(*shape)),
        lambda: x.slice_scatter(draw.data(*shape).narrow(dim, 0, min(size, updates)), dim, -min(size, updates)),
    )
    return draw.epilogue(draw.choice(*steps)())


@family(open_dimensions=("rows", "depth", "columns"))
def half_product(draw, batch, rows, depth, columns):
    """Always in 16 bits, for a GPU's matrix instructions. Now and then the depth is long, or the sums stay in f32."""
    draw.dtype, depth = draw.choice(*NARROW), depth * draw.choice(1, 1, 1, 8)
    left = draw.data(batch, rows, depth)
    right = draw.choice(draw.weight, draw.weight, draw.data)(*[batch] * draw.chance(0.3), depth, columns)
    if draw.chance(0.2):
        left, right = draw.widened(left, torch.float32), draw.widened(right, torch.float32)
    return draw.epilogue(left @ right)


@family(open_dimensions=("batch", "width"))
def half_convolution(draw, batch, channels, filters, height, width):
    draw.dtype = draw.choice(*NARROW)
    return _convolve(draw, batch, channels, filters, height, width)


def _scaled_dot_product(draw, heads, queries, keys, features, values):
    """PyTorch's own attention, whose scores are never rounded, with its masks and grouped heads."""
    group, values = draw.choice(1, 1, 2, 3), draw.choice(features, features, values)
    query, key = draw.data(1, heads * group, queries, features), draw.data(1, heads, keys, features)
    value = draw.data(1, heads, keys, values)
    position = torch.arange(query.shape[2])[:, None] - torch.arange(key.shape[2])
    plain = (dict, lambda: {"scale": 0.3}, lambda: {"attn_mask": draw.weight(heads * group, queries, keys)})
    hiding = (
        lambda: {"is_causal": True},
        lambda: {"attn_mask": position + key.shape[2] >= query.shape[2]},  # causal, after a cache
        lambda: {"attn_mask": (position + draw.indices(1, limit=40)).abs() < 20},
        lambda: {"attn_mask": draw.data(queries, keys, dtype=torch.bool)},
        lambda: {"attn_mask": (torch.arange(key.shape[2]) <= draw.indices(1, limit=keys))[None]},  # padding
    )
    mask = draw.choice(*plain, *hiding, hiding[0])
    if mask in hiding:
        draw.patterns_left_out.add("NaN")  # whether a hidden NaN shows differs among eager's own kernels
    return draw.epilogue(F.scaled_dot_product_attention(query, key, value, enable_gqa=group > 1, **mask()))


@family(open_dimensions=("queries", "keys"))
def half_attention(draw, heads, queries, keys, features, values):
    draw.dtype = draw.choice(*NARROW)
    return _scaled_dot_product(draw, heads, queries + draw.choice(0, 16), keys, features, values)


@family(open_dimensions=("keys",))
def few_queries(draw, heads, keys, features, values):
    """One query or a few, in any type, over a cache that may be long enough to be cut into blocks."""
    draw.dtype = draw.choice(torch.float32, *NARROW)
    return _scaled_dot_product(draw, heads, draw.choice(1, 1, 2, 5), keys * draw.choice(1, 1, 9), features, values)


def _long_lines(draw, length, dtype=None):
    """A few lines of up to many thousand elements, which several blocks of a GPU share, and their dimension."""
    dim, lines = draw.choice(0, 1, 1), draw.choice(1, 1, 2, 5)
    length = length * draw.choice(8, 33, 64, 131) + draw.choice(0, 0, 1, 3)
    return draw.data(*((lines, length) if dim else (length, lines)), dtype=dtype), dim


@family(open_dimensions=("length",))
def long_reduction(draw, length):
    draw.float_type(*NARROW, torch.float64)
    x, dim = _long_lines(draw, length)
    steps = (
        lambda: draw.epilogue(x.sum(dim)),
        lambda: x.mean(),
        lambda: draw.epilogue(x.amin(dim)),
        lambda: (x * x.flip(dim)).sum(dim),
        lambda: x.argmax(dim),
        lambda: x.argmin(),
        lambda: tuple(x.clamp(max=1).max(dim)),  # the first of many ties
        lambda: ((x > 3.5).any(dim), (x > 0).sum(dim)),
        lambda: x.var(dim),
        lambda: x.log_softmax(dim),
    )
    return draw.choice(*steps)()


@family(open_dimensions=("length",))
def long_scan(draw, length):
    draw.float_type(torch.float64)
    x, dim = _long_lines(draw, length)
    steps = (
        lambda: draw.epilogue(x.cumsum(dim)),
        lambda: x.flip(dim).cumsum(dim).flip(dim),
        lambda: (x > 0).cumsum(dim),
        lambda: torch.where(x > 0, 1, -1).cumprod(dim),
        lambda: tuple(x.cummax(dim)),
    )
    return draw.choice(*steps)()


@family(open_dimensions=("length",))
def long_ordering(draw, length):
    """A stable sort's positions are compared too. Bytes have many ties."""
    x, dim = _long_lines(draw, length, draw.choice(torch.float32, torch.float32, torch.int8, torch.int32, *NARROW))
    count, is_largest = draw.choice(1, 3, 8), draw.chance(0.5)
    steps = (
        lambda: tuple(x.sort(dim=dim, descending=is_largest, stable=True)),
        lambda: x.argsort(dim=dim, descending=is_largest, stable=True),
        lambda: x.topk(count, dim, is_largest).values,
        lambda: x.median(dim).values,
    )
    return draw.choice(*steps)()


@family(open_dimensions=("updates",))
def long_scatter(draw, rows, length, updates):
    """Many updates, of which several reach each place."""
    draw.float_type(*NARROW, torch.float64)
    x, updates = draw.data(rows, length), updates * draw.choice(1, 8, 17)

    def places(*shape, limit=rows):
        return draw.indices(*shape, limit=limit)

    reduction, includes_self = draw.choice("amax", "amin", "sum", "mean"), draw.chance(0.5)
    steps = (
        lambda: x.index_add(0, places(updates), draw.data(updates, length)),
        lambda: x.index_put((places(updates), places(updates, limit=length)), draw.data(updates), accumulate=True),
        lambda: x.scatter_reduce(
            0, places(updates, length), draw.data(updates, length), reduction, include_self=includes_self
        ),
        lambda: x.scatter(1, places(rows, updates, limit=length), 2.5),
        lambda: torch.zeros(rows, dtype=torch.int64).scatter_add(0, places(updates), places(updates, limit=99)),
    )
    return draw.choice(*steps)()
