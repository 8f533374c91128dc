"""Quantize a weight in blocks along its depth, each with a scale of its own.

The result is an ordinary dequantization, such as a quantized file holds, which `keep_narrow` then finds.
"""

from collections.abc import Callable

from stepwell.graph.narrow.matrices import Matrices
from stepwell.graph.narrow.steps import ROUNDER, ROUNDER_BITS, bits_of, clamped, float_from
from stepwell.graph.shared_nodes import SharedNodes, element_of
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Expr, Load, apply, as_float, compare, select
from stepwell.ir.loops.poly import Shape

BLOCK = 32  # with a scale of 16 bits, that is half a bit more for each element
# The candidates for a 4-bit block's scale put its largest element at these codes, so some clip it and some leave room.
CANDIDATES, FIRST_CANDIDATE, CANDIDATE_STEP = 5, -7.0, -0.5
BYTE_CANDIDATES = 4  # those for a block of bytes put it at -128, -127 and so on


def quantized_weight(matrices: Matrices, bits: int, nodes: SharedNodes) -> Load:
    """Add the operations that round a weight to codes of 4 or 8 bits, and return the load to use in its place."""
    *batch, depth, columns = matrices.sizes
    block = min(BLOCK, depth)
    shape = (*batch, columns, poly.ceil_div(depth, block))
    *at, column, number = outer = poly.counters(len(shape))

    def source(within: poly.Size) -> Expr:
        """An element of a block. A short last block is filled with zeros."""
        position = number * block + within
        inside = position if depth % block == 0 else poly.minimum(position, depth - 1)
        value = as_float(expr.substitute([matrices.element], poly.bind_loops((*at, inside, column)))[0])
        return value if depth % block == 0 else select(expr.before(position, depth), value, 0)

    within = poly.loop(len(shape)).poly
    # With the sign moved to the lowest bit, the largest integer is the element of the largest magnitude.
    keys = nodes.reduce(shape, [block], "maxui", _rotated(bits_of(source(within)), 1))
    extreme = float_from(_rotated(element_of(keys), 31))
    scale = (_best_scale_of_bytes if bits == 8 else _best_scale_of_4_bits)(source, extreme, shape, block, nodes)
    scales = nodes.map(shape, as_float(scale, "bf16"))
    value = source(within)
    codes = _code(value, 1 / as_float(element_of(scales, outer)), bits)
    blocks = nodes.map(
        (*shape, block), as_float(as_float(codes) * as_float(element_of(scales, outer)), matrices.load.type)
    )
    *reader_batch, reader_depth, reader_column = matrices.index
    whole = (*batch, columns, shape[-1] * block)
    return Load(blocks, whole, (*reader_batch, reader_column, reader_depth), None, matrices.load.args)


def _code(value: Expr, inverse: Expr, bits: int) -> Expr:
    return clamped(bits_of(value * inverse + ROUNDER) - ROUNDER_BITS, -(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def _as_number(counter: poly.Size) -> Expr:
    return as_float(apply("arith.index_cast", expr.Index(counter), type="i32"))


def _best_scale_of_bytes(
    source: Callable[[poly.Size], Expr], extreme: Expr, shape: Shape, block: int, nodes: SharedNodes
) -> Expr:
    """The scale in bf16 that gives a block of bytes the least squared error, of those that are tried.

    They differ only in how lucky the rounding is, which makes a fifth of the error.
    """
    outer, (first, second) = poly.counters(len(shape)), poly.counters(2, len(shape))
    sizes = (*shape, BYTE_CANDIDATES)
    scales = nodes.map(sizes, as_float(as_float(extreme / (_as_number(first) - 128), "bf16")))
    inverse = 1 / element_of(scales)
    miss = (source(second) * inverse - as_float(_code(source(second), inverse, 8))) * (element_of(scales) / extreme)
    errors = nodes.reduce(sizes, [block], "addf", miss * miss)
    best_scale: Expr = element_of(scales, (*outer, 0))
    least_error: Expr = element_of(errors, (*outer, 0))
    for number in range(1, BYTE_CANDIDATES):
        scale, error = (element_of(tensor, (*outer, number)) for tensor in (scales, errors))
        is_better = compare("lt", error, least_error)
        best_scale, least_error = select(is_better, scale, best_scale), select(is_better, error, least_error)
    return best_scale


def _best_scale_of_4_bits(
    source: Callable[[poly.Size], Expr], extreme: Expr, shape: Shape, block: int, nodes: SharedNodes
) -> Expr:
    """The scale that gives a block of 4-bit codes the least squared error, of a few that are tried.

    Each candidate's codes `q` have their best scale at `sum(q * w) / sum(q * q)`, and the error is then least for the
    candidate with the largest `sum(q * w)² / sum(q * q)`.
    """
    outer, (first, second) = poly.counters(len(shape)), poly.counters(2, len(shape))
    # Relative to the extreme element, so that squares of tiny weights do not vanish.
    relative = source(second) / extreme
    candidate = _as_number(first) * CANDIDATE_STEP + FIRST_CANDIDATE
    code, sizes = as_float(_code(relative, candidate, 4)), (*shape, CANDIDATES)
    fits, norms = (nodes.reduce(sizes, [block], "addf", code * other) for other in (relative, code))
    best_scale = best_gain = expr.const(0, "f32")
    for number in range(CANDIDATES):
        fit = element_of(fits, (*outer, number))
        scale = fit / element_of(norms, (*outer, number))
        is_better = compare("gt", fit * scale, best_gain)
        best_scale, best_gain = select(is_better, scale, best_scale), select(is_better, fit * scale, best_gain)
    return best_scale * extreme  # which keeps a NaN, and makes one of an infinity


def _rotated(bits: Expr, places: int) -> Expr:
    return apply("arith.shli", bits, bits.like(places)) | apply("arith.shrui", bits, bits.like(32 - places))
