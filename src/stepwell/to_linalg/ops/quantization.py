"""The arithmetic between real numbers and integer codes, in the one form that the graph passes recognise.

code = fptosi(clamp(roundeven(real / scale) + zero))        real = sitofp(widen(code) - widen(zero)) * scale
"""

from stepwell.ir.loops.expr import Expr, apply, compare, is_float, select
from stepwell.to_linalg.builder import dtypes


def is_narrow(low: object, high: object) -> bool:
    """Whether a declared range of codes fits in 4 bits. Such codes are clamped, so that later passes see the range.

    Wider ones take a whole byte anyway, and a clamp would keep their products from being those of bytes.
    """
    return isinstance(low, int) and isinstance(high, int) and 0 < high - low < 2**4


def clamped_code(whole: Expr, low: float | Expr, high: float | Expr, type: str = "i32") -> Expr:
    """The integer for a float that is already whole, clamped to the range of the codes. A NaN becomes the lowest."""
    whole = select(compare("gt", whole, low), whole, low)
    return apply("arith.fptosi", select(compare("lt", whole, high), whole, high), type=type)


def dequantized(code: Expr, zero: Expr | None, scale: Expr) -> Expr:
    """The real number that a code stands for, in the type of its scale.

    The code and the zero point are signed integers of one type, or either is a float.
    """

    def real(value: Expr) -> Expr:
        return dtypes.convert(value, value.type, scale.type)

    if zero is None:
        return real(code) * scale
    return (real(code) - real(zero) if is_float(code.type) or is_float(zero.type) else real(code - zero)) * scale
