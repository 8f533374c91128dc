"""Call the C library, one element at a time, for the math that LLVM has no accurate intrinsic for.

Upstream's `convert-math-to-libm` would also take `fma`, `sqrt` and `floor`, which are instructions.
"""

import itertools
from typing import Any

from torch_mlir import ir

from stepwell.errors import CompileError
from stepwell.ir.mlir import build
from stepwell.ir.mlir.build import Value
from stepwell.ir.mlir.context import all_operations
from stepwell.ir.mlir.vectors import is_vector

_FUNCTIONS = {f"math.{name}" for name in ("acosh", "asinh", "atanh", "cbrt", "erf", "erfc", "expm1", "log1p")}


def call_libm(module: ir.Module) -> None:
    declared = set()
    for op in all_operations(module):
        if op.name not in _FUNCTIONS:
            continue
        (operand,) = op.operands
        element = operand.type.element_type if is_vector(operand) else operand.type
        if str(element) not in ("f16", "bf16", "f32", "f64"):
            raise CompileError(f"the C library has no `{op.name}` for {element}: widen its operand to f32 first")
        wide = build.parse_type("f64" if str(element) == "f64" else "f32")
        name = op.name.removeprefix("math.") + "f" * (str(wide) == "f32")
        if name not in declared:
            declared.add(name)
            with ir.InsertionPoint(module.body):
                build.function(name, [wide], [wide], sym_visibility="private")
        with ir.InsertionPoint(op), op.location:
            results = [_call(name, lane, wide) for lane in _lanes(operand, element)]
            op.result.replace_all_uses_with(
                build.value("vector.from_elements", results, operand.type) if is_vector(operand) else results[0]
            )
        op.erase()


def _lanes(value: Value, element: Any) -> list[Value]:
    """The elements of a vector of any rank in row-major order, or a scalar alone."""
    if not is_vector(value):
        return [value]
    positions = map(ir.DenseI64ArrayAttr.get, itertools.product(*map(range, value.type.shape)))
    return [build.value("vector.extract", [value], element, static_position=position) for position in positions]


def _call(name: str, argument: Value, wide: Any) -> Value:
    """Call a function on the type `wide`, with an argument that may be narrower."""
    is_narrow = argument.type != wide
    widened = build.value("arith.extf", [argument], wide) if is_narrow else argument
    result = build.value("func.call", [widened], wide, callee=ir.FlatSymbolRefAttr.get(name))
    return build.value("arith.truncf", [result], argument.type) if is_narrow else result
