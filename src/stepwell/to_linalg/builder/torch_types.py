"""Read the torch dialect's tensor types, in which imported ONNX is written too."""

import functools
from typing import Any

from stepwell.errors import UnsupportedError
from stepwell.to_linalg.builder import dtypes

_DTYPES = {spelling: dtype for dtype, spelling in dtypes.SPELLINGS.items()}


@functools.cache
def tensor_type(type: Any) -> tuple[list[int | None], str] | None:
    """A torch tensor type's dimensions, with None for an open one, and its dtype. None for any other type."""
    text = str(type)  # the bindings have no accessors for the torch dialect's types
    if not text.startswith("!torch.vtensor<["):
        return None
    dims, _, dtype = text.removeprefix("!torch.vtensor<[").removesuffix(">").partition("],")
    if dtype not in _DTYPES:
        raise UnsupportedError(f"tensors of type {dtype} are not supported")
    return [None if dim == "?" else int(dim) for dim in dims.split(",") if dim], _DTYPES[dtype]
