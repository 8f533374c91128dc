"""Write a `Generic` as the StableHLO operation that it is: a dot, a convolution, a window, a reduction or a map."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from stepwell.export import arithmetic
from stepwell.export.code import (
    Array,
    Code,
    Region,
    compare,
    concatenate,
    emit,
    integers,
    loop,
    numbering,
    pointwise,
    scalar,
    with_regions,
)
from stepwell.export.grid import Grid, Spread
from stepwell.export.windows import Window, margins, window_of
from stepwell.ir.analysis import idioms
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Accumulator, Apply, Expr, Index
from stepwell.ir.loops.function import Generic
from stepwell.ir.mlir import build


def write_generic(code: Code, node: Generic) -> list[Array]:
    node = node.without_empty_loops()
    if not node.is_reduction:
        return [_map(code, node, value) for value in node.body]
    term = idioms.reduced_term(node.body)
    if term is None:
        return _best_with_position(code, node) or _fold(code, node)
    (combiner,), grid, parallel = node.body, Grid(code, node.sizes), range(node.parallel)
    assert isinstance(combiner, Apply)
    total = grid.arrange(_contraction(code, node, term) or _reduce(code, node, combiner, term), parallel)
    if node.init[0] is idioms.identity(combiner):
        return [total]
    return [arithmetic.compute(code, combiner, [grid.over(node.init[0], parallel), total])]


def combining(code: Code, combiner: Apply) -> Region:
    return Region([(combiner.type, ())] * 2, lambda *pair: [arithmetic.compute(code, combiner, pair)])


def _map(code: Code, node: Generic, value: Expr) -> Array:
    """Write one result of an elementwise operation.

    A choice between the start of a loop and the rest of it becomes a concatenation.
    """
    pieces: list[Array] = []
    along = None
    while (cut := _cut(node, value)) and along in (None, cut[0]):
        (along, length), (_, first, value) = cut, value.args
        counter, sizes = poly.loop(along), list(node.sizes)
        pieces.append(_map(code, replace(node, sizes=(*sizes[:along], length, *sizes[along + 1 :])), first))
        sizes[along] -= length
        node, (value,) = replace(node, sizes=tuple(sizes)), expr.substitute([value], {counter: counter.poly + length})
    return concatenate([*pieces, Grid(code, node.sizes).over(value, range(node.parallel))], along or 0)


def _cut(node: Generic, value: Expr) -> tuple[int, poly.Size] | None:
    """The number of the loop and the length if a value is `select(loop < length, ...)`, and otherwise None."""
    test = value.args[0] if isinstance(value, Apply) and value.name == "arith.select" else None
    if not isinstance(test, Apply) or test.name != "arith.cmpi" or test.attributes != expr.SIGNED_LESS:
        return None
    a, b = test.args
    if not (isinstance(a, Index) and isinstance(b, Index)):
        return None
    fixed, moving = poly.split_constant(a.value - b.value)
    counter = poly.as_atom(moving)
    if not counter or counter.kind != "loop":
        return None
    is_inside = poly.at_most(0, -fixed) and poly.at_most(-fixed, node.sizes[counter.number])
    return (counter.number, -fixed) if is_inside and -fixed not in (0, node.sizes[counter.number]) else None


def _numbers(value: Expr) -> set[int]:
    return {atom.number for atom in value.loops}


def _full_precision() -> list[Any]:
    """The precision to ask of a product, since the default lets a GPU or a TPU round the operands."""
    return [build.parse_attribute("#stablehlo<precision HIGHEST>")] * 2


def _contraction(code: Code, node: Generic, term: Expr) -> Spread | None:
    (combiner,) = node.body
    assert isinstance(combiner, Apply)
    if combiner.name not in ("arith.addf", "arith.addi") or term.type == "i1":
        return None
    if not isinstance(term, Apply) or term.name not in ("arith.mulf", "arith.muli"):
        return None
    for image, kernel in (term.args, term.args[::-1]):
        window = window_of(node, image, expr.const(0, term.type))
        if window and kernel.loops and _numbers(kernel).isdisjoint(slide.loop for slide in window.slides):
            return _convolution(code, node, window, kernel)
    a, b = map(_numbers, term.args)
    return _dot(code, node, *term.args) if idioms.factors(node.body) or (a - b and b - a) else None


def _dot(code: Code, node: Generic, a: Expr, b: Expr) -> Spread:
    grid, summed = Grid(code, node.sizes), range(node.parallel, len(node.sizes))
    spreads = grid.evaluate(a), grid.evaluate(b)
    left, right = ([*x.loops, *(n for n in summed if n not in x.loops)] for x in spreads)
    batch = [n for n in range(node.parallel) if n in left and n in right]
    loops = (*batch, *(n for n in left + right if n not in batch and n not in summed))
    numbers = numbering(
        "dot",
        lhs_batching_dimensions=[left.index(n) for n in batch],
        rhs_batching_dimensions=[right.index(n) for n in batch],
        lhs_contracting_dimensions=[left.index(n) for n in summed],
        rhs_contracting_dimensions=[right.index(n) for n in summed],
    )
    operands = [grid.arrange(spreads[0], left), grid.arrange(spreads[1], right)]
    product = emit(
        "dot_general",
        operands,
        operands[0].type,
        grid.shape(loops),
        dot_dimension_numbers=numbers,
        precision_config=_full_precision(),
    )
    return Spread(product, loops)


def _convolution(code: Code, node: Generic, window: Window, kernel: Expr) -> Spread | None:
    """Write a convolution, or return None if its number of groups is open.

    Loops are merged into the batch, the groups, and the channels in and out, by which operands they index.
    """
    grid, slides = Grid(code, node.sizes), window.slides
    space, taps = [slide.loop for slide in slides], [slide.tap for slide in slides]
    in_image, in_kernel = _numbers(window.image), _numbers(kernel)
    others = [n for n in range(node.parallel) if n not in space]
    batch = [n for n in others if n in in_image and n not in in_kernel]
    groups = [n for n in others if n in in_image and n in in_kernel]
    made = [n for n in others if n in in_kernel and n not in in_image]
    summed = [n for n in range(node.parallel, len(node.sizes)) if n not in taps]
    if not isinstance(group_count := poly.product(grid.shape(groups)), int):
        return None

    def merged(on: Grid, first: Sequence[int], second: Sequence[int], rest: Sequence[int]) -> poly.Shape:
        return (poly.product(on.shape(first)), poly.product(on.shape(second)), *on.shape(rest))

    def operand(on: Grid, value: Expr, first: list[int], second: list[int], rest: list[int]) -> Array:
        return code.reshape(on.over(value, first + second + rest), merged(on, first, second, rest))

    image = operand(Grid(code, window.sizes), window.image, batch, groups + summed, space)
    dims = "".join(f", {number}" for number in range(len(slides)))
    result = emit(
        "convolution",
        [image, operand(grid, kernel, groups + made, summed, taps)],
        image.type,
        merged(grid, batch, groups + made, space),
        dimension_numbers=build.parse_attribute(f"#stablehlo.conv<[b, f{dims}]x[o, i{dims}]->[b, f{dims}]>"),
        window_strides=integers([slide.stride for slide in slides]),
        padding=margins([window.padding[n] for n in space]),
        rhs_dilation=integers([slide.dilation for slide in slides]),
        feature_group_count=group_count,
        batch_group_count=1,
        precision_config=_full_precision(),
    )
    loops = (*batch, *groups, *made, *space)
    return Spread(code.reshape(result, grid.shape(loops)), loops)


def _reduce(code: Code, node: Generic, combiner: Apply, term: Expr) -> Spread:
    """Write a reduction that is no contraction: a window over the loops that slide, and then `reduce` over the rest."""
    neutral, grid = idioms.identity(combiner), Grid(code, node.sizes)
    assert neutral
    start, region = grid.evaluate(neutral).array, combining(code, combiner)
    reduced = list(range(node.parallel, len(node.sizes)))
    if window := window_of(node, term, neutral):
        slides = {slide.loop: slide for slide in window.slides}
        reduced = [n for n in reduced if all(n != slide.tap for slide in window.slides)]
        loops = [*range(node.parallel), *reduced]
        (array,) = with_regions(
            "reduce_window",
            [Grid(code, window.sizes).over(window.image, loops), start],
            [(start.type, grid.shape(loops))],
            [region],
            window_dimensions=integers([node.sizes[slides[n].tap] if n in slides else 1 for n in loops]),
            window_strides=integers([slides[n].stride if n in slides else 1 for n in loops]),
            window_dilations=integers([slides[n].dilation if n in slides else 1 for n in loops]),
            padding=margins([window.padding.get(n, (0, 0)) for n in loops]),
        )
    else:
        spread = grid.evaluate(term)
        loops = [*spread.loops, *(n for n in reduced if n not in spread.loops)]
        array = grid.arrange(spread, loops)
    kept = tuple(n for n in loops if n not in reduced)
    if reduced:
        dimensions = integers(sorted(map(loops.index, reduced)))
        (array,) = with_regions(
            "reduce", [array, start], [(start.type, grid.shape(kept))], [region], dimensions=dimensions
        )
    return Spread(array, kept)


def _best_with_position(code: Code, node: Generic) -> list[Array] | None:
    """Write an extremum and its first position as one `reduce`, or return None for any other reduction.

    Candidates can meet in any order, because a tie goes to the earlier one.
    """
    if len(node.body) != 2 or not all(isinstance(part, Apply) and part.name == "arith.select" for part in node.body):
        return None
    (better, value, best), (same, position, where) = (part.args for part in node.body)
    counted = poly.linearize(poly.counters(len(node.sizes))[node.parallel :], node.sizes[node.parallel :])
    if (
        (same, best, where) != (better, Accumulator(0, value.type), Accumulator(1, "i64"))
        or position is not expr.apply("arith.index_cast", Index(counted), type="i64")
        or node.init[0].loops
        or node.init[1] is not expr.const(0, "i64")
        or value.accumulates
        or better not in _strict_orders(value, best)
    ):
        return None
    grid, loops = Grid(code, node.sizes), range(len(node.sizes))
    rival = Accumulator(2, value.type)
    (beats,) = expr.replace([better], {value: rival})

    def choose(a: Array, at_a: Array, b: Array, at_b: Array) -> list[Array]:
        def wins(x: Array, y: Array) -> Array:
            return Grid(code, (), {rival: Spread(x), best: Spread(y)}).evaluate(beats).array

        holds = pointwise("and", pointwise("not", wins(b, a)), compare("lt", at_a, at_b))
        takes_a = pointwise("or", wins(a, b), holds)
        return [pointwise("select", takes_a, a, b), pointwise("select", takes_a, at_a, at_b)]

    return with_regions(
        "reduce",
        [grid.over(value, loops), grid.over(position, loops), *(grid.over(start, ()) for start in node.init)],
        [(result.type, node.shape) for result in node.results],
        [Region([(result.type, ()) for result in node.results] * 2, choose)],
        dimensions=integers(loops[node.parallel :]),
    )


def _strict_orders(a: Expr, b: Expr) -> list[Expr]:
    """The expressions that say that `a` is greater than `b`, or less, in which a NaN beats every number."""
    plain = [expr.compare(relation, a, b, unsigned) for relation in ("gt", "lt") for unsigned in (False, True)]
    if not expr.is_float(a.type):
        return plain
    return [test | (expr.compare("ne", a, a) & ~expr.compare("ne", b, b)) for test in plain]


def _fold(code: Code, node: Generic) -> list[Array]:
    """Write a reduction whose order matters as a loop, each step of which updates all the results."""
    parallel, window = tuple(range(node.parallel)), node.sizes[node.parallel :]
    counter = poly.loop(node.parallel)
    body = expr.substitute(
        node.body, poly.bind_loops([*poly.counters(node.parallel), *poly.delinearize(counter.poly, window)])
    )
    count = code.polynomial(poly.product(window), (), code.symbol)

    def step(position: Array, *totals: Array) -> list[Array]:
        known: dict[Expr, Spread] = {
            Accumulator(number, start.type): Spread(total, parallel)
            for number, (start, total) in enumerate(zip(node.init, totals))
        }
        grid = Grid(code, (*node.shape, poly.product(window)), known, {node.parallel: position})
        return [pointwise("add", position, scalar(1, "i64")), *(grid.over(value, parallel) for value in body)]

    start = [scalar(0, "i64"), *(Grid(code, node.shape).over(value, parallel) for value in node.init)]
    return loop(start, lambda position, *_: [compare("lt", position, count)], step)[1:]
