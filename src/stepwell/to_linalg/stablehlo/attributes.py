"""Read StableHLO's types and attributes, also in MHLO's spelling."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch_mlir import ir
from torch_mlir._mlir_libs import _stablehlo

from stepwell.errors import UnsupportedError
from stepwell.to_linalg.builder import dtypes

_DTYPES = {dtype.replace("u", "ui"): dtype for dtype in dtypes.NAMES if dtype not in dtypes.SMALL} | {"index": "i64"}
_DTYPES |= {dtypes.SPELLINGS[dtype]: dtype for dtype in dtypes.COMPLEX}
_HOLDERS = ("composite_attributes", "mhlo.attributes", "mhlo.backend_config")
_DIMENSION_NUMBERS = {
    "conv": _stablehlo.ConvDimensionNumbers,
    "dot": _stablehlo.DotDimensionNumbers,
    "gather": _stablehlo.GatherDimensionNumbers,
    "scatter": _stablehlo.ScatterDimensionNumbers,
}


def tensor_type(type: Any, where: str) -> tuple[list[int | None], str]:
    """A tensor type's dimensions, with None for an open one, and its dtype."""
    if not isinstance(type, ir.RankedTensorType) or str(type.element_type) not in _DTYPES:
        raise UnsupportedError(f"{where} has the type {type}, which is not supported")
    return [size if size >= 0 else None for size in type.shape], _DTYPES[str(type.element_type)]


def named_attributes(op: Any, names: Sequence[str]) -> dict[str, Any]:
    """Those of the named attributes that an operation has.

    A composite or a custom call may hold them in a dictionary.
    """
    holders = [op.attributes[key] for key in _HOLDERS if key in op.attributes]
    present = {name: holder[name] for holder in (op.attributes, *holders) for name in names if name in holder}
    return {name: attribute if name == "value" else _to_python(attribute) for name, attribute in present.items()}


def _to_python(attribute: Any) -> Any:
    """An attribute as a number, a string, a flat list, an enumeration's case or dimension numbers, where it is one."""
    if isinstance(attribute, ir.BoolAttr | ir.IntegerAttr | ir.FloatAttr | ir.StringAttr):
        return attribute.value
    if isinstance(attribute, ir.DenseI64ArrayAttr | ir.DenseBoolArrayAttr):
        return list(attribute)
    if isinstance(attribute, ir.DenseIntElementsAttr):
        return np.asarray(memoryview(attribute)).reshape(-1).tolist()
    text = re.sub(r"^#mhlo", "#stablehlo", str(attribute))
    if (match := re.match(r"#stablehlo\.(\w+)<", text)) and match[1] in _DIMENSION_NUMBERS:
        return _DIMENSION_NUMBERS[match[1]](ir.Attribute.parse(text))
    return match[1] if (match := re.fullmatch(r"#\w+[.<]\w+[ <](\w+)>", text)) else attribute
