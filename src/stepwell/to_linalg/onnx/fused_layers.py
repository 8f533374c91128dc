"""The activations, products and norms into which ONNX Runtime's optimizers fuse several standard operators.

Each is expanded again, so that it compiles to the same kernels as the plain graph.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from stepwell.ir.loops import expr
from stepwell.ir.loops.expr import apply, compare
from stepwell.to_linalg.builder import dtypes
from stepwell.to_linalg.builder.constants import expect, vector
from stepwell.to_linalg.builder.op import Array, element, scalar
from stepwell.to_linalg.onnx.activations import gelu
from stepwell.to_linalg.onnx.gathering import gather
from stepwell.to_linalg.onnx.lowering import STANDARD_OPSET, Node, lowers
from stepwell.to_linalg.onnx.normalization import layer_norm, rms_norm
from stepwell.to_linalg.onnx.pointwise import pointwise, same_type, stretched
from stepwell.to_linalg.onnx.products import matmul
from stepwell.to_linalg.onnx.reductions import along
from stepwell.to_linalg.onnx.reshaping import transpose
from stepwell.to_linalg.onnx.slicing import part

# The activations that a product may be fused with, and the attributes of each.
_ACTIVATIONS: dict[str, Sequence[str]] = dict.fromkeys(
    ("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh", "HardSwish"), ()
)
_ACTIVATIONS |= dict.fromkeys(("Elu", "LeakyRelu", "ThresholdedRelu"), ("alpha",))
_ACTIVATIONS |= {"HardSigmoid": ("alpha", "beta"), "Selu": ("alpha", "gamma"), "Clip": ("min", "max")}


def require_both(op: Node, **pair: Array | None) -> None:
    """Refuse a node that has only one of two optional inputs."""
    if len(set(map(bool, pair.values()))) > 1:
        raise op.invalid(f"needs both its {' and its '.join(pair)}, or neither")


def plus(op: Node, x: Array, *others: Array | None) -> Array:
    """A tensor with some others added, each of which is broadcast to it or absent."""
    same_type(op, x, *others)
    for other in filter(None, others):
        x = pointwise(op, dtypes.add, x, stretched(op, other, x))
    return x


lowers("com.microsoft.Gelu")(lambda op, x: gelu(op, x))


@lowers("com.microsoft.BiasGelu")
def bias_gelu(op: Node, x: Array, bias: Array) -> Array:
    return gelu(op, plus(op, x, bias))


@lowers("com.microsoft.FastGelu")
def fast_gelu(op: Node, x: Array, bias: Array | None = None) -> Array:
    return gelu(op, plus(op, x, bias), approximate="tanh")


@lowers("com.microsoft.QuickGelu")
def quick_gelu(op: Node, x: Array, *, alpha: float = 1.702) -> Any:
    return op.call("Swish", x, alpha=alpha)


def _activated(op: Node, x: Array, name: str, values: Sequence[float]) -> Any:
    if not name:
        return x
    if name not in _ACTIVATIONS or len(values) > len(_ACTIVATIONS[name]):
        raise op.unsupported(f"has the activation {name} with {len(values)} parameters, which is not supported")
    if name == "Clip":
        return replace(op, opset=STANDARD_OPSET).call(
            name, x, *(vector(op, [bound], x.dtype).reshape(()) for bound in values)
        )
    return replace(op, opset=STANDARD_OPSET).call(name, x, **dict(zip(_ACTIVATIONS[name], values)))


@lowers("com.microsoft.FusedConv")
def fused_convolution(
    op: Node,
    x: Array,
    weight: Array,
    bias: Array | None = None,
    residual: Array | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **geometry: Any,
) -> Any:
    return _activated(
        op, plus(op, op.call("Conv", x, weight, bias, **geometry), residual), activation, activation_params
    )


@lowers("com.microsoft.FusedGemm")
def fused_gemm(op: Node, *inputs: Array, activation: str = "", **attributes: Any) -> Any:
    values = [
        attributes.pop(key) for name in _ACTIVATIONS.get(activation, ()) if (key := f"activation_{name}") in attributes
    ]
    if values and len(values) != len(_ACTIVATIONS[activation]):
        raise op.invalid(f"lacks a parameter of its activation {activation}")
    return _activated(op, op.call("Gemm", *inputs, **attributes), activation, values)


@lowers("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul")
def fused_product(
    op: Node,
    a: Array,
    b: Array,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Array:
    def arranged(x: Array, swaps: int, has_rows_first: int) -> Array:
        order = [*range(1, x.rank - 1), 0, x.rank - 1] if has_rows_first and x.rank > 2 else list(range(x.rank))
        return transpose(op, x, perm=[*order[:-2], *order[-2:][::-1]] if swaps else order)

    product = matmul(op, arranged(a, transA, transBatchA), arranged(b, transB, transBatchB))
    return pointwise(op, lambda value: value * alpha, product)


def _reciprocal_root(op: Node, x: Array, axis: int, epsilon: float) -> Array:
    reduction, _ = along(op, x, range(op.axis(axis, x.rank), x.rank))
    squares = reduction.mean("f32", lambda index: x.at(index, "f32") * x.at(index, "f32"))
    return reduction.then(squares, lambda mean: apply("math.rsqrt", mean + epsilon))


@lowers("SimplifiedLayerNormalization")
def simplified_norm(
    op: Node, x: Array, weight: Array, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Array]:
    result = rms_norm(op, x, weight, axis=axis, epsilon=epsilon, stash_type=stash_type)
    return [result, *([_reciprocal_root(op, x, axis, epsilon)] if op.outputs > 1 else [])]


@lowers("com.microsoft.SkipLayerNormalization")
def skip_norm(
    op: Node,
    x: Array,
    skip: Array,
    weight: Array,
    shift: Array | None = None,
    bias: Array | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Array]:
    total = plus(op, x, bias, skip)
    return [*layer_norm(op, total, weight, shift, epsilon=epsilon), total]


@lowers("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_simplified_norm(
    op: Node, x: Array, skip: Array, weight: Array, bias: Array | None = None, *, epsilon: float = 1e-12
) -> list[Array]:
    total = plus(op, x, bias, skip)
    scale = _reciprocal_root(op, total, -1, epsilon)
    return [rms_norm(op, total, weight, epsilon=epsilon), op.map(scale.shape, lambda _: scalar(0, "f32")), scale, total]


@lowers("com.microsoft.EmbedLayerNormalization")
def embedding_norm(
    op: Node,
    ids: Array,
    segments: Array | None,
    words: Array,
    places: Array,
    segment_table: Array | None,
    weight: Array,
    shift: Array,
    mask: Array | None = None,
    positions: Array | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Array]:
    """The sum of three embeddings, normalized. The second result is how many tokens of each sequence are not masked."""
    op.require_equal("dimensions in its input_ids", ids.rank, 2)
    require_both(op, segment_ids=segments, segment_embedding=segment_table)
    op.require_equal("dimensions in its position_embedding", places.rank, 2)

    def look_up(table: Array, rows: Array) -> Array:
        op.check(rows.shape, lambda i: compare("ge", rows.at(i), 0), "IndexError", "an embedding's index is negative")
        return gather(op, table, rows)

    if not positions:
        expect(op, expr.before(ids.shape[1], places.shape[0] + 1), "has more tokens than positions in its embedding")
    own_places = look_up(places, positions) if positions else part(op, places, 0, 0, ids.shape[1])
    total = plus(op, look_up(words, ids), own_places, segments and segment_table and look_up(segment_table, segments))
    mask = mask and stretched(op, mask, ids)
    counts = op.reduce(
        "sum",
        ids.shape[:1],
        ids.shape[1:],
        "i32",
        lambda i, k: scalar(compare("eq", element(mask or 0, i + k, "i64"), 1), "i32"),
    )
    return [layer_norm(op, total, weight, shift, epsilon=epsilon)[0], counts, total]
