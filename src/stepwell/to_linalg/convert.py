"""The `linalg` stage: convert a module from whichever dialect it is in."""

from torch_mlir import ir

from stepwell.to_linalg.linalg.convert import DIALECT, convert_upstream
from stepwell.to_linalg.onnx.convert import OPSET, convert_onnx
from stepwell.to_linalg.stablehlo.convert import convert_stablehlo, is_stablehlo
from stepwell.to_linalg.torch.convert import convert_torch


def convert_to_linalg(module: ir.Module, rounds_factors: bool = False) -> None:
    """Convert a module from whichever dialect its front end wrote.

    `rounds_factors` says that the target multiplies f16 faster than f32, which ONNX leaves it free to choose.
    """
    if DIALECT in module.operation.attributes:
        convert_upstream(module)
    elif OPSET in module.operation.attributes:
        convert_onnx(module, rounds_factors)
    elif is_stablehlo(module):
        convert_stablehlo(module)
    else:
        convert_torch(module)
