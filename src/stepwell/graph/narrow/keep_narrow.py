"""Unpack each narrow weight inside the product or the lookup that reads it, so that no wide copy is ever made.

%w = dequantize(%codes, %scales)        %c, %s = pack(%codes), pack(%scales)
contraction(%x, %w)                     contraction(%x, dequantize(%c, %s))
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace

from stepwell.graph.narrow.block_products import MOST_BLOCK, BlockProduct, line_of
from stepwell.graph.narrow.codes import Coded, coded
from stepwell.graph.narrow.matrices import Matrices, elementwise_producers, formula_of, output_heads, weights_read
from stepwell.graph.narrow.quantize_weights import BLOCK
from stepwell.graph.narrow.storage import Layout, Place, Storage, fields_per_byte
from stepwell.graph.preferences import Preferences, has_cpu_schedules
from stepwell.graph.shared_nodes import SharedNodes
from stepwell.ir.analysis import idioms
from stepwell.ir.analysis.dots import Operands
from stepwell.ir.analysis.ranges import integer_range
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Load
from stepwell.ir.loops.function import Function, Generic, Node
from stepwell.ir.loops.poly import Shape, Size


@dataclass(frozen=True)
class _Reading:
    """How one operation reads one narrow weight. With `types`, it multiplies the codes as integers."""

    matrices: Matrices
    coded: Coded
    layout: Layout
    types: Operands | None = None

    @property
    def weight(self) -> object:
        """What is equal for all the readings of one weight."""
        return self.coded.value, self.matrices.sizes


def keep_narrow(function: Function, preferences: Preferences, block_dots: Collection[Operands] = ()) -> None:
    """`block_dots` are the dot products that may be used, which means quantizing the other operand too."""
    weight_only = function.weight_only()
    producers = elementwise_producers(function, weight_only)
    readings: dict[Node, list[_Reading]] = {}
    every = {node: weights_read(node, weight_only) for node in function.nodes if isinstance(node, Generic)}
    heads = output_heads([matrices for each in every.values() for matrices in each])
    picked = {node.results[0] for node in every if isinstance(node.body[0], Load) and node.body[0].args}
    for reader, weights in every.items():
        for matrices in weights:
            # Rounding an output head's input to bytes makes a fifth of a language model's error. Where only a few
            # rows are picked for it, it takes as long as reading its weights does, even in f32.
            wants_floats = matrices.load.tensor in heads and not picked.isdisjoint(reader.inputs)
            dots = [types for types in block_dots if types.lhs != "i8" or not wants_floats]
            is_column_last = matrices.is_table or matrices.index[-1] == poly.loop(reader.parallel - 1).poly
            is_computed = matrices.load.tensor in producers
            if is_column_last and is_computed and (codes := coded(matrices, formula_of(matrices, producers))):
                readings.setdefault(reader, []).append(_reading(reader, matrices, codes, preferences, dots))
    products = {r.weight: r.layout for each in readings.values() for r in each if not r.matrices.is_table}
    # A GPU's threads read the other operand in vectors along the depth, which must therefore stay one loop.
    new, splits_depth = SharedNodes(), has_cpu_schedules(preferences)
    for node in function.nodes:
        new.location, own = node.location, readings.get(node, [])
        for reading in own:
            assert isinstance(node, Generic)
            # An embedding that is tied to a product reads the product's copy.
            layout = products.get(reading.weight, reading.layout) if reading.matrices.is_table else reading.layout
            node = _rewritten(node, replace(reading, layout=layout), new, may_split=len(own) == 1 and splits_depth)
        new.nodes.append(node)
    function.nodes = new.nodes
    function.drop_dead_nodes()


def _reading(
    node: Generic, matrices: Matrices, codes: Coded, preferences: Preferences, block_dots: Collection[Operands]
) -> _Reading:
    *_, depth, columns = matrices.sizes
    fields = fields_per_byte(codes.bits)
    block = codes.block or math.ceil(depth / fields) * fields
    is_signed = not expr.is_float(codes.code.type) and integer_range(codes.code)[0] < 0
    codes = codes if block % fields == 0 else replace(codes, bits=8)
    if matrices.is_table:
        return _Reading(matrices, codes, Layout(block, 1, len(matrices.sizes) - 2, 1, is_signed))
    rows = poly.product(size for n, size in enumerate(node.shape) if poly.loop(n) not in matrices.load.loops)
    type = node.results[0].type
    width = preferences.panel(rows, columns, type, False) or preferences.lanes(type)
    outer = sum(all(loop.number < node.parallel for loop in poly.loops_in(index)) for index in matrices.index[:-2])
    if _suits_integers(node, matrices, codes):
        block_size = codes.block or BLOCK
        for types in block_dots:
            if block_size <= MOST_BLOCK and block_size % (types.depth * fields) == 0:
                return _Reading(
                    matrices, codes, Layout(block_size, width, outer, types.depth, types.rhs == "i8"), types
                )
    return _Reading(matrices, codes, Layout(block, width, outer, 1, is_signed))


def _other_factor(node: Generic, matrices: Matrices) -> Load:
    (other,) = (load for load in idioms.factors(node.body) if load is not matrices.load)
    return other


def _suits_integers(node: Generic, matrices: Matrices, codes: Coded) -> bool:
    """Whether a product is of plain matrices, and its weight is a line in its codes that is the same in each block."""
    left = _other_factor(node, matrices)
    depth = {poly.loop(number) for number in range(node.parallel, len(node.sizes))}
    is_plain = not left.padding and not idioms.sliding_loops(left, node.parallel)
    if not is_plain or not depth <= left.loops & matrices.load.loops or node.results[0].type != "f32":
        return False
    is_integer = codes.bits <= 8 and matrices.sizes[-2] >= (codes.block or BLOCK)
    return is_integer and codes.is_even and line_of(codes.value, codes.code) is not None


def _rewritten(node: Generic, reading: _Reading, new: SharedNodes, may_split: bool) -> Generic:
    """Without `may_split` the loops stay as they are, as the operation's other readings may need."""
    matrices, storage = reading.matrices, Storage(reading.matrices, reading.coded, reading.layout, new)
    if reading.types:
        return BlockProduct(node, _other_factor(node, matrices), matrices, storage, new).rewritten(reading.types)
    loop, depth = matrices.depth_loop, matrices.sizes[-2]
    sizes: Shape = (storage.blocks, storage.fields, storage.words, reading.layout.group)
    load, index = matrices.load, matrices.index
    inner: Shape = poly.delinearize(loop.poly, sizes)
    if may_split and depth == poly.product(sizes):
        # A product takes the fields of a byte one after another. A lookup writes its row in order.
        order = [n for n in ((0, 1, 2, 3) if matrices.is_table else (0, 2, 3, 1)) if sizes[n] != 1 or n == 0]
        counters = poly.counters(len(node.sizes) + len(order) - 1)
        inner = tuple(counters[loop.number + order.index(n)] if n in order else 0 for n in range(4))
        old: list[Size] = [
            *counters[: loop.number],
            poly.linearize(inner, sizes),
            *counters[loop.number + len(order) :],
        ]
        split = (*node.sizes[: loop.number], *(sizes[n] for n in order), *node.sizes[loop.number + 1 :])
        node = node.with_loops(split, node.parallel + (len(order) - 1) * (loop.number < node.parallel), old)
        (moved,) = expr.substitute([load], poly.bind_loops(old))
        assert isinstance(moved, Load)
        load, index = moved, tuple(poly.substitute(position, poly.bind_loops(old)) for position in index)
    block, field, word, byte = inner
    value = storage.value(Place(index[:-2], block, field, word, byte, index[-1], load.args))
    return node.with_expressions(lambda roots: expr.replace(roots, {load: value}))
