"""Compute a 3x3 convolution by Winograd's method, where that is less work.

A tile of m x m results takes (m + 2)² products for each pair of channels, instead of 9m². Tiles of the input and the
weights are transformed, multiplied as a batch of matrices, and transformed back. Each transform is two passes, down
and across, of an elementwise operation that picks its formula by an index: `Nest.table_loop`.

In a tile of 2 x 2 each result is computed from its own window alone, so a window of zeros gives exactly zero. In one of
4 x 4 the rest of the tile cancels only up to rounding, so those are used only when asked for. Integers that are
multiplied in 16 bits take tiles of 2 x 2, whose transforms are whole numbers, and so stay exact.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stepwell.graph.choices import WINOGRAD, Choices
from stepwell.graph.initial_value import add_initial_value
from stepwell.graph.inline import inline
from stepwell.graph.narrow.codes import stored_bits
from stepwell.graph.narrow.matrices import elementwise_producers, weights_read
from stepwell.graph.operands import with_dim_last
from stepwell.graph.preferences import Preferences
from stepwell.ir.analysis import idioms
from stepwell.ir.analysis.contraction import Contraction
from stepwell.ir.analysis.ranges import integer_range
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Accumulator, Expr, Load, Tensor
from stepwell.ir.loops.function import Function, Generic, Node, View, elementwise
from stepwell.ir.loops.nest import Nest
from stepwell.ir.loops.poly import Size

# Where the polynomials are evaluated, besides infinity. ±√½ and ±√2 round less than the usual ±1 and ±2.
_POINTS = {2: (0, 1, -1), 4: (0, math.sqrt(0.5), -math.sqrt(0.5), math.sqrt(2), -math.sqrt(2))}
# The costs beside the products, as measured, in multiply-adds for each lane of a vector.
TRANSFORM = 1.5  # to transform one element
STREAM = 1.0  # to read one weight from memory
REPACK = 3.0  # to transform and pack one weight that is not prepared ahead
# The factor by which an input grows in its transform. A result grows by it too, as the weights are doubled each way.
INTEGER_GROWTH = 4
MOST_COST = 0.93  # as a share of the direct method's cost: a smaller gain is not worth the memory


def winograd(function: Function, preferences: Preferences, choices: Choices, allows_large_tiles: bool = False) -> None:
    weight_only, lanes = function.weight_only(), preferences.lanes("f32")
    producers = {node.results[0]: node for node in function.nodes if isinstance(node, Generic)}
    of_weights = elementwise_producers(function, weight_only)
    cropped: dict[Tensor, Generic] = {}
    nodes: list[Node] = []
    for node in function.nodes:
        if not isinstance(node, Generic):
            nodes.append(node)
            continue
        for tensor in (tensor for tensor in node.inputs if tensor in cropped and not node.is_reduction):
            node = inline(cropped[tensor], node) or node
        convolution = Contraction.of(Nest.of(node)) if len(node.sizes) >= 6 else None
        sizes = (
            _sizes_for(convolution, producers.get(convolution.left.tensor))
            if convolution and _suits(convolution)
            else ()
        )
        sizes = sizes if allows_large_tiles else sizes[:1]
        if sizes and any(stored_bits(weight, of_weights) <= 8 for weight in weights_read(node, weight_only)):
            sizes = ()  # transformed weights could not stay that narrow
        size = 0
        if convolution and sizes:
            best = _best_size(convolution, sizes, convolution.right.tensor in weight_only, lanes)
            size = choices.choose(WINOGRAD, node, best, [0, *sizes])
        if convolution and size:
            nodes += (parts := _Rewriter(node, convolution, size).nodes)
            cropped[node.results[0]] = parts[-1]
        else:
            nodes.append(node)
    function.nodes = nodes
    function.drop_dead_nodes()


def _suits(convolution: Contraction) -> bool:
    if len(convolution.slides) != 2 or len(convolution.columns) != 1:
        return False
    channels = [poly.loop(n) for n in convolution.depth if n not in (slide.tap for slide in convolution.slides)]
    if (
        len(channels) != 1
        or channels[0].poly not in convolution.left.index
        or convolution.right.args
        or convolution.right.padding
    ):
        return False
    # A last tile reads on past the window, which must be padding: a neighbour's value could swamp the results.
    return not idioms.sliding_loops(convolution.right, convolution.parallel) and all(
        (slide.stride, slide.dilation, convolution.sizes[slide.tap]) == (1, 1, 3)
        and poly.at_most(convolution.left.shape[slide.dim], slide.start + convolution.sizes[slide.position] + 2)
        for slide in convolution.slides
    )


def _sizes_for(convolution: Contraction, producer: Generic | None) -> tuple[int, ...]:
    """The sides of the tiles that a convolution's types allow, smallest first."""
    if (*convolution.types, convolution.type) != ("i16", "i8", "i32"):
        return tuple(_POINTS) if {*convolution.types, convolution.type} == {"f32"} else ()
    fill = convolution.left.padding.fill if convolution.left.padding else convolution.left.like(0)
    values = fill, producer.body[0] if producer else convolution.left
    bound = max(abs(end) for value in values for end in integer_range(value)) * INTEGER_GROWTH
    return (2,) if bound < 2**15 and bound * 128 * poly.interval(convolution.extents[2])[1] < 2**31 else ()


def _best_size(convolution: Contraction, sizes: Sequence[int], is_prepared: bool, lanes: int) -> int:
    """The side of the tiles that are the least work, or 0 for the direct method."""
    pixels, filters, depth = map(poly.estimate, convolution.extents)
    sides, channels = [poly.estimate(convolution.sizes[slide.position]) for slide in convolution.slides], depth // 9
    weight = lanes * (STREAM if is_prepared else STREAM + REPACK)

    def cost(size: int) -> float:
        tiles = pixels // math.prod(sides) * math.prod(math.ceil(side / size) for side in sides)
        moved = TRANSFORM * lanes * tiles * (channels + filters)
        return (size + 2) ** 2 * (channels * filters * (tiles + weight) + moved)

    best = min(sizes, key=cost)
    return best if cost(best) <= MOST_COST * depth * filters * (pixels + lanes * STREAM) else 0


@dataclass(frozen=True)
class _Transforms:
    """The three matrices of the Toom-Cook algorithm, each as a list of rows."""

    inputs: list[list[float]]
    weights: list[list[float]]
    results: list[list[float]]


@functools.cache
def _transforms(size: int) -> _Transforms:
    points = _POINTS[size]
    others = [[other for other in points if other != point] for point in points]
    scales = [math.prod(point - other for other in roots) for point, roots in zip(points, others)]
    return _Transforms(
        [[*np.poly(roots)[::-1].round(12).tolist(), 0] for roots in others]
        + [np.poly(points)[::-1].round(12).tolist()],
        [[point**power / scale for power in range(3)] for point, scale in zip(points, scales)] + [[0, 0, 1]],
        [[*(point**power for point in points), power == size - 1] for power in range(size)],
    )


def _combined(terms: Sequence[tuple[float, Expr]]) -> Expr:
    total: Expr | None = None
    for factor, value in sorted((term for term in terms if term[0]), key=lambda term: term[0] != 1):
        if total is None or abs(factor) == 1:
            total = value * factor if total is None else total + value if factor == 1 else total - value
        elif expr.is_float(value.type):
            total = expr.apply("math.fma", value, value.like(factor), total)
        else:
            total = total + value * factor
    assert total
    return total


def _evaluated(matrix: list[list[float]], values: Sequence[Expr]) -> list[Expr]:
    """Multiply values by the matrix that evaluates a polynomial at each point.

    The rows for opposite points are the sum and the difference of the same two halves, which are computed once.
    """
    rows = [_combined(list(zip(row, values))) for row in (matrix[0], matrix[-1])]
    for row in matrix[1:-1:2]:
        even, odd = (_combined(list(zip(row, values))[first::2]) for first in range(2))
        is_flipped = not math.isclose(matrix[matrix.index(row) + 1][2], row[2])
        rows[-1:-1] = [even + odd, odd - even if is_flipped else even - odd]
    return rows


def _interpolated(matrix: list[list[float]], values: Sequence[Expr]) -> list[Expr]:
    """Multiply values by the matrix that gives a tile's results.

    Values at opposite points count only by their sum or their difference, so those are computed first.
    """
    rows = []
    for power, row in enumerate(matrix):
        pairs = [
            (row[n], values[n] - values[n + 1] if power % 2 else values[n] + values[n + 1])
            for n in range(1, len(row) - 1, 2)
        ]
        rows.append(_combined([(row[0], values[0]), *pairs, (row[-1], values[-1])]))
    return rows


def _picked(index: Size, values: Sequence[Expr]) -> Expr:
    value = values[-1]
    for number in reversed(range(len(values) - 1)):
        value = expr.select(expr.before(index, number + 1), values[number], value)
    return value


class _Rewriter:
    """Builds the operations of one convolution by Winograd's method, in `nodes`.

    Every tensor but the weights lies as `[images..., row of tiles, ..., channel]`, so that passes can share such a row.
    """

    def __init__(self, node: Generic, convolution: Contraction, size: int) -> None:
        self._node, self._convolution, self._size, self._side = node, convolution, size, size + 2
        self._transforms, (self._down, self._across) = _transforms(size), convolution.slides
        self._images = [n for n in convolution.rows if n not in (self._down.position, self._across.position)]
        (self._channel,) = (n for n in convolution.depth if n not in (self._down.tap, self._across.tap))
        rows, self._tiles = (poly.ceil_div(convolution.sizes[slide.position], size) for slide in convolution.slides)
        self._outer = (*(convolution.sizes[number] for number in self._images), rows)
        self._at = poly.counters(len(self._outer))
        self._inner = poly.counters(4, len(self._outer))
        self.nodes: list[Generic] = []
        self._crop(self._results(self._products(self._inputs(), self._weights())))

    def _add(self, shape: Sequence[Size], value: Expr) -> View:
        self.nodes.append(elementwise(shape, value, self._node.location))
        return View(self.nodes[-1].results[0], tuple(shape))

    def _read(self, load: Load, counters: dict[int, Size]) -> Expr:
        (value,) = expr.substitute([load], {poly.loop(number): value for number, value in counters.items()})
        return expr.apply("arith.extsi", value, type="i16") if value.type == "i8" else value

    def _inputs(self) -> View:
        left, down, across, side, size = self._convolution.left, self._down, self._across, self._side, self._size
        left, channels = (
            left.with_padding({*left.padded_dims, down.dim, across.dim}),
            self._convolution.sizes[self._channel],
        )
        if left.stride(poly.loop(self._channel)) != 1:
            copy, left = with_dim_last(left, left.index.index(poly.loop(self._channel).poly), self._node.location)
            self.nodes.append(copy)
        i, x, channel, _ = self._inner
        fixed = dict(zip(self._images, self._at)) | {across.position: x, across.tap: 0, self._channel: channel}
        column = [self._read(left, fixed | {down.position: self._at[-1] * size, down.tap: a}) for a in range(side)]
        shape = (*self._outer, side, self._tiles * size + 2, channels)
        half = self._add(shape, _picked(i, _evaluated(self._transforms.inputs, column)))
        i, j, tile, channel = self._inner
        row = [half.at([*self._at, i, tile * size + b, channel]) for b in range(side)]
        shape = (*self._outer, side, side, self._tiles, channels)
        return self._add(shape, _picked(j, _evaluated(self._transforms.inputs, row)))

    def _weights(self) -> View:
        convolution, matrix, (point, channel, column) = self._convolution, self._transforms.weights, poly.counters(3)
        matrix = matrix if convolution.type == "f32" else [[2 * factor for factor in row] for row in matrix]
        fixed = {self._channel: channel, convolution.columns[0]: column}
        taps = [[fixed | {self._down.tap: a, self._across.tap: b} for a in range(3)] for b in range(3)]
        columns = [_evaluated(matrix, [self._read(convolution.right, tap) for tap in line]) for line in taps]
        values = [value for row in zip(*columns) for value in _evaluated(matrix, row)]
        return self._add(
            (len(values), convolution.sizes[self._channel], convolution.count(convolution.columns)),
            _picked(point, values),
        )

    def _products(self, inputs: View, weights: View) -> View:
        (points, channels, filters), (point, tile, column, channel) = weights.shape, self._inner
        left = View(inputs.tensor, (*self._outer, points, self._tiles, channels)).at([*self._at, point, tile, channel])
        type, operands = self._convolution.type, (left, weights.at([point, channel, column]))
        a, b = (load if type == "f32" else expr.apply("arith.extsi", load, type=type) for load in operands)
        update = Accumulator(0, type) + a * b
        sums = Tensor(type, (*self._outer, points, self._tiles, filters))
        sizes, start = (*sums.shape, channels), expr.const(0, type)
        self.nodes.append(Generic(sizes, len(sums.shape), (sums,), (update,), (start,), self._node.location))
        return View(sums, (*self._outer, self._side, self._side, self._tiles, filters))

    def _results(self, sums: View) -> View:
        matrix, side, size, filters = self._transforms.results, self._side, self._size, sums.shape[-1]
        i, tile, b, column = self._inner
        row = [sums.at([*self._at, i, j, tile, column]) for j in range(side)]
        half = self._add((*self._outer, side, self._tiles, size, filters), _picked(b, _interpolated(matrix, row)))
        a, x, column, _ = self._inner
        half = View(half.tensor, (*self._outer, side, self._tiles * size, filters))
        values = _interpolated(matrix, [half.at([*self._at, i, x, column]) for i in range(side)])
        if self._convolution.type == "i32":
            values = [expr.apply("arith.shrsi", value, value.like(2)) for value in values]
        whole = self._add((*self._outer, size, self._tiles * size, filters), _picked(a, values))
        return View(whole.tensor, (*self._outer[:-1], self._outer[-1] * size, self._tiles * size, filters))

    def _crop(self, whole: View) -> None:
        node, loops = (
            self._node,
            [*self._images, self._down.position, self._across.position, *self._convolution.columns],
        )
        self.nodes.append(add_initial_value(node, whole.at([poly.loop(number).poly for number in loops])))
