"""The TFLite operators that the converter to TOSA gets wrong, which the importer hides from it or marks."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from torch_mlir import ir

from stepwell.errors import UnsupportedError
from stepwell.ir.mlir import build
from stepwell.ir.mlir.build import Value
from stepwell.ir.mlir.context import all_operations, origins, position

MARK = "stepwell"  # the description of a model that was prepared for this
FULLY_CONNECTED = " (fully connected)"  # ends the name of that operator's result, and so of its location


def lower_tflite_operators(module: ir.Module) -> None:
    description = module.operation.attributes.get("tfl.description")
    is_marked = description is not None and description.value == MARK
    for op in all_operations(module):
        if op.name == "tosa.custom":
            name = op.attributes["operator_name"].value
            if not is_marked or name not in _LOWERINGS:
                raise UnsupportedError(f"{position(op.location)}: the operator {name} is not supported")
            with ir.InsertionPoint(op), op.location:
                op.result.replace_all_uses_with(_LOWERINGS[name](op.operands[0], op.result.type))
            op.erase()
        elif op.name == "tosa.resize" and is_marked and "NEAREST" in str(op.attributes["mode"]):
            _round_down(op)
        elif op.name == "tosa.cast" and is_marked:
            _saturate(op)
        elif op.name == "tosa.rescale" and is_marked:
            _round_once(op)


def _constant(shape: list[int], value: Any) -> Value:
    type = ir.RankedTensorType.get(shape, value.type)
    return build.value("tosa.const", [], type, values=ir.DenseElementsAttr.get_splat(type, value))


def _like(x: Value, number: float) -> Value:
    return _constant([1] * x.type.rank, ir.FloatAttr.get(x.type.element_type, number))


def _times(x: Value, y: Value) -> Value:
    no_shift = _constant([1], ir.IntegerAttr.get(ir.IntegerType.get_signless(8), 0))
    return build.value("tosa.mul", [x, y, no_shift], x.type)


def _gelu(x: Value, type: Any) -> Value:
    erf = build.value("tosa.erf", [_times(x, _like(x, math.sqrt(0.5)))], type)
    return _times(_times(x, _like(x, 0.5)), build.value("tosa.add", [erf, _like(x, 1)], type))


def _log_softmax(x: Value, type: Any) -> Value:
    row = ir.RankedTensorType.get([*type.shape[:-1], 1], type.element_type)
    axis = ir.IntegerAttr.get(ir.IntegerType.get_signless(32), type.rank - 1)
    shifted = build.value("tosa.sub", [x, build.value("tosa.reduce_max", [x], row, axis=axis)], type)
    total = build.value("tosa.reduce_sum", [build.value("tosa.exp", [shifted], type)], row, axis=axis)
    return build.value("tosa.sub", [shifted, build.value("tosa.log", [total], row)], type)


def _cast(x: Value, type: Any, is_unsigned: bool = False) -> Value:
    """Cast to an integer type as C does: a float is truncated, and an integer wraps."""
    old, wide = x.type.element_type, ir.RankedTensorType.get(type.shape, ir.IntegerType.get_signless(64))
    if not isinstance(old, ir.IntegerType):
        x = build.value("arith.fptosi", [x], wide)
    elif old.width < 64:
        x = build.value("arith.extui" if is_unsigned or old.width == 1 else "arith.extsi", [x], wide)
    return build.value("arith.trunci", [x], type) if type.element_type.width < 64 else x


def _flipped(x: Value) -> Value:
    """Flip the top bit, to go between a uint8 and the int8 that is 128 less, as which the converter holds it."""
    top = _constant([1] * x.type.rank, ir.IntegerAttr.get(x.type.element_type, -128))
    return build.value("tosa.bitwise_xor", [x, top], x.type)


def _maker(value: Value, name: str) -> Any:
    """The operation that gives a value if it has this name, and otherwise None."""
    return value.owner.operation if isinstance(value, ir.OpResult) and value.owner.operation.name == name else None


def _clamp_operand(op: Any, low: float, high: float) -> None:
    x = op.operands[0]
    number = ir.IntegerAttr.get if isinstance(x.type.element_type, ir.IntegerType) else ir.FloatAttr.get
    with ir.InsertionPoint(op), op.location:
        for name, bound in (("tosa.maximum", low), ("tosa.minimum", high)):
            x = build.value(name, [x, _constant([1] * x.type.rank, number(x.type.element_type, bound))], x.type)
    op.operands[0] = x


def _saturate(narrowing: Any) -> None:
    """Correct the last step of a `QUANTIZE`, `cast(add(cast(x / scale), zero point))`, which would wrap around."""
    old, new = (value.type.element_type for value in (narrowing.operands[0], narrowing.result))
    if str(old) != "i32" or str(new) not in ("i8", "i16"):
        return
    addition = _maker(narrowing.operands[0], "tosa.add")
    rounding = _maker((addition or narrowing).operands[0], "tosa.cast")
    if rounding and str(rounding.operands[0].type.element_type) == "f32":
        _clamp_operand(rounding, -(2.0**30), 2.0**30)  # so that adding the zero point cannot overflow
        _clamp_operand(narrowing, -(2 ** (new.width - 1)), 2 ** (new.width - 1) - 1)


def _round_once(op: Any) -> None:
    """TFLite rounds the scaled sums of a `FULLY_CONNECTED` once. The converter rounds twice, as for a convolution."""
    if any(name.endswith(FULLY_CONNECTED) for name, _ in origins(op.location)):
        op.attributes["rounding_mode"] = ir.Attribute.parse("#tosa.rounding_mode<SINGLE_ROUND>")


def _round_down(op: Any) -> None:
    """With neither aligned corners nor half-pixel centres, TFLite rounds a coordinate down, and TOSA to the nearest."""
    scale, offset, border = (
        np.array(list(operand.owner.attributes["values"]), np.uint64).view(np.int64).tolist()  # read as unsigned
        for operand in list(op.operands)[1:]
    )
    for axis in (0, 1):
        (above, below), old = scale[2 * axis : 2 * axis + 2], op.operands[0].type.shape[1 + axis]
        if not offset[axis] and old * above == op.result.type.shape[1 + axis] * below:
            offset[axis], border[axis] = -(above // 2), border[axis] - above // 2
    with ir.InsertionPoint(op), op.location:
        for number, values in ((2, offset), (3, border)):
            dense = ir.Attribute.parse(f"dense<{values}> : tensor<2xindex>")
            op.operands[number] = build.value("tosa.const_shape", [], op.operands[number].type, values=dense)


_LOWERINGS: dict[str, Callable[[Value, Any], Value]] = {
    "CAST": _cast,
    "CAST from UINT8": lambda x, type: _cast(_flipped(x), type, is_unsigned=True),
    "CAST to UINT8": lambda x, type: _flipped(_cast(x, type)),
    "GELU": _gelu,
    "LOG_SOFTMAX": _log_softmax,
    "ROUND": lambda x, type: build.value("math.roundeven", [x], type),
}
