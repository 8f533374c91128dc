"""Cut the long cache of an attention with few queries into blocks, which threads can share.

parts[b] = attention(query, keys[b], values[b])         with each block's own peak[b] and total[b]
weights[b] = total[b] * exp(peak[b] - max(peak))
result = sum over b of weights[b] * parts[b] / sum(weights)

The blocks are the same for any number of threads. The last overlaps the one before, whose keys its mask hides.
"""

import math

from stepwell.graph.shared_nodes import SharedNodes, element_of
from stepwell.ir.analysis.attention import DOT, MIXED, PEAK, TOTAL, Attention, attentions_in, is_maximum
from stepwell.ir.analysis.masks import NEVER, finite_peak, is_hidden
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Expr, Load, apply, select
from stepwell.ir.loops.function import Function, Generic, Node
from stepwell.ir.loops.poly import Atom, Size

BLOCK = 128  # keys: a few microseconds of reading, beside which the block's own softmax and its merging are small


def split_attention(function: Function) -> None:
    peaks = (node for node in function.nodes if isinstance(node, Generic) and is_maximum(node))
    if all(poly.at_most(node.sizes[-1], 2 * BLOCK) for node in peaks):
        return
    users, returned = function.users(), function.returned()
    long: dict[Node, Attention] = {
        attention.operations[-1]: attention
        for attention in attentions_in(function)
        if attention.has_few_queries
        and not attention.needed_elsewhere(users, returned)
        and not poly.at_most(attention.nest.sizes[-1], 2 * BLOCK)
        and not any(load.padding for load in expr.loads([attention.score]))
    }
    new = SharedNodes()
    for node in function.nodes if long else ():
        if attention := long.get(node):
            new.location = attention.nest.sources[0].location
            node = _Splitter(attention, new).merged()
        new.nodes.append(node)
    if long:
        function.nodes = new.nodes
        function.drop_dead_nodes()


class _Splitter:
    """The new operations have loops over the heads and the rows, and then over the blocks."""

    def __init__(self, attention: Attention, nodes: SharedNodes) -> None:
        self._attention, self._nodes, nest = attention, nodes, attention.nest
        self._key, self._feature, self._keys = poly.loop(nest.parallel), poly.loop(nest.parallel + 1), nest.sizes[-1]
        self._loops = [poly.loop(number) for number in (*attention.batch_loops, *attention.row_loops)]
        self._shape = [nest.sizes[loop.number] for loop in self._loops]
        self._rows: dict[Atom, Size] = dict(zip(self._loops, poly.counters(len(self._loops))))
        self._blocks = poly.ceil_div(self._keys, BLOCK)

    def merged(self) -> Generic:
        """Add the attention of each block and the sums over the blocks, and return what finishes the results."""
        attention, nodes, nest = self._attention, self._nodes, self._attention.nest
        peaks, totals, parts = self._block_attention()
        top = element_of(nodes.reduce(self._shape, [self._blocks], "maximumf", peaks))
        (shift,) = expr.replace(expr.substitute([attention.shift], self._rows), {PEAK: top})
        weights = nodes.map(peaks.shape, totals * apply("math.exp", peaks - shift))
        total = nodes.reduce(self._shape, [self._blocks], "addf", element_of(weights))

        shape, row = nest.sizes[: nest.parallel], [loop.poly for loop in self._loops]
        at = [*row, self._key.poly]
        term = element_of(weights, at) * element_of(parts.tensor, [*at, poly.loop(attention.value_loop).poly])
        mixed = element_of(nodes.reduce(shape, [self._blocks], "addf", term))
        (result,) = expr.replace([attention.result], {MIXED: mixed, TOTAL: element_of(total, row)})
        values = expr.replace(nest.values, {MIXED: select(expr.before(0, self._keys), result, 0)})
        return Generic(shape, len(shape), tuple(store.tensor for store in nest.stores), values, (), nodes.location)

    def _block_attention(self) -> tuple[Load, Load, Load]:
        attention, nodes = self._attention, self._nodes
        shape, length = [*self._shape, self._blocks], poly.minimum(self._keys, BLOCK)
        block, inner, innermost = poly.counters(3, len(self._shape))
        start = block * BLOCK if self._keys % BLOCK == 0 else poly.minimum(block * BLOCK, self._keys - length)

        def moved(value: Expr, key: Size, others: dict[Atom, Size]) -> Expr:
            return expr.substitute([value], self._rows | {self._key: start + key} | others)[0]

        product = moved(attention.query * attention.key, inner, {self._feature: innermost})
        dots = element_of(nodes.reduce([*shape, length], [attention.features], "addf", product))
        (score,) = expr.replace([moved(self._score(), inner, {})], {DOT: dots})
        score = select(expr.before(start + inner, block * BLOCK), -math.inf, score)
        peaks = element_of(nodes.reduce(shape, [length], "maximumf", score))
        power = apply("math.exp", score - finite_peak(peaks))
        totals = element_of(nodes.reduce(shape, [length], "addf", power))
        # A total is at least 1, unless the whole block is hidden.
        weights = nodes.map(dots.shape, power / apply("arith.maximumf", totals, totals.like(1)))
        value = moved(attention.value, innermost, {poly.loop(attention.value_loop): inner})
        term = element_of(weights, [*poly.counters(len(shape)), innermost]) * value
        parts = nodes.reduce([*shape, attention.nest.sizes[attention.value_loop]], [length], "addf", term)
        return peaks, totals, element_of(parts)

    def _score(self) -> Expr:
        """The score, with minus infinity where a finite mask hides a key.

        Such a mask does that only if its row has a key that it does not hide, which one block cannot tell by itself.
        """
        score = self._attention.score
        if is_hidden(score, PEAK) is NEVER or not is_hidden(score, PEAK).accumulates:
            return score
        (mask,) = expr.replace([score], {DOT: DOT.like(0)})
        own = [loop for loop in self._loops if loop in mask.loops]
        (term,) = expr.substitute([mask], dict(zip([*own, self._key], poly.counters(len(own) + 1))))
        sizes = [self._attention.nest.sizes[loop.number] for loop in own]
        largest = self._nodes.reduce(sizes, [self._keys], "maximumf", term)
        return select(is_hidden(score, element_of(largest, [loop.poly for loop in own])), -math.inf, score)
