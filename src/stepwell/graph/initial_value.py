"""Finish a sum that a pass has made start from zero, by adding the value that it used to start from.

%y = contraction(%x, %w) from %bias        %sums = contraction(%x, %w) from 0
                                           %y = %sums + %bias
"""

from stepwell.ir.loops.expr import Expr
from stepwell.ir.loops.function import Generic, elementwise


def starts_from_zero(reduction: Generic) -> bool:
    (start,) = reduction.init
    return start is start.like(0)


def add_initial_value(reduction: Generic, total: Expr) -> Generic:
    """The elementwise operation that gives a reduction's result, from `total`, which is its sum counted from zero."""
    value = total if starts_from_zero(reduction) else total + reduction.init[0]
    return elementwise(reduction.shape, value, reduction.location, reduction.results[0])
