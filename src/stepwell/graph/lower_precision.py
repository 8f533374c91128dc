"""Multiply by weights in bf16 or int8, when that is asked for. Sums, and all other operations, keep their precision.

In int8 the weights have a scale for each column. The other operand is scaled in each call, for each of its rows or,
in a convolution with a window, for each image.
"""

from collections.abc import Sequence
from dataclasses import replace

from stepwell.graph.initial_value import add_initial_value
from stepwell.graph.operands import mapped
from stepwell.graph.simplify import simplify
from stepwell.graph.winograd import INTEGER_GROWTH
from stepwell.ir.analysis import idioms
from stepwell.ir.analysis.contraction import Contraction
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Accumulator, Expr, Load, Tensor, apply, const
from stepwell.ir.loops.function import Function, Generic, Node, View, elementwise
from stepwell.ir.loops.nest import Nest
from stepwell.ir.loops.poly import Shape

LEAST_DEPTH = 16  # a shorter sum costs less than converting its operands, and is most of what a depthwise layer is


def lower_precision(function: Function, precision: str, dots: Sequence[str]) -> None:
    """Narrow each f32 contraction that has weights to `precision`, unless that is "source".

    `dots` are the types of the left operand that the processor's dot products take.
    """
    if precision == "source":
        return
    weight_only = function.weight_only()
    nodes: list[Node] = []
    for node in function.nodes:
        contraction = Contraction.of(Nest.of(node)) if isinstance(node, Generic) else None
        contraction = contraction and (
            contraction if contraction.right.tensor in weight_only else contraction.swapped()
        )
        if not isinstance(node, Generic) or not contraction or not _suits(contraction, weight_only):
            nodes.append(node)
        else:
            nodes += (
                _in_bf16(node, contraction, "bf16" in dots)
                if precision == "bf16"
                else _in_int8(node, contraction, dots)
            )
    function.nodes = nodes
    simplify(function)


def _suits(contraction: Contraction, weight_only: set[Tensor]) -> bool:
    is_plain = all(
        not e.args and (not e.padding or e.padding.fill is e.like(0)) for e in (contraction.left, contraction.right)
    )
    has_weights = (
        contraction.right.tensor in weight_only
        and contraction.left.tensor not in weight_only
        and bool(contraction.columns)
    )
    depth = contraction.count(contraction.depth)
    is_deep = isinstance(depth, int) and depth >= LEAST_DEPTH
    return is_plain and has_weights and is_deep and contraction.type == "f32"


def _as(value: Expr, type: str) -> Expr:
    value = value if value.type in ("f32", type) else apply("arith.extf", value, type="f32")
    return value if value.type == type else apply("arith.truncf", value, type=type)


def _in_bf16(node: Generic, contraction: Contraction, narrows_both: bool) -> list[Node]:
    """The operations that do a contraction with its weights rounded to bf16.

    With `narrows_both` the other operand is rounded too. Without a bf16 instruction that would only cost time and
    accuracy.
    """
    copies: list[Node] = []
    operands = [contraction.left, contraction.right]
    for side in range(not narrows_both, 2):
        if operands[side].type == "f32":
            copy, operands[side] = mapped(operands[side], lambda value: _as(value, "bf16"), node.location)
            copies.append(copy)
    left, right = (_as(load, "f32") for load in operands)
    return [*copies, replace(node, body=(Accumulator(0, "f32") + left * right,))]


def _in_int8(node: Generic, contraction: Contraction, dots: Sequence[str]) -> list[Node]:
    # Where the instruction takes 16 bits on the left, that operand has as many steps as the sum can hold.
    room = (2**31 - 1) // (128 * poly.estimate(contraction.count(contraction.depth)))
    steps = max(min(room, 2**15 - 1) // (INTEGER_GROWTH if contraction.slides else 1), 127)
    if room < 255:
        return [node]
    quantizer = _Quantizer(node)
    left, left_scale = quantizer.quantized(contraction.left, *((steps, "i16") if "i16" in dots else (127, "i8")))
    right, right_scale = quantizer.quantized(contraction.right, 127, "i8")
    a, b = (apply("arith.extsi", load, type="i32") for load in (left, right))
    sums = Tensor("i32", node.shape)
    product = replace(node, results=(sums,), body=(Accumulator(0, "i32") + a * b,), init=(const(0, "i32"),))
    total = apply("arith.sitofp", View(sums, node.shape).at(poly.counters(node.parallel)), type="f32")
    return [*quantizer.nodes, product, add_initial_value(node, total * right_scale * left_scale)]


class _Quantizer:
    def __init__(self, node: Generic) -> None:
        self._node = node
        self.nodes: list[Generic] = []

    def quantized(self, load: Load, steps: int, type: str) -> tuple[Load, Expr]:
        """Quantize an operand to whole numbers from `-steps` to `steps`. Return their load and their scale.

        The scale is the same all through each sum.
        """
        parallel = self._node.parallel
        # Copy only the elements that are read, with a dimension for each loop.
        if not load.padding and not idioms.sliding_loops(load, parallel):
            loops = sorted(load.loops)
            (value,) = expr.substitute([load], dict(zip(loops, poly.counters(len(loops)))))
            self.nodes.append(
                copy := elementwise([self._node.sizes[n.number] for n in loops], value, self._node.location)
            )
            load = View(copy.results[0], copy.shape).at([loop.poly for loop in loops])
        plain = {poly.loop(number).poly for number in range(parallel)}
        kept = [dim for dim, index in enumerate(load.index) if index in plain and dim not in load.padded_dims]
        lines = [dim for dim, index in enumerate(load.index) if len(poly.loops_in(index)) > 1][:1]
        whole = poly.counters(len(load.shape))
        # As integers, magnitudes are in the same order, and a NaN is the largest.
        bits = apply("arith.bitcast", _as(View(load.tensor, load.shape).at(whole), "f32"), type="i32") & (2**31 - 1)
        peaks = self._largest(bits, load.shape, kept + lines)
        if lines:  # reduce each line first, since threads can share the lines
            peaks = self._largest(peaks.at(poly.counters(len(peaks.shape))), peaks.shape, range(len(kept)))
        largest = apply("arith.bitcast", peaks.at(poly.counters(len(kept))), type="f32")
        scale, inverse = (self._map(peaks.shape, value) for value in (largest / steps, steps / largest))

        def rounded(value: Load) -> Expr:
            scaled = apply("math.roundeven", _as(value, "f32") * inverse.at([whole[dim] for dim in kept]))
            # A NaN becomes 0 here, and reaches the result by the scale.
            finite = expr.select(expr.compare("le", abs(scaled), steps), scaled, 0)
            return apply("arith.trunci", apply("arith.fptosi", finite, type="i32"), type=type)

        copy, moved = mapped(load, rounded, self._node.location)
        self.nodes.append(copy)
        return moved, scale.at([load.index[dim] for dim in kept])

    def _map(self, shape: Shape, value: Expr) -> View:
        self.nodes.append(node := elementwise(shape, value, self._node.location))
        return View(node.results[0], shape)

    def _largest(self, value: Expr, shape: Shape, kept: Sequence[int]) -> View:
        order = [*kept, *(dim for dim in range(len(shape)) if dim not in kept)]
        result = Tensor("i32", tuple(shape[dim] for dim in kept))
        (moved,) = expr.substitute([value], dict(zip(map(poly.loop, order), poly.counters(len(order)))))
        update, sizes = apply("arith.maxsi", Accumulator(0, "i32"), moved), tuple(shape[dim] for dim in order)
        self.nodes.append(Generic(sizes, len(kept), (result,), (update,), (const(0, "i32"),), self._node.location))
        return View(result, result.shape)
