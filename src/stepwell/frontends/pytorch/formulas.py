"""Turn PyTorch's symbolic numbers into formulas, which the runtime evaluates without PyTorch."""

from collections.abc import Sequence
from typing import Any

import sympy

from stepwell.errors import UnsupportedError
from stepwell.runtime.formula import OPERATIONS, SIZE, Formula

_CLASSES = {
    "add": "Add",
    "mul": "Mul",
    "floordiv": "FloorDiv CleanDiv",
    "truediv": "IntTrueDiv FloatTrueDiv",
    "mod": "Mod PythonMod",
    "pow": "Pow PowByNatural FloatPow",
    "floor": "floor FloorToInt",
    "ceil": "ceiling CeilToInt",
    "trunc": "TruncToInt TruncToFloat",
    "round": "RoundToInt RoundDecimal",
    "float": "ToFloat",
    "abs": "Abs",
    "min": "Min",
    "max": "Max",
    "and_": "And BitwiseFn_bitwise_and",
    "or_": "Or BitwiseFn_bitwise_or",
    "xor": "BitwiseFn_bitwise_xor",
    "not_": "Not",
    "eq": "Equality",
    "ne": "Unequality",
    "lt": "StrictLessThan",
    "le": "LessThan",
    "gt": "StrictGreaterThan",
    "ge": "GreaterThan",
    "if": "Where",
}
_NAMES = {kind: name for name, kinds in _CLASSES.items() for kind in kinds.split()}
_NAMES |= {f"OpaqueUnaryFn_{name}": name for name in OPERATIONS}


def formula_of(expr: Any, sizes: Sequence[Any]) -> Formula:
    """A sympy expression as a formula. `sizes` are the symbols and expressions whose values are known, in order."""
    kind = type(expr).__name__
    if expr in sizes:
        return [SIZE, sizes.index(expr)]
    if expr.is_Number or expr in (sympy.true, sympy.false):
        return int(expr) if expr.is_Integer else float(expr) if expr.is_Number else bool(expr)
    if kind == "Piecewise":
        result = formula_of(expr.args[-1].expr, sizes)
        for piece in reversed(expr.args[:-1]):
            result = ["if", formula_of(piece.cond, sizes), formula_of(piece.expr, sizes), result]
        return result
    if kind == "Identity":
        return formula_of(expr.args[0], sizes)
    if kind not in _NAMES:
        raise UnsupportedError(f"the number {expr} cannot be computed from the sizes of the inputs")
    return [_NAMES[kind], *(formula_of(arg, sizes) for arg in expr.args)]
