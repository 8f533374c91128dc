"""Element types and conversions.

A dtype is MLIR's name for the type, except that an unsigned one, which MLIR stores as "i8" or the like, is "u8".
"""

import math

from stepwell.ir.loops import expr
from stepwell.ir.loops.expr import Expr, Number, apply, bit_width, compare, is_float, select

_BITS = (8, 16, 32, 64)
# Each dtype's name in NumPy, and in a program's signature.
NAMES = {"i1": "bool", "bf16": "bfloat16"} | {f"f{bits}": f"float{bits}" for bits in _BITS[1:]}
NAMES |= {f"i{bits}": f"int{bits}" for bits in _BITS} | {f"u{bits}": f"uint{bits}" for bits in _BITS}
# Each dtype's spelling in the torch dialect's types.
SPELLINGS = {dtype: dtype for dtype in NAMES} | {
    f"{kind}{n}": f"{sign}i{n}" for kind, sign in ("is", "uu") for n in _BITS
}
# The type of each complex one's parts, of which `complex_arrays` makes them.
COMPLEX = {"c32": "f16", "c64": "f32", "c128": "f64"}
NAMES |= {dtype: f"complex{dtype[1:]}" for dtype in COMPLEX}
SPELLINGS |= {dtype: f"complex<{part}>" for dtype, part in COMPLEX.items()}
# These lie one to a byte, and only a front end that knows their formats may compute on them.
SMALL = {f"e{name}": f"float8_e{name}" for name in ("4m3fn", "4m3fnuz", "5m2", "5m2fnuz")}
SMALL |= {"e8m0": "float8_e8m0fnu", "e2m1": "float4_e2m1fn", "e2m3": "float6_e2m3fn", "e3m2": "float6_e3m2fn"}
SMALL |= {name: name for name in ("int4", "uint4", "int2", "uint2")}
NAMES |= SMALL
MANTISSA_BITS = {"f16": 10, "bf16": 7, "f32": 23, "f64": 52}  # those that are stored, without the leading 1


def storage(dtype: str) -> str:
    return "i8" if dtype in SMALL else f"i{dtype[1:]}" if dtype[0] == "u" else COMPLEX.get(dtype, dtype)


def is_unsigned(dtype: str) -> bool:
    return dtype[0] == "u" or dtype == "i1"


def widened(dtype: str) -> str:
    """The type in which values of this type are computed on."""
    return "f32" if dtype in ("f16", "bf16") else dtype


def category(dtype: str) -> int:
    return 2 if is_float(dtype) else int(dtype != "i1")


def promote(a: str, b: str) -> str:
    if category(a) != category(b):
        return max(a, b, key=category)
    if a != b and bit_width(storage(a)) == bit_width(storage(b)):
        return "f32" if is_float(a) else "i16"
    return max(a, b, key=lambda dtype: bit_width(storage(dtype)))


def limits(dtype: str) -> tuple[Number, Number]:
    if is_float(dtype):
        return -math.inf, math.inf
    bits = bit_width(storage(dtype))
    return (0, 2**bits - 1) if is_unsigned(dtype) else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def convert(value: Expr, source: str, target: str) -> Expr:
    if source == target:
        return value
    if "f32" not in (source, target) and (widened(source) != source or widened(target) != target):
        return convert(convert(value, source, "f32"), "f32", target)
    if target == "i1":
        return compare("ne", value, 0)
    new, unsigned = storage(target), is_unsigned(source)
    if is_float(source) and is_float(target):
        return apply("arith.extf" if bit_width(new) > bit_width(source) else "arith.truncf", value, type=new)
    if is_float(target):
        return apply("arith.uitofp" if unsigned else "arith.sitofp", value, type=new)
    if is_float(source):
        # A value out of range would be poison. PyTorch on x86-64 gives the least integer, and then truncates.
        wide = "i64" if target in ("i64", "u8", "u32", "u64") else "i32"
        least = limits(wide)[0]
        whole = select(compare("lt", abs(value), -least), apply("arith.fptosi", value, type=wide), least)
        if target == "u64":
            is_high = compare("ge", value, -least) & compare("lt", value, -2 * least)
            return select(is_high, apply("arith.fptoui", value, type=wide), whole)
        return convert(whole, wide, target)
    if new == value.type:
        return value
    grows = bit_width(new) > bit_width(value.type)
    return apply(("arith.extui" if unsigned else "arith.extsi") if grows else "arith.trunci", value, type=new)


def extremum(kind: str, a: Expr, b: Expr, dtype: str) -> Expr:
    """The "max" or "min" of two values. A NaN wins; PyTorch leaves the sign of a zero open."""
    if is_float(dtype):
        return apply(f"arith.{kind}imumf", a, b, attributes=(("fastmath", "#arith.fastmath<nsz>"),))
    return apply(f"arith.{kind}{'ui' if is_unsigned(dtype) else 'si'}", a, b)


def add(a: Expr, b: Expr) -> Expr:
    return a | b if a.type == "i1" else a + b


def combine(kind: str, a: Expr, b: Expr, dtype: str) -> Expr:
    """One step of a "sum", "prod", "max" or "min"."""
    return add(a, b) if kind == "sum" else a * b if kind == "prod" else extremum(kind, a, b, dtype)


def neutral(kind: str, dtype: str) -> Number:
    least, most = limits(dtype)
    return {"sum": 0, "prod": 1, "max": least, "min": most}[kind]


def is_nan(value: Expr) -> Expr:
    return compare("ne", value, value) if is_float(value.type) else expr.const(0, "i1")
