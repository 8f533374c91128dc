"""Call the C library, one element at a time, for the math that LLVM has no accurate intrinsic for.

Upstream's `convert-math-to-libm` would also take `fma`, `sqrt` and `floor`, which are instructions.
"""

from torch_mlir import ir

from stepwell.errors import CompileError
from stepwell.ir.mlir import build
from stepwell.ir.mlir.context import all_operations
from stepwell.ir.mlir.vectors import extract, is_vector

_FUNCTIONS = {f"math.{name}" for name in ("acosh", "asinh", "atanh", "cbrt", "erf", "erfc", "expm1", "log1p")}


def call_libm(module: ir.Module) -> None:
    declared = set()
    for op in all_operations(module):
        if op.name not in _FUNCTIONS:
            continue
        (operand,) = op.operands
        element = operand.type.element_type if is_vector(operand) else operand.type
        if str(element) not in ("f32", "f64"):
            raise CompileError(f"the C library has no `{op.name}` for {element}: widen its operand to f32 first")
        name = op.name.removeprefix("math.") + "f" * (str(element) == "f32")
        if name not in declared:
            declared.add(name)
            with ir.InsertionPoint(module.body):
                build.function(name, [element], [element], sym_visibility="private")
        with ir.InsertionPoint(op), op.location:
            lanes = (
                [extract(operand, lane, element) for lane in range(operand.type.shape[0])]
                if is_vector(operand)
                else [operand]
            )
            results = [
                build.value("func.call", [lane], element, callee=ir.FlatSymbolRefAttr.get(name)) for lane in lanes
            ]
            op.result.replace_all_uses_with(
                build.value("vector.from_elements", results, operand.type) if is_vector(operand) else results[0]
            )
        op.erase()
