"""Emit expressions of primitive operations in the spirv dialect."""

import math
from typing import Any

import numpy as np
from torch_mlir import ir

from stepwell.errors import UnsupportedError
from stepwell.ir.loops import expr
from stepwell.ir.loops.expr import Apply, Const, Expr
from stepwell.ir.mlir import build
from stepwell.ir.mlir.build import Value
from stepwell.lowering.emit.vectorizer import placeholder

_NAMES = dict(
    pair.split(":")
    for pair in """
    addf:FAdd subf:FSub mulf:FMul divf:FDiv fma:GL.Fma sqrt:GL.Sqrt floor:GL.Floor ceil:GL.Ceil roundeven:GL.RoundEven
    addi:IAdd subi:ISub muli:IMul divui:UDiv divsi:SDiv remui:UMod andi:BitwiseAnd ori:BitwiseOr xori:BitwiseXor
    shli:ShiftLeftLogical shrui:ShiftRightLogical shrsi:ShiftRightArithmetic select:Select bitcast:Bitcast
    extf:FConvert truncf:FConvert extui:UConvert trunci:UConvert
    sitofp:ConvertSToF uitofp:ConvertUToF fptosi:ConvertFToS fptoui:ConvertFToU
    """.split()
)
_LOGICAL = {"andi": "LogicalAnd", "ori": "LogicalOr", "xori": "LogicalNotEqual"}
_RELATIONS = {"eq": "Equal", "ne": "NotEqual", "lt": "LessThan", "le": "LessThanEqual"}
_RELATIONS |= {"gt": "GreaterThan", "ge": "GreaterThanEqual"}
# wgpu translates a module again, and goes by the signedness of the types, not by that of the instruction.
_SIGNED = ("SDiv", "ShiftRightArithmetic", "ConvertSToF", "ConvertFToS", "SLess", "SGreater")


class Instructions:
    """Emits expressions as SPIR-V instructions, each only once. A nested block takes a `child`."""

    def __init__(
        self, entry: Any, constants: dict[Expr, Value] | None = None, known: dict[Expr, Value] | None = None
    ) -> None:
        self._entry, self._constants, self._known = entry, {} if constants is None else constants, known or {}

    def child(self) -> "Instructions":
        return Instructions(self._entry, self._constants, dict(self._known))

    def leaf(self, value: Value) -> Expr:
        self._known[result := placeholder(str(value.type))] = value
        return result

    def __call__(self, part: Expr) -> Value:
        if isinstance(part, Const):
            if part not in self._constants:
                with ir.InsertionPoint.at_block_begin(self._entry):
                    self._constants[part] = _constant(part)
            return self._constants[part]
        if part not in self._known:
            assert isinstance(part, Apply)
            self._known[part] = _instruction(part, [self(arg) for arg in part.args])
        return self._known[part]


def _constant(part: Const) -> Value:
    type = build.parse_type(part.type)
    if part.type == "i1":
        return build.value("spirv.Constant", [], type, value=bool(part.value))
    if not expr.is_float(part.type):
        return build.value("spirv.Constant", [], type, value=ir.IntegerAttr.get(type, part.value))
    if math.isfinite(part.value):
        return build.value("spirv.Constant", [], type, value=ir.FloatAttr.get(type, part.value))
    width = expr.byte_width(part.type)  # wgpu refuses any other literal
    bits = Const(str(np.array(part.value, f"f{width}").view(f"i{width}")), f"i{8 * width}")
    return build.value("spirv.Bitcast", [_constant(bits)], type)


def _instruction(part: Apply, operands: list[Value]) -> Value:
    short = part.name.partition(".")[2]
    if short in ("cmpi", "cmpf"):
        relation, is_unsigned = expr.relation_of(part)
        kind = "FOrd" if short == "cmpf" else "I" if relation in ("eq", "ne") else "U" if is_unsigned else "S"
        name = kind + _RELATIONS[relation]
    elif short in _NAMES:
        name = _LOGICAL.get(short, _NAMES[short]) if part.type == "i1" else _NAMES[short]
    else:
        raise UnsupportedError(f"the target `vulkan` has no `{part.name}`")
    if short.startswith("sh") and part.type == "i64":
        operands[1] = build.value("spirv.UConvert", operands[1:], "i32")
    if not name.startswith(_SIGNED):
        return build.value(f"spirv.{name}", operands, part.type)
    for number in range(1 if short == "shrsi" else len(operands)):
        if not expr.is_float(type := part.args[number].type):
            operands[number] = build.value("spirv.Bitcast", [operands[number]], f"s{type}")
    if part.type not in ("i32", "i64"):
        return build.value(f"spirv.{name}", operands, part.type)
    return build.value("spirv.Bitcast", [build.value(f"spirv.{name}", operands, f"s{part.type}")], part.type)
