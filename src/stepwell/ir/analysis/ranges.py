"""Bound the value of an expression, from its masks, shifts and limits."""

from typing import TypeAlias

from stepwell.ir.loops import expr
from stepwell.ir.loops.expr import Apply, Const, Expr

Range: TypeAlias = tuple[int, int]  # inclusive


def integer_range(value: Expr) -> Range:
    """The lowest and the highest that an integer may be, read as signed."""
    ranges: dict[Expr, Range] = {}
    for part in expr.walk([value]):
        if not expr.is_float(part.type):
            low, high = whole = _whole_range(part.type)
            known = _known_range(part, [ranges.get(arg, (0, 0)) for arg in part.args])
            ranges[part] = known if known and low <= known[0] and known[1] <= high else whole  # or else it may wrap
    return ranges[value]


def _whole_range(type: str) -> Range:
    half = 1 << (expr.bit_width(type) - 1)
    return -half, half - 1


def _known_range(value: Expr, operands: list[Range]) -> Range | None:
    if isinstance(value, Const):
        return int(value.value), int(value.value)
    if not isinstance(value, Apply) or expr.is_float(value.args[-1].type):
        return None
    name, a, b = value.name.removeprefix("arith."), operands[0], operands[-1]
    unsigned = a if a[0] >= 0 else (0, 2 ** expr.bit_width(value.args[0].type) - 1)
    least_shift = min(max(b[0], 0), 64)
    match name:
        case "extsi" | "trunci":
            return a
        case "extui":
            return unsigned
        case "shrui":
            return 0, unsigned[1] >> least_shift
        case "shrsi":
            return min(a[0], 0) >> least_shift, max(a[1], 0) >> least_shift
        case "andi" if a[0] >= 0 or b[0] >= 0:
            return 0, min(high for low, high in (a, b) if low >= 0)
        case "ori" | "xori" if a[0] >= 0 and b[0] >= 0:
            return 0, 2 ** max(a[1], b[1]).bit_length() - 1
        case "addi":
            return a[0] + b[0], a[1] + b[1]
        case "subi":
            return a[0] - b[1], a[1] - b[0]
        case "minsi":
            return min(a[0], b[0]), min(a[1], b[1])
        case "maxsi":
            return max(a[0], b[0]), max(a[1], b[1])
        case "select":
            return min(operands[1][0], b[0]), max(operands[1][1], b[1])
    return None
