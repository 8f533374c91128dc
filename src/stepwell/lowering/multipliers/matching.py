"""Find the operands of a register tile's product, and the multipliers that take them."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from stepwell.ir.analysis import idioms
from stepwell.ir.analysis.dots import Operands, ProductShape, dot_types
from stepwell.ir.loops.expr import Apply, Expr
from stepwell.ir.loops.function import DOT
from stepwell.ir.loops.poly import Atom
from stepwell.lowering.description import Core
from stepwell.lowering.multipliers.multiplier import NO_MULTIPLIER, Multiplier


class Product(NamedTuple):
    """A sum of products whose `lhs` is the same in every column, and whose `rhs` is the same in every row."""

    lhs: Expr
    rhs: Expr
    types: Operands


def product_in(update: Sequence[Expr], rows: Collection[Atom], column: Atom) -> Product | None:
    """A tile's update as an outer product, or None for any other, such as a depthwise window's."""
    term = idioms.reduced_term(update)
    if not idioms.is_sum(update) or not isinstance(term, Apply) or term.name not in ("arith.mulf", "arith.muli", DOT):
        return None
    for lhs, rhs in [term.args] if term.name == DOT else [term.args, term.args[::-1]]:
        if column in lhs.loops or not rhs.loops.isdisjoint(rows):
            continue
        if term.name != DOT:
            return Product(lhs, rhs, Operands(term.type, term.type, term.type))
        return Product(lhs, rhs, dot_types(term))
    return None


def fitting_multipliers(
    core: Core, types: Operands | None, lanes: int, shape: ProductShape | None = None
) -> dict[str, Multiplier | None]:
    """The choices for a product, by name and with the fastest first. The last is to use no multiplier.

    Without a shape, they are only those that take a product of any shape.
    """
    fitting = [
        m for m in core.all_multipliers if m.takes(types, lanes) and lanes > 1 and m.words(shape.run if shape else 0)
    ]
    return {m.name: m for m in sorted(fitting, key=lambda m: -m.speed(shape) if shape else -m.rate)} | {
        NO_MULTIPLIER: None
    }


def best_multiplier(core: Core, update: Sequence[Expr], rows: Collection[Atom], column: Atom) -> Multiplier | None:
    """The fastest of a core's multipliers that takes a tile's update, whose rows and columns are the given loops."""
    product = product_in(update, rows, column)
    return product and next(iter(fitting_multipliers(core, product.types, core.lanes(product.types.total)).values()))
