"""Multiply narrow operands a word at a time, as the processor's dot-product instructions do.

sum over k of %a[m, k] * %b[k, n] : i16 x i8        sum over w of dot(words(%a)[m, w], packed(%b)[w, n])

The left operand is only read as words, where it lies. The right one is packed, which for weights happens once.
"""

from collections.abc import Sequence
from dataclasses import replace

from stepwell.graph.operands import with_dim_last
from stepwell.graph.preferences import Preferences, declared_dot_plan
from stepwell.graph.tied_tables import Moved, is_whole, looking_up_in
from stepwell.ir.analysis import idioms
from stepwell.ir.analysis.contraction import Contraction
from stepwell.ir.analysis.dots import BF16, Operands, dot, part_of, word_of
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Accumulator, Const, Load, Tensor
from stepwell.ir.loops.function import DOTS, WORDS, Function, Generic, Node, Opaque, View, elementwise
from stepwell.ir.loops.nest import MIN_REUSE, Nest
from stepwell.ir.loops.writer import has_indexing_map


def form_dots(function: Function, dots: Sequence[str], preferences: Preferences) -> None:
    weight_only = function.weight_only()
    nodes: list[Node] = []
    moves: list[Moved] = []
    for node in function.nodes:
        contraction = Contraction.of(Nest.of(node)) if isinstance(node, Generic) and node.parallel else None
        is_taken = contraction and contraction.types[0] in dots and _fits(contraction)
        if isinstance(node, Generic) and contraction and is_taken and _pays(contraction, weight_only, preferences):
            nodes += _in_words(node, contraction, moves)
        else:
            nodes.append(node)
    function.nodes = _with_tied_tables(nodes, [move for move in moves if move.original.tensor in weight_only])
    function.drop_dead_nodes()


def _with_tied_tables(nodes: list[Node], moves: list[Moved]) -> list[Node]:
    """Redirect the lookups. The words that they then read are packed before them, and not just before their product."""
    words = {load.tensor for move in moves for load in expr.loads([move.copy])}
    packing = {node.results[0]: node for node in nodes if not words.isdisjoint(node.results)}
    ordered: dict[Node, None] = {}
    for node in (looking_up_in(node, moves) for node in nodes):
        ordered |= dict.fromkeys([*(packing[tensor] for tensor in node.inputs if tensor in packing), node])
    return list(ordered)


def bf16_speed(contraction: Contraction, preferences: Preferences) -> float:
    """How many times as fast as in f32 the processor would multiply a product's operands in bf16."""
    return declared_dot_plan(preferences, BF16, contraction.shape_in_words(BF16.depth)).speed


def _fits(contraction: Contraction) -> bool:
    right, total = DOTS[contraction.types[0]]
    return contraction.type == total and (contraction.types[1] == right or contraction.types == ("i16", "i16"))


def _pays(contraction: Contraction, weight_only: set[Tensor], preferences: Preferences) -> bool:
    if contraction.type == "f32" and bf16_speed(contraction, preferences) <= 1:
        return False
    if contraction.parallel - 1 not in contraction.columns or contraction.left.tensor in weight_only:
        return False
    is_reused = contraction.type == "i32" and poly.estimate(contraction.extents[0]) >= MIN_REUSE
    return contraction.right.tensor in weight_only or is_reused


def _own_dim(load: Load, loop: poly.Atom) -> int | None:
    """The dimension of a load that a loop alone indexes, or None if it is padded or the loop indexes others too."""
    dims = [dim for dim, index in enumerate(load.index) if loop in poly.variables(index)]
    return dims[0] if len(dims) == 1 and load.index[dims[0]] == loop.poly and dims[0] not in load.padded_dims else None


def _in_words(node: Generic, contraction: Contraction, moves: list[Moved]) -> list[Node]:
    """The operations that replace a product. How to find its right operand in the words is added to `moves`."""
    left, right, location = contraction.left, contraction.right, node.location
    loops = [
        loop for loop in map(poly.loop, contraction.depth) if _own_dim(left, loop) is not None and loop in right.loops
    ]
    fill = left.padding.fill if left.padding else left.like(0)
    if not loops or left.args or right.args or not has_indexing_map(right) or not isinstance(fill, Const):
        return [node]
    if expr.is_float(fill.type) and fill is not left.like(0):
        return [node]
    loop = min(loops, key=lambda loop: idioms.spacing(left, loop))
    dim, count, group = left.index.index(loop.poly), node.sizes[loop.number], 32 // expr.bit_width(left.type)
    if count % group != 0 and left.shape[dim] != count:
        return [node]  # its last word would hold what is not part of the sum
    nodes: list[Node] = []
    if dim != len(left.shape) - 1 or left.shape[dim] % group != 0:
        copy, left = with_dim_last(left, dim, location, group)
        nodes.append(copy)
    words = Tensor("i32", (*left.shape[:-1], left.shape[-1] // group))
    nodes.append(Opaque(WORDS, (View(left.tensor, left.tensor.shape),), (words,), location=location))
    width = expr.bit_width(left.type)
    filler = sum((int(fill.value) % 2**width) << (width * part) for part in range(group))
    a = View(words, words.shape).at(left.index).with_padding(left.padded_dims, expr.const(filler, "i32"))

    sizes = tuple(poly.ceil_div(count, group) if n == loop.number else size for n, size in enumerate(node.sizes))
    column = poly.loop(node.parallel - 1)
    order = [*sorted(right.loops - {column}), column]
    beyond = [dim for dim, index in enumerate(right.index) if loop in poly.variables(index) and count % group != 0]
    binding = dict(zip(order, poly.counters(len(order))))
    parts = []
    for part in range(group):
        position = binding[loop] * group + part
        (value,) = expr.substitute([right.with_padding({*right.padded_dims, *beyond})], binding | {loop: position})
        parts.append(expr.select(expr.before(position, count), value, 0) if beyond else value)
    nodes.append(packed := elementwise([sizes[other.number] for other in order], word_of(parts), location))
    b = View(packed.results[0], packed.shape).at([other.poly for other in order])
    if is_whole(right, node.sizes):
        (word,) = expr.substitute([b], {loop: loop.poly // group})
        moves.append(Moved(right, part_of(word, loop.poly % group, right.type)))
    update = Accumulator(0, contraction.type) + dot(Operands(*contraction.types, contraction.type, group), a, b)
    product = replace(node, sizes=sizes, body=(update,))
    return [*nodes, product.with_order([*(n for n in range(len(sizes)) if n != loop.number), loop.number])]
