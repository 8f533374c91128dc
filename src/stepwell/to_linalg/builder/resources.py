"""The data of a `dense_resource` attribute."""

import math
from typing import Any

from torch_mlir import ir

from stepwell.to_linalg.builder.op import Op


def resource_bytes(op: Op, attribute: Any) -> bytes:
    """The bytes of a `dense_resource` attribute.

    The bindings cannot read a resource, but a module that mentions one prints it: its alignment, then its data.
    """
    if not str(attribute).startswith("dense_resource"):
        raise op.unsupported("holds a value that is not a dense tensor")
    holder = ir.Module.create()
    holder.operation.attributes["stepwell.value"] = attribute
    _, has_data, text = holder.operation.get_asm(assume_verified=True).rpartition('"0x')
    if not has_data:
        raise op.invalid("has a `dense_resource` whose data is not in the file")
    data, type = bytes.fromhex(text[8 : text.index('"')]), attribute.type
    if len(data) != math.prod(type.shape) * max(getattr(type.element_type, "width", 64) // 8, 1):
        raise op.invalid(f"has {len(data)} bytes of data for a {type}")
    return data
