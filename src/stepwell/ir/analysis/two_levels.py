"""Join a product to the reduction that scales and adds its results, as one nest whose reduction has two levels.

partial[m, b, n] = sum over k of x[m, b, k] * w[b, k, n]
y[m, n] = sum over b of partial[m, b, n] * scale[b, n]

In linalg these stay two operations. As one nest, the partial sums never reach memory.
"""

from collections.abc import Sequence
from dataclasses import replace

from stepwell.ir.analysis import idioms
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Accumulator, Load
from stepwell.ir.loops.function import Function, Opaque
from stepwell.ir.loops.nest import Nest, OuterLevel
from stepwell.ir.loops.poly import Shape

# Two levels are neither cut into passes nor summed in blocks, which a deeper sum needs for its speed and its accuracy.
MOST_JOINED_DEPTH = 4096


def with_two_levels(function: Function, items: Sequence[Nest | Opaque]) -> list[Nest | Opaque]:
    """A function's nests, as `nests_of` gives them, with each such pair joined in the place of its second."""
    users, returned = function.users(), function.returned()
    products = {item.stores[0].tensor: item for item in items if isinstance(item, Nest) and _is_matrix_product(item)}
    joined = {item: item for item in items}
    for outer in (item for item in items if isinstance(item, Nest) and idioms.is_sum(item.update)):
        for load in expr.loads(outer.update):
            inner = products.get(load.tensor)
            is_private = inner and users[load.tensor] == [outer.sources[0]] and load.tensor not in returned
            if inner and is_private and (nest := _joined(inner, outer, load)):
                joined[outer] = nest
                del joined[inner]
                products.pop(outer.stores[0].tensor, None)  # a nest has at most two levels
                break
    return list(joined.values())


def _is_matrix_product(nest: Nest) -> bool:
    """Whether a nest multiplies a row of one operand by neighbouring columns of the other, with no window."""
    operands, column = idioms.factors(nest.update), poly.loop(max(nest.parallel - 1, 0))
    slides = any(idioms.sliding_loops(load, nest.parallel) for load in operands)
    has_columns = sum(column in load.loops for load in operands) == 1
    return bool(nest.parallel) and has_columns and not slides and not nest.reduces_along_memory


def _joined(inner: Nest, outer: Nest, partial: Load) -> Nest | None:
    """One nest for both, or None unless `outer` sums scaled blocks of the depth of `inner`.

    It must read each result once, through `partial`, and have the same columns.
    """
    reads = [load for load in outer.loads if load.tensor is partial.tensor]
    is_scaled = len(expr.loads(outer.update)) > 1 and not idioms.sliding_loops(partial, outer.parallel)
    if reads != [partial] or partial in expr.loads(outer.init + outer.values) or partial.padding or partial.args:
        return None
    if not is_scaled or not outer.parallel or partial.tensor.count != poly.product(outer.sizes):
        return None
    position = _position_in(inner.sizes[: inner.parallel], partial, outer.sizes)
    column = poly.loop(outer.parallel - 1)
    if position[-1] != column.poly or any(column in poly.variables(index) for index in position[:-1]):
        return None
    if any(atom.args for index in position for monomial in poly.terms(index) for atom in monomial):
        return None
    depth = inner.sizes[inner.parallel :]
    sizes = (*outer.sizes, *depth)
    summed = sizes if expr.is_float(inner.update[0].type) else outer.sizes  # integers are summed exactly
    if not poly.at_most(poly.product(summed[outer.parallel :]), MOST_JOINED_DEPTH):
        return None
    moved = inner.with_loops(sizes, outer.parallel, (*position, *poly.counters(len(depth), len(outer.sizes))))
    blocks = {poly.loop(number) for number in range(outer.parallel, len(outer.sizes)) if outer.sizes[number] != 1}
    if not all(blocks <= operand.loops for operand in idioms.factors(moved.update)):
        return None  # as in a mean over pixels, those loops are the product's rows, which its tiles need for reuse
    type = inner.update[0].type
    (finished,) = expr.replace(moved.values, {Accumulator(0, type): Accumulator(1, type)})
    (update,) = expr.replace(outer.update, {partial: finished})
    level = OuterLevel(len(outer.sizes) - outer.parallel, update, outer.init[0])
    return replace(moved, stores=outer.stores, sources=inner.sources + outer.sources, outer_level=level)


def _position_in(shape: Shape, load: Load, sizes: Shape) -> Shape:
    """The index of a load's element when its tensor is viewed as `shape`, given the sizes of the load's loops."""
    if load.shape == shape:
        return load.index
    bounded = {
        poly.loop(number): poly.bounded_variable(0, poly.interval(size)[1] - 1) for number, size in enumerate(sizes)
    }
    offset = poly.substitute(load.offset, {loop: atom.poly for loop, atom in bounded.items()})
    back = {atom: loop.poly for loop, atom in bounded.items()}
    return tuple(poly.substitute(index, back) for index in poly.delinearize(offset, shape))
