"""Lower each `stepwell.dot`, with the addition that follows it, to the processor's instruction.

One that does not fill a register, as at the end of a row, or that this processor lacks, becomes ordinary arithmetic.
"""

import functools

from torch_mlir import ir

from stepwell.ir import build, expr
from stepwell.ir.build import Value
from stepwell.ir.context import all_operations
from stepwell.ir.function import DOT, DOTS
from stepwell.lowering.vectorize import extract, is_vector, shuffle


def select_dots(module: ir.Module, instructions: dict[str, str], lanes: int) -> None:
    for op in all_operations(module):
        if op.name == DOT:
            (use,) = op.result.uses
            addition, kind = use.owner, op.attributes["left"].value
            total = addition.operands[1 - use.operand_number]
            with ir.InsertionPoint(addition), op.location:
                is_whole = is_vector(total) and total.type.shape[0] == lanes
                result = _added(total, *op.operands, kind, instructions.get(kind) if is_whole else None)  # type: ignore[call-arg]
            addition.result.replace_all_uses_with(result)
            addition.erase()
            op.erase()


def _added(total: Value, left: Value, right: Value, kind: str, instruction: str | None) -> Value:
    lanes, (other, wide) = total.type.shape[0] if is_vector(total) else 1, DOTS[kind]
    group, letter = 32 // expr.bit_width(kind.replace("u", "i")), "f" if wide == "f32" else "i"

    def parts(words: Value, element: str) -> Value:
        words = words if is_vector(words) else build.value("vector.broadcast", [words], f"vector<1x{words.type}>")
        return build.value("vector.bitcast", [words], f"vector<{lanes * group}x{element}>")

    def widened(value: Value, name: str, element: str) -> Value:
        return build.value(f"arith.{name}", [value], f"vector<{lanes * group}x{element}>")

    def add(a: Value, b: Value) -> Value:
        return build.value(f"arith.add{letter}", [a, b], a.type)

    other = "i16" if kind == "i16" and str(right.type) == str(left.type) else other
    a, b = parts(left, kind.replace("u", "i")), parts(right, other)
    if instruction and kind == "i16":  # it takes 16 bits on both sides, and does not accumulate
        summed = add(
            total, build.intrinsic(instruction, [a, b if other == "i16" else widened(b, "extsi", "i16")], total.type)
        )
        # Hidden from LLVM, which would regroup the sums of an unrolled loop until the tile left its registers.
        return build.value("llvm.inline_asm", [summed], summed.type, asm_string="", constraints="=v,0")
    if instruction:
        return build.intrinsic(instruction, [total, a, b], total.type)
    a = widened(a, {"u8": "extui", "bf16": "extf"}.get(kind, "extsi"), wide)
    products = build.value(f"arith.mul{letter}", [a, widened(b, "extf" if letter == "f" else "extsi", wide)], a.type)
    sums = functools.reduce(
        add, (shuffle(products, products, range(n, lanes * group, group), wide) for n in range(group))
    )
    return add(total, sums if is_vector(total) else extract(sums, 0, wide))
