"""Lower each `stepwell.dot` to the processor's instruction, which also does the addition that follows, if one does.

One that does not fill a register, as at the end of a row, or that this processor lacks, becomes ordinary arithmetic.
"""

import functools
from typing import Any

from torch_mlir import ir

from stepwell.ir.loops import expr
from stepwell.ir.loops.function import DOT, DOTS
from stepwell.ir.mlir import build
from stepwell.ir.mlir.build import Value
from stepwell.ir.mlir.context import all_operations
from stepwell.lowering.emit.vectorizer import extract, is_vector, shuffle


def select_dots(module: ir.Module, instructions: dict[str, str], lanes: int) -> None:
    for op in all_operations(module):
        if op.name == DOT:
            (left, right), kind, addition = op.operands, op.attributes["left"].value, _addition_of(op.result)
            last = op if addition is None else addition
            with ir.InsertionPoint(last), op.location:
                others = (value for value in last.operands if value != op.result)
                total = _zero_like(op.result, DOTS[kind][1]) if addition is None else next(others)
                is_whole = is_vector(total) and total.type.shape[0] == lanes
                result = _added(total, left, right, kind, instructions.get(kind) if is_whole else None)
            last.result.replace_all_uses_with(result)
            if addition is not None:
                addition.erase()
            op.erase()


def _addition_of(dot: Value) -> Any:
    """The addition that is a dot product's only use, or None. A sum's first one is folded away, since it adds to 0."""
    users = [use.owner.operation for use in dot.uses]
    return users[0] if len(users) == 1 and users[0].name in ("arith.addi", "arith.addf") else None


def _zero_like(value: Value, element: str) -> Value:
    zero = build.constant(0, element)
    return build.value("vector.broadcast", [zero], value.type) if is_vector(value) else zero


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
