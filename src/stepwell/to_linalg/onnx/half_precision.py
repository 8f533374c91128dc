"""Keep f16 values in f32 from one operator to the next, as ONNX Runtime does and as published models rely on.

s = Mul(x, x)           %s = extf(%x) * extf(%x)
y = Sqrt(s)             %y = truncf(sqrt(%s))

Lowerings know nothing of this. They are given f32 arrays, and each result is then rounded to the type that the model
states. The next operator reads the value from before that rounding, so most of the roundings end up unused.
bf16 has the range of f32, and is rounded by every operator.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from stepwell.ir.loops import expr
from stepwell.ir.loops.expr import Apply, Const, Expr, Load, Tensor, is_float
from stepwell.ir.loops.function import Function, Generic, Opaque, View, elementwise, regions_of
from stepwell.ir.loops.poly import counters
from stepwell.to_linalg.builder import dtypes
from stepwell.to_linalg.builder.op import Array, Op
from stepwell.to_linalg.onnx.lowering import Items, Node

# These depend on the stated type, or hand their inputs on to a subgraph or a sequence. So do those of other domains,
# unless they are among the fused ones below.
_AS_STATED = """
    Bernoulli BitCast ConcatFromSequence DequantizeLinear EyeLike Identity If IsInf Loop MelWeightMatrix OneHot
    OptionalGetElement QLinearConv QLinearMatMul QuantizeLinear RandomNormalLike RandomUniformLike Scan
    SequenceConstruct SequenceInsert SplitToSequence
""".split()
_CASTS = ("Cast", "CastLike")
_PRODUCTS = ("Conv", "ConvTranspose", "DeformConv", "Einsum", "Gemm", "GRU", "LSTM", "MatMul", "RNN")
_FUSED_PRODUCTS = ("Attention", "FusedConv", "FusedGemm", "FusedMatMul", "TransposeMatMul")
_FUSED = """
    BiasGelu EmbedLayerNormalization FastGelu Gelu QuickGelu RotaryEmbedding SkipLayerNormalization
    SkipSimplifiedLayerNormalization
""".split()
# These only move elements, so they have nothing to keep unless an input was computed in f32.
_MOVES = """
    CenterCropPad Compress Concat DepthToSpace Expand Flatten Gather GatherElements GatherND Pad Reshape ReverseSequence
    Slice SpaceToDepth Split Squeeze TensorScatter Tile TopK Transpose Trilu Unique Unsqueeze Where
""".split()
_SCATTERS = ("Scatter", "ScatterElements", "ScatterND")  # which only move elements unless they have a `reduction`
# For each result, the input whose type it has, where that is not the first input of floats. An attribute gives None's.
_TYPED_LIKE: dict[str, Sequence[int | None]] = {
    "BatchNormalization": (0, 3, 4),
    "LayerNormalization": (0, None, None),
    "RMSNormalization": (1,),
    "SimplifiedLayerNormalization": (1, None),
    "com.microsoft.SkipLayerNormalization": (0, None, None, 0),
    "com.microsoft.SkipSimplifiedLayerNormalization": (0, None, None, 0),
}


class HalfPrecision:
    """Lowers the operators of one function, and remembers the f32 value behind each f16 one."""

    def __init__(self, weights: Iterable[Tensor], rounds_factors: bool) -> None:
        """Start with a function's weights.

        With `rounds_factors`, products take their operands in f16, as matrix instructions need them.
        """
        self._rounds_factors = rounds_factors
        self._fixed = set(weights)  # with the constants, and what is computed from those alone
        self._unrounded: dict[Tensor, Tensor] = {}
        self._copies: set[Tensor] = set()  # f32 copies of tensors that exist only in f16, such as weights

    def lower(self, op: Node, name: str, inputs: Sequence[Any], attributes: dict[str, Any]) -> list[Any]:
        """The results of an operator, in the types that the model states."""
        results = self._lower(op, name, inputs, attributes)
        has_subgraph = any(map(callable, attributes.values()))  # which may read values that are not among the inputs
        if not has_subgraph and all(x.tensor in self._fixed for x in _arrays_in(inputs)):
            self._fixed.update(x.tensor for x in results if isinstance(x, Array))
        return results

    def _lower(self, op: Node, name: str, inputs: Sequence[Any], attributes: dict[str, Any]) -> list[Any]:
        halves = [x for x in inputs if _is_half(x)]
        only_moves = name in _MOVES or (name in _SCATTERS and attributes.get("reduction", "none") == "none")
        if name in _CASTS and inputs:
            return op.results_of(name, [self._before_rounding(inputs[0]), *inputs[1:]], attributes)
        fused = name.removeprefix("com.microsoft.") if "." in name else ""
        if not halves or name in _AS_STATED or (fused and fused not in (*_FUSED, *_FUSED_PRODUCTS)):
            return op.results_of(name, inputs, attributes)
        if only_moves and not any(x.tensor in self._unrounded for x in halves):
            return op.results_of(name, inputs, attributes)

        def widened(x: Array) -> Array:
            # A weight that the model computes is stored once it is prepared, so it too stays narrow for a product.
            is_product = name in _PRODUCTS or fused in _FUSED_PRODUCTS
            is_rounded = is_product and (self._rounds_factors or x.tensor in self._fixed)
            return self._copy(op, x) if is_rounded or x.tensor not in self._unrounded else self._before_rounding(x)

        results = op.results_of(name, [widened(x) if _is_half(x) else x for x in inputs], attributes)
        first = next(number for number, x in enumerate(inputs) if x and is_float(dtypes.storage(x.dtype)))
        sources = _TYPED_LIKE.get(name, [first] * len(results))
        return [
            self._rounded(op, result) if source is not None and _is_half(inputs[source]) else result
            for result, source in zip(results, sources)
        ]

    def _before_rounding(self, x: Any) -> Any:
        return Array(self._unrounded[x.tensor], x.shape, "f32") if _is_half(x) and x.tensor in self._unrounded else x

    def _copy(self, op: Op, x: Array) -> Array:
        copy = op.giving((x.shape, "f32")).finish(x)
        self._copies.add(copy.tensor)
        return copy

    def _rounded(self, op: Op, x: Array) -> Array:
        if x.dtype != "f32":
            return x
        rounded = op.giving((x.shape, "f16")).finish(x)
        self._unrounded[rounded.tensor] = x.tensor
        return rounded

    def read_in_place(self, function: Function) -> None:
        """Make the readers of each f32 copy read the f16 original, so that weights stay narrow in memory."""
        if self._copies:
            self._read_in_place(function, {})

    def _read_in_place(self, function: Function, originals: dict[Tensor, Tensor]) -> None:
        def redirect(load: Load) -> Expr:
            fill = _in_half(load.padding.fill) if load.padding else None
            if load.tensor not in originals or (load.padding and not fill):
                return load
            narrow = Load(originals[load.tensor], load.shape, load.index, None, load.args)
            return dtypes.convert(narrow.with_padding(load.padded_dims, fill), "f16", "f32")

        nodes: list[Generic | Opaque] = []
        for node in function.nodes:
            for region in regions_of(node):
                self._read_in_place(region, originals)
                region.drop_dead_nodes()
            if isinstance(node, Generic):
                is_affected = node.results[0] in self._copies or not originals.keys().isdisjoint(node.inputs)
                node = node.with_loads(redirect) if is_affected else node
                # What only moves such elements, as a transposition does, is one more copy.
                if is_affected and len(node.body) == 1 and not node.init and (moved := _in_half(node.body[0])):
                    nodes.append(original := elementwise(node.shape, moved, node.location))
                    originals[node.results[0]] = original.results[0]
                    load = View(original.results[0], node.shape).at(counters(node.parallel))
                    node = replace(node, body=(dtypes.convert(load, "f16", "f32"),))
            nodes.append(node)
        function.nodes = nodes


def _arrays_in(inputs: Sequence[Any]) -> list[Array]:
    """The arrays among an operator's inputs, with those that its sequences hold."""
    return [array for x in inputs if x is not None for array in (x.arrays if isinstance(x, Items) else [x])]


def _is_half(x: Any) -> bool:
    return isinstance(x, Array) and x.dtype == "f16"


def _in_half(value: Expr) -> Expr | None:
    """The f16 expression that an f32 one equals exactly, or None if it may need more bits."""
    if value.type != "f32":
        return None
    if isinstance(value, Const):
        with np.errstate(over="ignore"):
            return expr.const(value.value, "f16") if float(np.float16(value.value)) == value.value else None
    if isinstance(value, Apply) and value.name == "arith.extf" and value.args[0].type == "f16":
        return value.args[0]
    if isinstance(value, Apply) and value.name == "arith.select":
        chosen, other = map(_in_half, value.args[1:])
        return expr.select(value.args[0], chosen, other) if chosen and other else None
    return None
