"""Spread a long reduction that has few results over many blocks.

%y = sum over k of %x[k]        %parts[p] = sum over k of %x[2048 p + k]
                                %rest = sum over k of %x[2048 * parts + k]
                                %y = sum over p of %parts[p] + %rest

What the whole parts leave over is a reduction of its own, so any length will do, and no load needs a mask. The parts
depend only on the sizes and the target, so results are the same in every run.
"""

import math
from dataclasses import dataclass, replace

from stepwell.graph.cut_reductions import combined, cut_reductions, neutral_of
from stepwell.graph.many_blocks.parts import IDLE, longest, planned_extent, planned_lines, whole_parts
from stepwell.graph.shared_nodes import element_of
from stepwell.ir.analysis import idioms
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Accumulator, Tensor
from stepwell.ir.loops.function import Function, Generic, View, elementwise
from stepwell.ir.loops.nest import MIN_REUSE, Nest
from stepwell.ir.loops.poly import Size
from stepwell.ir.loops.reindex import tidy
from stepwell.ir.loops.writer import has_indexing_map

TILE = 64  # rows and columns of a contraction's results that keep a multiprocessor busy
TILE_THREADS = 1024  # a multiprocessor's share of the threads that fill a device
ALIGNMENT = 8  # elements: parts that start at multiples of it are read in whole vectors


@dataclass(frozen=True)
class _Family:
    """How the schedule of a kind of reduction uses the device."""

    sharers: int  # about how many threads it gives each result
    open_sharers: int  # the same if the depth is open, and so is taken to be short
    part: int  # the depth of a part
    least_depth: int  # below this the whole takes no longer than another launch


_ROWS = _Family(sharers=256, open_sharers=32, part=2048, least_depth=32768)
_COLUMNS = _Family(sharers=32, open_sharers=1, part=512, least_depth=4096)
_TILES = _Family(sharers=TILE_THREADS, open_sharers=TILE_THREADS, part=1024, least_depth=8192)


def split_reductions(function: Function, threads: int) -> None:
    cut_reductions(function, lambda node: nodes if len(nodes := _split(node, threads)) > 1 else [])


def _split(node: Generic, threads: int) -> list[Generic]:
    """The operations that compute a node on about as many threads. That is the node alone if it is to stay."""
    depth = poly.product(node.sizes[node.parallel :])
    if not node.is_reduction or not idioms.reduced_term(node.body) or longest(depth) < _COLUMNS.least_depth:
        return [node]
    family, results = _family_of(node)
    busy = results * (family.sharers if isinstance(depth, int) else family.open_sharers)
    if longest(depth) < family.least_depth or IDLE * busy > threads or 0 in node.sizes:
        return [node]
    if not isinstance(depth, int):
        return _in_parts(_with_merged_depth(node), family, family.part, threads) or [node]
    # Each part of a contraction stores whole tiles, so it gets no more parts than fill the device a few times.
    part = max(family.part, depth * busy // (IDLE * threads)) if family is _TILES else family.part
    return _in_parts(node, family, part, threads) or [node]


def _family_of(node: Generic) -> tuple[_Family, int]:
    """The schedule that a reduction will get, and how many results it has, or for a contraction how many tiles."""
    operands, depth = idioms.factors(node.body), poly.product(node.sizes[node.parallel :])
    # Each operand is reused along the loops that it lacks.
    sides = [poly.product(s for n, s in enumerate(node.shape) if poly.loop(n) not in e.loops) for e in operands]
    if operands and min(map(poly.estimate, sides)) >= MIN_REUSE and not any(load.args for load in operands):
        batch = poly.product(s for n, s in enumerate(node.shape) if all(poly.loop(n) in e.loops for e in operands))
        return _TILES, poly.estimate(batch) * math.prod(math.ceil(planned_extent(side) / TILE) for side in sides)
    family = _ROWS if Nest.of(node).reduces_along_memory else _COLUMNS
    return family, planned_lines(poly.product(node.shape), depth)


def _with_merged_depth(node: Generic) -> Generic:
    """The same reduction with one loop for each run of its loops that step through memory as one."""
    nest = Nest.of(node).coalesced(node.parallel)
    if nest.sizes == node.sizes or any(load.padding or load.args for load in node.loads):
        return node
    merged = replace(node, sizes=nest.sizes, body=nest.update)
    return merged.with_loads(lambda load: expr.load(load.tensor, [load.tensor.count], [load.offset]))


def _in_parts(node: Generic, family: _Family, part_depth: int, threads: int) -> list[Generic]:
    """Cut a reduction into parts of about some depth, or return nothing if its loads do not allow that."""
    number, stride = _where_to_cut(node, part_depth)
    size, outer = node.sizes[number], node.sizes[node.parallel : number]
    parts, length = (size, 1) if stride == 1 else whole_parts(size, stride)
    is_even = stride == 1 or parts * length == size
    left_over = 0 if is_even else poly.minimum(poly.maximum(size - parts * stride, 0), stride - 1)

    first = _of_each_part(node, number, parts, length, stride, parts_last=family is _ROWS)
    counters = list(poly.counters(len(node.sizes)))
    counters[number] += size - left_over
    sizes = (*node.sizes[:number], left_over, *node.sizes[number + 1 :])
    rest = _from_nothing(node.with_loops(sizes, node.parallel, counters))
    if not all(has_indexing_map(load) for load in (*first.loads, *rest.loads) if load.padding):
        return []

    count, (*position, part) = poly.product([*outer, parts]), poly.counters(node.parallel + 1)
    if family is _ROWS:
        partial = View(first.results[0], (*node.shape, count)).at([*position, part])
    else:
        partial = View(first.results[0], (count, *node.shape)).at([part, *position])
    second = replace(node, sizes=(*node.shape, count), body=(combined(node, Accumulator(0, partial.type), partial),))
    # The second level has a share of the work, so it needs only that share of the device. Outer loops may be long
    # while the one that was cut is short, and then it has all the work.
    fewer = threads if outer or isinstance(count, int) else threads // part_depth
    if left_over == 0:
        return [first, *_split(second, fewer)]
    second = replace(second, results=(Tensor(partial.type, node.shape),))
    total = combined(node, element_of(second.results[0]), element_of(rest.results[0]))
    last = elementwise(node.shape, total, node.location, node.results[0])
    return [first, *_split(rest, threads), *_split(second, fewer), last]


def _where_to_cut(node: Generic, part_depth: int) -> tuple[int, int]:
    """The loop to cut, and how many of its iterations go to a part, which also has all of the loops inside it."""
    number, inner = len(node.sizes) - 1, 1
    while number > node.parallel and inner * longest(node.sizes[number]) <= part_depth:
        number, inner = number - 1, inner * int(longest(node.sizes[number]))
    size, stride = node.sizes[number], part_depth // inner
    if isinstance(size, int):  # a divisor that is not much longer leaves nothing over
        step = math.gcd(size, ALIGNMENT) if inner == 1 else 1
        if divisor := next((n for n in range(stride, 2 * stride) if size % n == n % step == 0), 0):
            return number, divisor
    return number, stride - stride % ALIGNMENT if stride > ALIGNMENT else stride


def _of_each_part(node: Generic, number: int, parts: Size, length: Size, stride: int, parts_last: bool) -> Generic:
    """The reduction of each part. The loops outside the one that is cut become parallel too."""
    new = poly.counters(len(node.sizes) + 1)
    old = (*new[:number], new[number] * stride + new[number + 1], *new[number + 2 :])
    split = node.with_loops((*node.sizes[:number], parts, length, *node.sizes[number + 1 :]), number + 1, old)
    own, added = [*range(node.parallel)], [*range(node.parallel, number + 1)]
    order = [*(own + added if parts_last else added + own), *range(number + 1, len(new))]
    return _from_nothing(split.with_order([n for n in order if split.sizes[n] != 1]))


def _from_nothing(node: Generic) -> Generic:
    """A reduction of the same terms into a new tensor, which starts from the neutral element."""
    node = replace(node, results=(Tensor(node.body[0].type, node.shape),), init=(neutral_of(node),))
    return node.with_loads(lambda load: tidy(load, node.sizes))
