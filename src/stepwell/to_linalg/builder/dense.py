"""Read the elements of a dense attribute."""

import re
from typing import Any

import numpy as np


def elements(attribute: Any) -> Any:
    """The elements of a dense attribute as a flat array, with only one of a splat. A bf16 is given by its bits."""
    if str(attribute.type.element_type) == "bf16":
        return _bfloat16_bits(str(attribute).partition("<")[2].partition(">")[0])
    array = np.asarray(memoryview(attribute))
    return np.ascontiguousarray(array[(0,) * array.ndim] if attribute.is_splat and array.size else array).reshape(-1)


def complex_elements(constant: Any, part_bytes: int) -> Any:
    """The elements of an operation's one complex attribute, from its text, since the bindings cannot even return it.

    An infinity or a NaN is printed as its bits.
    """
    text = constant.get_asm(use_local_scope=True, assume_verified=True).partition("dense<")[2].partition(">")[0]
    if text.startswith('"'):
        return np.frombuffer(bytes.fromhex(text[3:-1]), f"c{2 * part_bytes}")
    words, dtype = re.findall(r"[^][(),\s]+", text), f"f{part_bytes}"
    parts = [np.array(int(w, 16), f"u{part_bytes}").view(dtype) if w.startswith("0x") else float(w) for w in words]
    return np.array(parts, dtype).view(f"c{2 * part_bytes}")


def _bfloat16_bits(text: str) -> Any:
    """The bits of a bf16 attribute's elements, from its text, since the bindings give no buffer of this type.

    A long attribute prints as its bytes, and a short one as numbers.
    """
    if text.startswith('"'):
        return np.frombuffer(bytes.fromhex(text[3:-1]), np.uint16)
    words = re.findall(r"[^][,\s]+", text)
    bits = [int(w, 16) if w.startswith("0x") else (int(np.float32(w).view(np.uint32)) + 0x8000) >> 16 for w in words]
    return np.array(bits, np.uint16)
