"""Read a computed integer as a polynomial in the loops, to tell how it changes along them."""

from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Apply, Const, Expr, Index
from stepwell.ir.loops.poly import Size

_SMALL = 2**31  # a constant below this does not make an index wrap around in 64 bits


def as_polynomial(value: Expr, allows_unknowns: bool = False) -> Size | None:
    """A 64-bit integer as sums and products of indices and small constants, or None if it is anything else.

    With `allows_unknowns`, any other part that is the same in every iteration becomes a new variable.
    """
    if expr.bit_width(value.type) != 64:
        return None
    if isinstance(value, Index):
        return value.value
    if isinstance(value, Const) and abs(value.value) < _SMALL:
        return int(value.value)
    if isinstance(value, Apply) and value.name in ("arith.index_cast", "arith.addi", "arith.subi", "arith.muli"):
        args = [size for arg in value.args if (size := as_polynomial(arg, allows_unknowns)) is not None]
        if len(args) == len(value.args):
            return expr.INDEX_ARITHMETIC[value.name](*args) if len(args) == 2 else args[0]
    return poly.bounded_variable().poly if allows_unknowns and not value.loops else None
