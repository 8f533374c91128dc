"""`arith.remf` as long division of the significands, which is exact. No GPU has an instruction for it."""

import math

from torch_mlir import ir

from stepwell.ir.loops.expr import Expr, apply, compare, select
from stepwell.ir.mlir.build import Value
from stepwell.ir.mlir.context import all_operations
from stepwell.lowering.emit.code import Code
from stepwell.lowering.emit.math_functions import BIAS, FRACTION_BITS, bits_of, scaled, shifted
from stepwell.lowering.emit.vectorizer import ANYWHERE, Vectorizer, placeholder
from stepwell.targets.gpu.code import lanes_of, pack


def expand_remainders(module: ir.Module) -> None:
    for op in all_operations(module):
        if op.name == "arith.remf":
            with ir.InsertionPoint(op), op.location:
                op.result.replace_all_uses_with(pack(list(map(_remainder, *map(lanes_of, op.operands)))))
            op.erase()


def _parts(x: Expr) -> tuple[Expr, Expr]:
    """Split a float into its biased exponent, and its significand as an integer."""
    bits, fraction = bits_of(abs(x)), FRACTION_BITS[x.type]
    exponent = apply("arith.maxsi", shifted("shrui", bits, fraction), bits.like(1))
    return exponent, bits - shifted("shli", exponent - 1, fraction)


def _remainder(dividend: Value, divisor: Value) -> Value:
    code, type = Code([], {}, {}), str(dividend.type)
    x, y, rest = placeholder(type), placeholder(type), placeholder(f"i{type[1:]}")
    (high, top), (low, bottom), given = _parts(x), _parts(y), {x: dividend, y: divisor}
    bottom = apply("arith.maxsi", bottom, bottom.like(1))

    def evaluate(value: Expr, so_far: list[Value]) -> Value:
        return Vectorizer(code, given | dict(zip([rest], so_far))).vector(value, ANYWHERE)

    steps = code.variable(evaluate(apply("arith.index_cast", high - low, type="index"), []), -math.inf)
    doubled = select(compare("lt", rest + rest, bottom), rest + rest, rest + rest - bottom)
    first = evaluate(apply("arith.remui", top, bottom), [])
    last = code.fold(0, steps, [first], lambda _, so_far: [evaluate(doubled, so_far)])
    size = scaled(apply("arith.sitofp", rest, type=type), low - (BIAS[type] + FRACTION_BITS[type]))
    result = select(compare("lt", abs(x), abs(y)), x, apply("math.copysign", size, x))
    return evaluate(select(compare("lt", abs(x), math.inf) & compare("gt", abs(y), 0), result, math.nan), last)
