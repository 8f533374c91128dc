"""Spell a scalar operation in the few that every Vulkan device does alike: on booleans, and on 32 and 64 bits.

A narrower integer is held sign-extended in an i32, and so are the bits of an f16 or a bf16. A shader compiler may
assume that there are no NaNs, so whatever must tell them apart looks at the bits.
"""

import functools
import math
import operator

from stepwell.ir.loops import expr
from stepwell.ir.loops.expr import Apply, Const, Expr, apply, bit_width, compare, select
from stepwell.lowering.emit.math_functions import BIAS, FRACTION_BITS, bits_of, shifted

_UNSIGNED = ("divui", "remui", "ceildivui", "shrui", "uitofp", "extui", "index_castui", "ctlz", "cttz", "ctpop")
_CASTS = ("extsi", "extui", "trunci", "index_cast", "index_castui")
_ORDERED = {
    1: "eq",
    2: "gt",
    3: "ge",
    4: "lt",
    5: "le",
    6: "ne",
}  # `arith.cmpf`'s; seven more are their unordered twins
_ARITHMETIC = ("arith.addf", "arith.subf", "arith.mulf", "arith.divf", "math.fma")
_EXTREMA = {"maxsi": "gt", "minsi": "lt", "maxui": "gt", "minui": "lt"}


def held_type(type: str) -> str:
    return type if type == "i1" or bit_width(type) >= 32 else "i32"


def normalized(x: Expr, type: str) -> Expr:
    """An integer's low bits, in the form in which a value of `type` is held."""
    if type == "i1":
        return compare("ne", x & 1, 0)
    spare = max(0, 32 - bit_width(type))
    return shifted("shrsi", shifted("shli", x, spare), spare) if spare else x


def resized(x: Expr, type: str, is_signed: bool = True) -> Expr:
    if x.type == type:
        return x
    if type == "i32" or not is_signed:
        return apply("arith.trunci" if type == "i32" else "arith.extui", x, type=type)
    # In halves: Mesa gets a signed comparison wrong if it sees that an operand was sign-extended.
    return resized(x, type, False) | shifted("shli", resized(shifted("shrsi", x, 31), type, False), 32)


def spelled(part: Apply, args: list[Expr]) -> Expr:
    """Spell one operation in primitive ones.

    `part` says the operation and its types, none of them `index`. `args` are its operands as they are held.
    """
    name, source = part.name.partition(".")[2], part.args[0].type
    if name == "select" or (source == "i1" and name in ("andi", "ori", "xori")):
        return apply(part.name, *args)
    if name == "bitcast":
        return args[0] if args[0].type == held_type(part.type) else bits_of(args[0])
    if name in ("extf", "truncf"):
        return _converted(args[0], source, part.type)
    if name in ("fptosi", "fptoui"):
        return normalized(apply(part.name, *args, type="i64" if part.type == "i64" else "i32"), part.type)
    if expr.is_float(source):
        return _on_floats(name, part, args)
    args = [select(x, expr.const(-1, "i32"), 0) if source == "i1" else x for x in args]
    if name in _UNSIGNED and bit_width(source) < 32:
        args = [x & (2 ** bit_width(source) - 1) for x in args]
    if name in ("cmpi", "sitofp", "uitofp"):
        return apply(part.name, *args, type=part.type, attributes=part.attributes)
    if name in _CASTS:
        return normalized(resized(args[0], "i64" if part.type == "i64" else "i32", name not in _UNSIGNED), part.type)
    return normalized(_on_integers(name, bit_width(source), *args), part.type)


def _on_integers(name: str, bits: int, a: Expr, *others: Expr) -> Expr:
    if name in _EXTREMA:
        return select(compare(_EXTREMA[name], a, others[0], name.endswith("ui")), a, others[0])
    if name == "absi":
        return select(compare("lt", a, 0), -a, a)
    if name == "remsi":  # drivers disagree on its sign
        return a - apply("arith.divsi", a, others[0]) * others[0]
    if name == "ctlz":
        return bits - _ones(
            functools.reduce(lambda x, n: x | shifted("shrui", x, 1 << n), range(bits.bit_length() - 1), a)
        )
    if name == "cttz":
        return select(compare("eq", a, 0), bits, _ones((a & -a) - 1))
    return _ones(a) if name == "ctpop" else apply(f"arith.{name}", a, *others)


def _ones(x: Expr) -> Expr:
    for step in (1 << n for n in range(bit_width(x.type).bit_length() - 1)):
        mask = (2 ** bit_width(x.type) - 1) // (2**step + 1)
        x = (x & mask) + (shifted("shrui", x, step) & mask)
    return x


def pinned(part: Expr, zero: Expr) -> Expr:
    """Hide float arithmetic behind a zero that is known only at run time, or a driver may regroup it, or fold `x * 0`.

    wgpu drops the decorations that would forbid that. The products that a contraction accumulates are left alone.
    """

    def hidden(x: Expr, name: str = "arith.xori") -> Expr:
        return bits_of(apply(name, bits_of(x), resized(zero, bits_of(x).type, is_signed=False)))

    if not isinstance(part, Apply) or part.name not in _ARITHMETIC:
        return part
    args = [hidden(arg) if isinstance(arg, Const) else arg for arg in part.args]
    if part.name == "math.fma" and tuple(args) == part.args:
        return part
    if part.name in ("arith.subf", "arith.divf"):  # it may be the first operand again
        args[1] = hidden(part.args[1], "arith.ori")
    return hidden(apply(part.name, *args))


def _sign(x: Expr) -> int:
    return 1 << bit_width(x.type) - 1


def _is_nan(x: Expr) -> Expr:
    if isinstance(x, Const):
        return expr.const(math.isnan(x.value), "i1")
    return compare("gt", bits_of(x) & (_sign(x) - 1), (2 * BIAS[x.type] + 1) << FRACTION_BITS[x.type], unsigned=True)


def _with_sign(size: Expr, sign: Expr) -> Expr:
    return bits_of(bits_of(size) & (_sign(size) - 1) | bits_of(sign) & _sign(sign))


def _on_floats(name: str, part: Apply, args: list[Expr]) -> Expr:
    a, b = args[0], args[-1]
    if name == "cmpf":
        unordered, predicate = _is_nan(a) | _is_nan(b), int(dict(part.attributes)["predicate"].split()[0])
        if predicate in (0, 7, 14, 15):
            return {0: expr.const(0, "i1"), 7: ~unordered, 14: unordered, 15: expr.const(1, "i1")}[predicate]
        holds = compare(_ORDERED[predicate % 7], a, b)
        return holds | unordered if predicate > 7 else holds & ~unordered
    if name in ("maximumf", "minimumf", "maxnumf", "minnumf"):
        larger = name.startswith("max")
        tie = bits_of((operator.and_ if larger else operator.or_)(bits_of(a), bits_of(b)))  # of zeros of either sign
        best = select(compare("eq", a, b), tie, select(compare("gt" if larger else "lt", a, b), a, b))
        first, second = (b, a) if name.endswith("numf") else (a, b)
        return select(_is_nan(a), first, select(_is_nan(b), second, best))
    if name == "negf":
        return bits_of(bits_of(a) ^ _sign(a))
    if name in ("absf", "copysign"):
        return _with_sign(a, a.like(0) if name == "absf" else b)
    if name in ("trunc", "round") or (a.type == "f64" and name in ("floor", "ceil", "roundeven")):
        return _rounded(name, a)
    return 1 / apply("math.sqrt", a) if name == "rsqrt" else apply(part.name, *args)


def _whole_part(size: Expr) -> Expr:
    """Round down a float that is not negative.

    An f64 is cut by its bits, since Mesa's software driver leaves one beyond 2**24 as it is when asked to round.
    """
    if size.type == "f32":
        return apply("math.floor", size)
    spare = 1023 + 52 - shifted("shrui", bits_of(size), 52)
    cut = bits_of(shifted("shli", shifted("shrui", bits_of(size), spare & 63), spare & 63))
    return select(compare("gt", spare, 52), 0, select(compare("lt", spare, 0), size, cut))


def _rounded(name: str, x: Expr) -> Expr:
    size = _with_sign(x, x.like(0))
    whole = _whole_part(size)
    is_odd, is_negative = compare("gt", whole * 0.5, _whole_part(whole * 0.5)), compare("lt", bits_of(x), 0)
    goes_up = {
        "trunc": expr.const(0, "i1"),
        "floor": compare("gt", size, whole) & is_negative,
        "ceil": compare("gt", size, whole) & ~is_negative,
        "round": compare("ge", size - whole, 0.5),
        "roundeven": compare("gt", size - whole, 0.5) | (compare("eq", size - whole, 0.5) & is_odd),
    }
    return _with_sign(select(goes_up[name], whole + 1, whole), x)


def _converted(x: Expr, source: str, type: str) -> Expr:
    if source in ("f16", "bf16"):
        x = bits_of(shifted("shli", x, 16)) if source == "bf16" else _from_f16(x)
    wide = "f64" if type == "f64" else "f32"
    if x.type != wide:
        x = apply("arith.extf" if wide == "f64" else "arith.truncf", x, type=wide)
    if type == "bf16":
        rounded = bits_of(x) + 0x7FFF + (shifted("shrui", bits_of(x), 16) & 1)
        return select(_is_nan(x), 0x7FC0, shifted("shrsi", rounded, 16))
    return _to_f16(x) if type == "f16" else x


_REBIAS = (127 - 15) << 23


def _from_f16(x: Expr) -> Expr:
    size = x & 0x7FFF
    normal = shifted("shli", size, 13) + select(compare("ge", size, 0x7C00), x.like(2 * _REBIAS), _REBIAS)
    denormal = bits_of(apply("arith.uitofp", size, type="f32") * 2.0**-24)
    return bits_of(select(compare("lt", size, 0x400), denormal, normal) | x & 1 << 31)


def _to_f16(x: Expr) -> Expr:
    size = bits_of(x) & 0x7FFFFFFF
    normal = shifted("shrui", size + (0xFFF - _REBIAS) + (shifted("shrui", size, 13) & 1), 13)
    denormal = apply("arith.fptoui", apply("math.roundeven", bits_of(size) * 2.0**24), type="i32")
    finite = select(compare("lt", size, _REBIAS + (1 << 23)), denormal, normal)
    beyond = select(_is_nan(x), size.like(0x7E00), 0x7C00)
    return select(compare("lt", size, 0x477FF000), finite, beyond) | shifted("shrsi", bits_of(x), 16) & -0x8000
