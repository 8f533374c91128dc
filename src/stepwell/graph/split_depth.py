"""Cut the depth of a long reduction that has too few results for many threads to share.

%y = sum over k of %x[k]        %parts[p] = sum over k of %x[p, k]
                                %y = sum over p of %parts[p]

The parts are the same for any number of threads. They are equal, so a depth with no fitting divisor stays whole.
"""

import math
from collections.abc import Collection
from dataclasses import replace

from stepwell.graph.cut_reductions import combined, cut_reductions, neutral_of
from stepwell.graph.preferences import Preferences
from stepwell.ir.analysis import idioms
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Accumulator, Expr, Load, Tensor
from stepwell.ir.loops.function import Function, Generic, View
from stepwell.ir.loops.nest import Nest
from stepwell.ir.threads import MANY_THREADS

MOST_PIECES = 128
LEAST_DEPTH = 256  # of a part, so that storing and adding up the parts costs about a hundredth
REUSE = 8  # how much deeper a part must be if its operands are used often, so that its terms cost less
LEAST_TERMS = 1 << 15  # in a part of one piece, which take a few microseconds to read
LEAST_PARTS = 4
TILE_ROWS, TILE_VECTORS = 6, 4  # of a typical register tile. One of a single row is twice as wide.


def split_depth(function: Function, preferences: Preferences) -> None:
    weight_only = function.weight_only()  # such work is done once, and is not worth cutting
    cut_reductions(
        function, lambda node: _cut(node, function.weights, preferences) if weight_only.isdisjoint(node.results) else []
    )


def _cut(node: Generic, weights: Collection[Tensor], preferences: Preferences) -> list[Generic]:
    """The reduction of each part and that of the parts, or nothing if the node is to stay as it is."""
    term, depths = idioms.reduced_term(node.body), node.sizes[node.parallel :]
    if not term or term.type not in ("f32", "f64", "i32", "i64") or not all(isinstance(n, int) for n in node.sizes):
        return []
    depth, results = (poly.estimate(poly.product(sizes)) for sizes in (depths, node.shape))
    if depth < LEAST_PARTS * LEAST_DEPTH or not 0 < (pieces := _pieces(node, weights, preferences)) < MANY_THREADS:
        return []
    least_depth = LEAST_DEPTH * (REUSE if idioms.factors(node.body) and _rows(node) > 1 else 1)
    most = min(MOST_PIECES // pieces, depth // least_depth, depth * results // pieces // LEAST_TERMS)
    # The best number of parts makes pieces that many threads share evenly.
    counts = sorted(range(LEAST_PARTS, most + 1), key=lambda n: (-(n * pieces) % MANY_THREADS / n, -n))
    for number in range(node.parallel, len(node.sizes)):
        size = poly.estimate(node.sizes[number])
        parts = next((count for count in counts if size % count == 0), 0)
        if parts and (moved := _in_parts(term, node, number, parts)):
            return _both_levels(node, moved, number, parts)
    return []


def _pieces(node: Generic, weights: Collection[Tensor], preferences: Preferences) -> int:
    """About how many pieces the schedules could make of a reduction's results."""
    is_packed = any(load.tensor in weights for load in idioms.factors(node.body))  # by a later pass
    if not node.shape or (Nest.of(node).reduces_along_memory and not is_packed):
        return poly.estimate(poly.product(node.shape))
    height = TILE_ROWS if idioms.factors(node.body) else 1
    width = preferences.lanes(node.body[0].type) * TILE_VECTORS * (2 if _rows(node) == 1 else 1)
    return math.ceil(_rows(node) / height) * math.ceil(poly.estimate(node.shape[-1]) / width)


def _rows(node: Generic) -> int:
    return poly.estimate(poly.product(node.shape[:-1]))


def _in_parts(term: Expr, node: Generic, number: int, parts: int) -> Expr | None:
    """A term with a first loop over the parts of one loop, or None unless that loop has a dimension in each load."""
    loop, part, length = poly.loop(number), poly.loop(len(node.sizes)).poly, node.sizes[number] // parts
    if any(not isinstance(each, Load) and each.indices for each in expr.walk([term])):
        return None
    changed: dict[Expr, Expr] = {}
    for load in (load for load in expr.loads([term]) if loop in load.loops):
        dims = [dim for dim, index in enumerate(load.index) if loop in poly.variables(index)]
        if load.args or load.padding or len(dims) != 1:
            return None
        dim, shape, index = dims[0], load.shape, load.index
        if (index[dim], shape[dim]) != (loop.poly, node.sizes[number]):
            return None
        view = View(load.tensor, (*shape[:dim], parts, length, *shape[dim + 1 :]))
        changed[load] = view.at([*index[:dim], part, *index[dim:]])
    order = poly.bind_loops([*poly.counters(len(node.sizes), 1), poly.loop(0).poly])
    return expr.substitute(expr.replace([term], changed), order)[0]


def _both_levels(node: Generic, term: Expr, number: int, parts: int) -> list[Generic]:
    partial, total = Tensor(term.type, (parts, *node.shape)), Accumulator(0, term.type)
    sizes = (parts, *(size // parts if n == number else size for n, size in enumerate(node.sizes)))
    first = Generic(
        sizes, node.parallel + 1, (partial,), (combined(node, total, term),), (neutral_of(node),), node.location
    )
    *position, part = poly.counters(node.parallel + 1)
    body = (combined(node, total, View(partial, partial.shape).at([part, *position])),)
    return [first, replace(node, sizes=(*node.shape, parts), body=body)]
