"""Inputs for a program as a flat list of NumPy arrays: from a model's examples, or made up."""

import math
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from stepwell.errors import InputError
from stepwell.runtime.arrays import TORCH, kind_of, numpy_dtype
from stepwell.runtime.signature import Signature, TensorSpec


def flat_examples(signature: Signature, examples: Any) -> list[Any] | None:
    """Copies of the example inputs that a model was compiled with, or None if those have no values."""
    if examples is None:
        return None
    args = () if hasattr(examples, "keys") else (examples,) if kind_of(examples) else examples
    values = signature.flatten(args, examples if hasattr(examples, "keys") else {})
    if not all(map(kind_of, values)):
        return None
    return [_as_numpy(value, spec.dtype) for value, spec in zip(values, signature.inputs)]


def _as_numpy(value: Any, dtype: str) -> Any:
    if kind_of(value) is not TORCH:
        return np.array(value)
    data = value.detach().resolve_conj().resolve_neg().contiguous().reshape(-1).view(sys.modules["torch"].uint8).numpy()
    return data.view(numpy_dtype(dtype)).reshape(value.shape).copy()


def within_ranges(signature: Signature, sizes: Mapping[str, int]) -> dict[str, int]:
    """The value nearest to the given one that each open size may have."""
    return {symbol.name: int(min(max(symbol.low, sizes[symbol.name]), symbol.high)) for symbol in signature.symbols}


def random_inputs(signature: Signature, sizes: Mapping[str, int]) -> list[Any]:
    """Floats are normal, booleans true, and integers 0 or 1, which fit most tables."""
    random = np.random.default_rng(0)

    def make(number: int, spec: TensorSpec) -> Any:
        own = {s.dim: s.scale * sizes[s.name] + s.offset for s in signature.symbols if s.input == number}
        shape = [
            size if isinstance(size, int) else own.get(dim, sizes.get(size)) for dim, size in enumerate(spec.shape)
        ]
        if None in shape:
            raise InputError(f"input {spec.name!r}, {spec}, cannot be made up: give example inputs")
        dims: Any = shape
        if math.prod(size or 1 for size in dims) > sys.maxsize // 8:
            raise InputError(f"input {spec.name!r} is too large to make up, with shape {shape}")
        values = (
            random.standard_normal(dims)
            if "float" in spec.dtype or "complex" in spec.dtype
            else random.integers(spec.dtype == "bool", 2, dims)
        )
        return np.array(values).astype(numpy_dtype(spec.dtype))

    return [make(number, spec) for number, spec in enumerate(signature.inputs)]
