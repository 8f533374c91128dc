"""Narrow both operands of each product that has weights, when `precision` asks and the processor multiplies such types.

In int8 the weights have a scale for each column. The other operand is scaled in each call, for each of its rows or,
in a convolution with a window, for each image. `narrow_weights` later takes the weights that are left.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from stepwell.graph.form_dots import bf16_speed
from stepwell.graph.initial_value import add_initial_value
from stepwell.graph.narrow.codes import stored_bits
from stepwell.graph.narrow.lookups import least_bits
from stepwell.graph.narrow.matrices import elementwise_producers, weights_read
from stepwell.graph.narrow.narrow_weights import in_bf16, takes_blocks
from stepwell.graph.narrow.steps import clamped, float_from, magnitude_bits, nearest_step
from stepwell.graph.operands import mapped
from stepwell.graph.preferences import Preferences
from stepwell.graph.shared_nodes import SharedNodes, element_of
from stepwell.graph.simplify import simplify
from stepwell.graph.winograd import INTEGER_GROWTH
from stepwell.ir.analysis import idioms
from stepwell.ir.analysis.contraction import Contraction
from stepwell.ir.analysis.dots import LEAST_SPEED, nearly_rounded, resized
from stepwell.ir.analysis.signs import never_negative
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Accumulator, Expr, Load, Tensor, as_float
from stepwell.ir.loops.function import LAYER, Function, Generic, Node, View
from stepwell.ir.loops.nest import Nest
from stepwell.ir.loops.poly import Shape
from stepwell.options import PRECISION_BITS

LEAST_DEPTH = 16  # a shorter sum costs less than converting its operands, and is most of what a depthwise layer is


def lower_precision(function: Function, precision: str, dots: Sequence[str], preferences: Preferences) -> None:
    """`dots` are the types of the left operand that the processor's dot products take."""
    dots = [left for left in dots if (left == "bf16") == (precision == "bf16")]
    if precision == "source" or not dots:
        return
    weight_only = function.weight_only(with_sine_tables=False)
    left_alone = _left_alone(function, precision, is_coarse="i16" not in dots)
    unsigned = never_negative(function.nodes)
    new, tied = SharedNodes(), _tied_tables(function) if precision == "bf16" else {}
    for node in function.nodes:
        new.location = node.location
        if isinstance(node, Generic) and node in tied:
            rounded = {table: as_float(in_bf16(table, new), table.type) for table in tied[node]}
            node = node.with_expressions(lambda roots: expr.replace(roots, rounded))
        contraction = Contraction.of(Nest.of(node)) if isinstance(node, Generic) and node not in left_alone else None
        if contraction and contraction.right.tensor not in weight_only:
            contraction = contraction.swapped()
        if isinstance(node, Generic) and contraction and _suits(contraction, weight_only):
            if precision != "bf16":
                node = _in_int8(node, contraction, dots, new, contraction.left.tensor in unsigned)
            elif bf16_speed(contraction, preferences) >= LEAST_SPEED:
                node = _in_bf16(node, contraction, new)
        new.nodes.append(node)
    function.nodes = new.nodes
    simplify(function)


def _left_alone(function: Function, precision: str, is_coarse: bool) -> set[Node]:
    """The products whose weights are narrow already, or are to be quantized in blocks.

    In int8 those are the weights that an embedding shares. If the other operand has only 8 bits, `is_coarse`, they are
    also all that follow from an embedding, since a language model's activations have huge outliers. A layer cannot
    see what its inputs follow from, so it assumes that they do.
    """
    weight_only, bits = function.weight_only(with_sine_tables=False), PRECISION_BITS[precision]
    producers = elementwise_producers(function, weight_only)
    readings = {node: weights_read(node, weight_only) for node in function.nodes if isinstance(node, Generic)}
    tables = {matrices.load.tensor for each in readings.values() for matrices in each if matrices.is_table}
    of_tokens = tables.union(function.inputs if LAYER in function.attributes else ())
    for node in function.nodes:
        of_tokens.update(() if of_tokens.isdisjoint(node.inputs) else node.results)
    chosen: set[Node] = set()
    for node, matrices in ((node, matrices) for node, each in readings.items() for matrices in each):
        has_outliers = is_coarse and node.results[0] in of_tokens and not _slides(node)
        wants_blocks = bits == 4 or (bits == 8 and (matrices.load.tensor in tables or has_outliers))
        if stored_bits(matrices, producers) <= 8 or (wants_blocks and takes_blocks(matrices)):
            chosen.add(node)
    return chosen


def _tied_tables(function: Function) -> dict[Node, list[Load]]:
    """The lookups in weights that a product reads too. Rounded together with the product's, they share one copy."""
    weight_only, users = function.weight_only(with_sine_tables=False), function.users()
    readings = {node: weights_read(node, weight_only) for node in function.nodes if isinstance(node, Generic)}
    multiplied = {matrices.load.tensor for each in readings.values() for matrices in each if not matrices.is_table}
    tied = {
        node: [m.load for m in each if m.is_table and m.load.tensor in multiplied and m.load.type == "f32"]
        for node, each in readings.items()
    }
    return {node: tables for node, tables in tied.items() if tables and least_bits(node, users) <= 16}


def _slides(node: Generic) -> bool:
    return any(idioms.sliding_loops(load, node.parallel) for load in node.loads)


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


def _in_bf16(node: Generic, contraction: Contraction, new: SharedNodes) -> Generic:
    operands = [contraction.left, contraction.right]
    roundings = nearly_rounded, partial(as_float, type="bf16")
    for side in (side for side in range(2) if operands[side].type != "bf16"):
        copy, operands[side] = mapped(operands[side], roundings[side], node.location)
        new.nodes.append(copy)
    left, right = map(as_float, operands)
    return replace(node, body=(Accumulator(0, "f32") + left * right,))


def _in_int8(
    node: Generic, contraction: Contraction, dots: Sequence[str], new: SharedNodes, is_unsigned: bool
) -> Generic:
    """`is_unsigned` says that the left operand is never negative, so that its byte can have twice the steps."""
    # Where the instruction takes 16 bits on the left, that operand has as many steps as the sum can hold.
    room = (2**31 - 1) // (128 * poly.estimate(contraction.count(contraction.depth)))
    steps = max(min(room, 2**15 - 1) // (INTEGER_GROWTH if contraction.slides else 1), 127)
    if room < 255:
        return node
    steps, type = (steps, "i16") if "i16" in dots else (255 if is_unsigned else 127, "i8")
    left, left_scale = _quantized(contraction.left, node, steps, type, new)
    right, right_scale = _quantized(contraction.right, node, 127, "i8", new)
    a, b = resized(left, "i32", is_signed=type == "i16" or not is_unsigned), resized(right, "i32", is_signed=True)
    sums = new.reduce(node.shape, node.sizes[node.parallel :], "addi", a * b)
    return add_initial_value(node, as_float(element_of(sums)) * left_scale * right_scale)


def _quantized(load: Load, node: Generic, steps: int, type: str, new: SharedNodes) -> tuple[Load, Expr]:
    """Quantize an operand to whole numbers from `-steps` to `steps`. Return their load and their scale.

    The scale is the same all through each sum.
    """
    # Copy only the elements that are read, with a dimension for each loop.
    if not load.padding and not idioms.sliding_loops(load, node.parallel):
        loops = sorted(load.loops)
        (value,) = expr.substitute([load], dict(zip(loops, poly.counters(len(loops)))))
        load = element_of(new.map([node.sizes[loop.number] for loop in loops], value), [loop.poly for loop in loops])
    plain = {poly.loop(number).poly for number in range(node.parallel)}
    kept = [dim for dim, index in enumerate(load.index) if index in plain and dim not in load.padded_dims]
    lines = [dim for dim, index in enumerate(load.index) if len(poly.loops_in(index)) > 1][:1]
    whole = poly.counters(len(load.shape))
    bits = magnitude_bits(as_float(View(load.tensor, load.shape).at(whole)))
    peaks = _largest(bits, load.shape, kept + lines, new)
    if lines:  # reduce each line first, since threads can share the lines
        peaks = _largest(element_of(peaks), peaks.shape, range(len(kept)), new)
    largest = float_from(element_of(peaks))
    scale, inverse = (new.map(peaks.shape, value) for value in (largest / steps, steps / largest))

    def rounded(value: Load) -> Expr:
        code = nearest_step(as_float(value), element_of(inverse, [whole[dim] for dim in kept]), type)
        return clamped(code, -steps, steps) if type == "i16" and lines else code  # which shows `winograd` the range

    copy, moved = mapped(load, rounded, node.location)
    new.nodes.append(copy)
    return moved, element_of(scale, [load.index[dim] for dim in kept])


def _largest(value: Expr, shape: Shape, kept: Sequence[int], new: SharedNodes) -> Tensor:
    order = [*kept, *(dim for dim in range(len(shape)) if dim not in kept)]
    (moved,) = expr.substitute([value], dict(zip(map(poly.loop, order), poly.counters(len(order)))))
    sizes = [shape[dim] for dim in order]
    return new.reduce(sizes[: len(kept)], sizes[len(kept) :], "maxsi", moved)
