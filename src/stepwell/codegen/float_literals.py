"""Rewrite the float literals that MLIR's LLVM prints in the hexadecimal form that llvmlite's older LLVM reads."""

import re
import struct

import numpy as np

# Exponent bits, fraction bits, and the prefix of a literal. A `float` is written as the `double` that equals it.
_FORMATS = {"half": (5, 10, "0xH"), "bfloat": (8, 7, "0xR"), "float": (8, 23, "0x"), "double": (11, 52, "0x")}
_TOKEN = re.compile(
    r"(?<![\w.%@])(?:(half|bfloat|float|double)\b|f0x[0-9A-F]+|[+-](?:inf|qnan|s?nan\(0x\w+\))|-?\d+\.\d*e[+-]\d+)"
)
_MARKS = ("f0x", "inf", "nan", "e+", "e-")  # each literal has one, and they are far quicker to look for


def as_hexadecimal(text: str) -> str:
    type = "double"

    def rewrite(token: re.Match[str]) -> str:
        nonlocal type  # a literal has the last float type that was named before it in its line
        if token[1]:
            type = token[1]
            return token[0]
        bits = _bits(token[0], type)
        if type == "float":
            bits = _widened(bits)
        return f"{_FORMATS[type][2]}{bits:0{4 if type in ('half', 'bfloat') else 16}X}"

    lines = text.split("\n")
    for number in {number for mark in _MARKS if mark in text for number, line in enumerate(lines) if mark in line}:
        lines[number] = _TOKEN.sub(rewrite, lines[number])
    return "\n".join(lines)


def _bits(literal: str, type: str) -> int:
    exponent, fraction, _ = _FORMATS[type]
    if literal.startswith("f0x"):
        return int(literal[3:], 16)
    if "n" in literal:
        payload = int(literal[literal.index("(") + 1 : -1], 16) if "(" in literal else 0
        quiet = literal[1:].startswith(("qnan", "nan"))
        return int(
            (literal[0] == "-") << (exponent + fraction)
            | (2**exponent - 1) << fraction
            | quiet << (fraction - 1)
            | payload
        )
    width = 4 if type == "bfloat" else (1 + exponent + fraction) // 8
    bits = int(np.array(float(literal), f"f{width}").view(f"u{width}"))
    return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 if type == "bfloat" else bits


def _widened(bits: int) -> int:
    if bits >> 23 & 0xFF == 0xFF:  # by hand, since a conversion would quiet a signalling NaN
        return bits >> 31 << 63 | 0x7FF << 52 | (bits & 0x7FFFFF) << 29
    return int.from_bytes(struct.pack(">d", *struct.unpack(">f", bits.to_bytes(4))))
