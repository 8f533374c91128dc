"""Softmax and the normalization layers."""

from collections.abc import Callable, Sequence

from stepwell.ir.loops import poly
from stepwell.ir.loops.expr import Expr, apply, compare, select
from stepwell.ir.loops.poly import Shape, Size
from stepwell.to_linalg.builder import dtypes
from stepwell.to_linalg.builder.op import Array, element, scalar
from stepwell.to_linalg.onnx.lowering import Node, lowers
from stepwell.to_linalg.onnx.pointwise import floats_only, pointwise, stretched
from stepwell.to_linalg.onnx.reductions import along, position_of
from stepwell.to_linalg.ops import normalization as aten


def _register(name: str, function: Callable[[Node, Array, int], Array]) -> None:
    @lowers(name)
    def lower(op: Node, x: Array, *, axis: int | None = None) -> Array:
        floats_only(op, x)
        dim = op.axis((1 if op.opset < 13 else -1) if axis is None else axis, x.rank)
        # Before opset 13, all the dimensions from the axis on count as one.
        rows = x.reshape((*x.shape[:dim], poly.product(x.shape[dim:]))) if op.opset < 13 else x
        return function(op.giving((rows.shape, x.dtype)), rows, dim).reshape(x.shape)


def _hardmax(op: Node, x: Array, dim: int) -> Array:
    best = position_of("max", op, x, axis=dim)
    return op.result(
        lambda i: select(compare("eq", element(best, i, "i64"), scalar(i[dim], "i64")), scalar(1, x.dtype), 0)
    )


def _log_softmax(op: Node, x: Array, dim: int) -> Array:
    """The log-softmax along a dimension.

    The largest term's 1 stays out of the sum, where it would round away a likely class's small logarithm.
    """
    (reduction, _), dtype = along(op, x, [dim]), op.compute
    peak = reduction.apply("max", dtype, lambda index: x.at(index, dtype))

    def shifted(index: Shape) -> Expr:
        return x.at(index, dtype) - element(peak, index, dtype)

    def is_peak(index: Shape) -> Expr:
        return compare("eq", shifted(index), 0)

    peaks = reduction.apply("sum", dtype, lambda index: dtypes.convert(is_peak(index), "i1", dtype))
    rest = reduction.apply("sum", dtype, lambda index: select(is_peak(index), 0, apply("math.exp", shifted(index))))
    logarithm = op.map(rest.shape, lambda index: apply("math.log1p", rest.at(index) + (peaks.at(index) - 1)))
    return op.result(lambda index: shifted(index) - element(logarithm, index, dtype))


_register("Softmax", lambda op, x, dim: aten.softmax(op, x, dim, False))
_register("LogSoftmax", _log_softmax)
_register("Hardmax", _hardmax)


def _normalize(
    op: Node, x: Array, dims: Sequence[int], weight: Array, bias: Array | None, epsilon: float, stash_type: int = 1
) -> tuple[Array, ...]:
    """Normalize along `dims`, and return the result, the mean and the reciprocal deviation.

    Nothing is computed in less than the input's precision.
    """
    floats_only(op, x)
    stash, kept = op.element_type(stash_type), along(op, x, dims)[1]
    wide = op.giving((x.shape, "f64" if stash == "f64" else x.dtype), (kept, stash), (kept, stash))
    result, *statistics = aten.normalize(
        wide, x, dims, stretched(op, weight, x), bias and stretched(op, bias, x), epsilon
    )
    return op.giving((x.shape, x.dtype)).finish(result), *statistics


@lowers("LayerNormalization")
def layer_norm(
    op: Node,
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Array, ...]:
    first = axis if axis == x.rank else op.axis(axis, x.rank)
    return _normalize(op, x, range(first, x.rank), weight, bias, epsilon, stash_type)


@lowers("RMSNormalization")
def rms_norm(op: Node, x: Array, weight: Array, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Array:
    floats_only(op, x)
    dtype = "f64" if "f64" in (x.dtype, op.element_type(stash_type)) else "f32"
    reduction, _ = along(op, x, range(op.axis(axis, x.rank), x.rank))
    squares = reduction.mean(dtype, lambda index: x.at(index, dtype) * x.at(index, dtype))
    scale, weight = reduction.then(squares, lambda mean: apply("math.rsqrt", mean + epsilon)), stretched(op, weight, x)
    return op.giving((x.shape, weight.dtype)).result(
        lambda index: x.at(index, dtype) * element(scale, index, dtype) * element(weight, index, dtype)
    )


def _channels(op: Node, x: Array, *parts: Array) -> Size:
    """How many channels an input has. Each of the parameters in `parts` must have that length."""
    if x.rank < 2:
        raise op.invalid(f"has an input of rank {x.rank}, which has no channels")
    for part in parts:
        op.same_size([poly.product(part.shape), x.shape[1]], "numbers of parameters and of channels")
    return x.shape[1]


@lowers("InstanceNormalization")
def instance_norm(op: Node, x: Array, weight: Array, bias: Array, *, epsilon: float = 1e-5) -> Array:
    shape = [_channels(op, x, weight, bias)] + [1] * (x.rank - 2)
    return _normalize(op, x, range(2, x.rank), weight.reshape(shape), bias.reshape(shape), epsilon)[0]


@lowers("GroupNormalization")
def group_norm(
    op: Node, x: Array, weight: Array, bias: Array, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Array:
    if num_groups < 1:
        raise op.invalid(f"has {num_groups} groups")
    members = _channels(op, x) // num_groups
    op.same_size([members * num_groups, x.shape[1]], "numbers of channels in its groups and in its input")
    shape = [num_groups, members if op.opset >= 21 else 1] + [1] * (x.rank - 2)
    for part in (weight, bias):
        op.same_size([poly.product(part.shape), poly.product(shape)], "numbers of parameters given and needed")
    grouped = x.reshape([x.shape[0], num_groups, members, *x.shape[2:]])
    parts = weight.reshape(shape), bias.reshape(shape)
    return _normalize(op, grouped, range(2, grouped.rank), *parts, epsilon, stash_type)[0].reshape(x.shape)


@lowers("BatchNormalization")
def batch_norm(
    op: Node,
    x: Array,
    weight: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    is_test: int = 0,
    spatial: int = 1,
) -> list[Array]:
    floats_only(op, x)
    shape, given = x.shape, (mean, variance)
    if x.rank == 1 or not spatial:
        x = x.reshape((*shape[:1], poly.product(shape[1:])))
    channels = _channels(op, x, weight, bias, mean, variance)
    weight, bias, mean, variance = (part.reshape([channels]) for part in (weight, bias, mean, variance))
    updated = []
    if training_mode or (op.opset < 14 and op.outputs > 1):
        reduction, _ = along(op, x, [0, *range(2, x.rank)])
        mean, squares = reduction.moments(x, dtypes.widened(x.dtype))
        variance = reduction.then(squares, lambda total: total / reduction.count(total.type))
        mean, variance = mean.reshape([channels]), variance.reshape([channels])
        for old, new in zip(given, (mean, variance)):
            new = op.giving((old.shape, dtypes.widened(old.dtype))).finish(new)
            updated.append(pointwise(op, lambda a, b: a * momentum + b * (1 - momentum), old, new))
    typed = op.giving((x.shape, x.dtype), ((0,), x.dtype), ((0,), x.dtype))
    return [aten.batch_norm(typed, x, weight, bias, mean, variance, momentum, epsilon)[0].reshape(shape), *updated]


@lowers("LpNormalization")
def lp_norm(op: Node, x: Array, *, axis: int = -1, p: int = 2) -> Array:
    floats_only(op, x)
    if p not in (1, 2):
        raise op.invalid(f"has p = {p}, which is neither 1 nor 2")
    (reduction, _), dtype = along(op, x, [axis]), dtypes.widened(x.dtype)
    total = reduction.apply("sum", dtype, lambda i: abs(x.at(i, dtype)) if p == 1 else x.at(i, dtype) * x.at(i, dtype))
    norm = total if p == 1 else reduction.then(total, lambda value: apply("math.sqrt", value))
    return pointwise(op, lambda value, length: select(compare("eq", length, 0), 0, value / length), x, norm)
