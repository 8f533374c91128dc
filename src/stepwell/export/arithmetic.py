"""The operations of the arith and math dialects, on whole tensors.

Integers stay signless, which StableHLO reads as signed, except around an operation that reads them as unsigned.
"""

import math
from collections.abc import Callable, Sequence

from torch_mlir import ir

from stepwell.errors import UnsupportedError
from stepwell.export.code import Array, Code, compare, convert, emit, pointwise, reinterpret, tensor_type
from stepwell.ir.loops import expr
from stepwell.ir.loops.expr import Apply, Expr, apply, select
from stepwell.ir.mlir import build

_SAME = {
    **{name: name for name in "atan2 cbrt ceil floor log rsqrt select sqrt tan tanh".split()},
    **dict.fromkeys(("addf", "addi"), "add"),
    **dict.fromkeys(("subf", "subi"), "subtract"),
    **dict.fromkeys(("mulf", "muli"), "multiply"),
    **dict.fromkeys(("divf", "divsi", "divui"), "divide"),
    **dict.fromkeys(("remf", "remsi", "remui"), "remainder"),
    **dict.fromkeys(("maximumf", "maxsi", "maxui"), "maximum"),
    **dict.fromkeys(("minimumf", "minsi", "minui"), "minimum"),
    **dict.fromkeys(("absf", "absi"), "abs"),
    **dict.fromkeys(("powf", "ipowi"), "power"),
    "andi": "and",
    "ori": "or",
    "xori": "xor",
    "negf": "negate",
    "shli": "shift_left",
    "shrsi": "shift_right_arithmetic",
    "shrui": "shift_right_logical",
    "ctlz": "count_leading_zeros",
    "ctpop": "popcnt",
    "cos": "cosine",
    "sin": "sine",
    "exp": "exponential",
    "expm1": "exponential_minus_one",
    "log1p": "log_plus_one",
    "round": "round_nearest_afz",
    "roundeven": "round_nearest_even",
}
_ON_FLAGS = {
    **dict.fromkeys(("andi", "muli", "minui", "maxsi"), "and"),
    **dict.fromkeys(("ori", "maxui", "minsi"), "or"),
    **dict.fromkeys(("xori", "addi", "subi"), "xor"),
}
_CONVERSIONS = "extf truncf extsi extui trunci sitofp uitofp fptosi fptoui index_cast index_castui".split()
_READS_UNSIGNED = "divui remui maxui minui extui uitofp index_castui".split()
_IN_CHLO = "acos acosh asin asinh atan atanh cosh erf erfc sinh".split()
# For each predicate of `arith.cmpf`, the relations of which one must hold; from the eighth on, of which none may.
_FLOAT_RELATIONS = ",eq,gt,ge,lt,le,lt gt,lt ge,lt gt,le,lt,ge,gt,eq,lt ge,".split(",")
_FIRST_UNORDERED = 8


def element_type(type: str) -> str:
    return "i64" if type == "index" else type


def _with_sign_of(magnitude: Expr, sign: Expr) -> Expr:
    bits = apply("arith.bitcast", sign, type=f"i{expr.bit_width(sign.type)}")
    return select(expr.compare("lt", bits, 0), -abs(magnitude), abs(magnitude))


def _floored_quotient(a: Expr, b: Expr) -> Expr:
    rest, quotient = apply("arith.remsi", a, b), apply("arith.divsi", a, b)
    return select(expr.compare("ne", rest, 0) & expr.compare("lt", rest ^ b, 0), quotient - 1, quotient)


def _ignoring_nan(name: str) -> Callable[[Expr, Expr], Expr]:
    return lambda a, b: select(expr.compare("ne", a, a), b, select(expr.compare("ne", b, b), a, apply(name, a, b)))


_EXPANSIONS: dict[str, Callable[..., Expr]] = {
    "arith.floordivsi": _floored_quotient,
    "arith.maxnumf": _ignoring_nan("arith.maximumf"),
    "arith.minnumf": _ignoring_nan("arith.minimumf"),
    "math.copysign": _with_sign_of,
    "math.exp2": lambda x: apply("math.powf", x.like(2), x),
    "math.fma": lambda a, b, c: a * b + c,
    "math.fpowi": lambda x, n: apply("math.powf", x, apply("arith.sitofp", n, type=x.type)),
    "math.log2": lambda x: apply("math.log", x) / math.log(2),
    "math.log10": lambda x: apply("math.log", x) / math.log(10),
    "math.trunc": lambda x: select(expr.compare("lt", x, 0), apply("math.ceil", x), apply("math.floor", x)),
}


def expansion(part: Expr) -> Expr:
    """Rewrite an operation that StableHLO lacks in terms of those that it has. Any other is returned as it is."""
    if not isinstance(part, Apply):
        return part
    first = part.args[0]
    if part.name == "arith.trunci" and part.type == "i1":  # `convert` would test all the bits
        return expr.compare("ne", first & 1, 0)
    if part.name in ("arith.extsi", "arith.sitofp", "arith.index_cast") and first.type == "i1":
        return select(first, expr.const(-1, part.type), 0)
    return _EXPANSIONS[part.name](*part.args) if part.name in _EXPANSIONS else part


def _unsigned(x: Array) -> Array:
    return x if x.type == "i1" else reinterpret(x, f"u{x.type}")


def compute(code: Code, part: Apply, operands: Sequence[Array]) -> Array:
    """Apply an operation to operands of one shape."""
    name, type = part.name.partition(".")[2], element_type(part.type)
    if name == "cmpf":
        return _compare_floats(code, part, *operands)
    if name == "cmpi":
        relation, unsigned = expr.relation_of(part)
        a, b = map(_unsigned, operands) if unsigned else operands
        return compare(relation, b, a) if a.type == "i1" and not unsigned else compare(relation, a, b)  # true is -1
    if type == "i1" and name in _ON_FLAGS:
        return pointwise(_ON_FLAGS[name], *operands)
    if name in _READS_UNSIGNED:
        operands = list(map(_unsigned, operands))
    if name in _CONVERSIONS:
        return reinterpret(convert(operands[0], f"u{type}" if name == "fptoui" and type != "i1" else type), type)
    if name == "bitcast":
        return reinterpret(operands[0], type)
    if name in _SAME:
        return reinterpret(pointwise(_SAME[name], *operands), type)
    if name in _IN_CHLO:
        return _composite(code, f"chlo.{name}", *operands)
    raise UnsupportedError(f"cannot export `{part.name}` as StableHLO")


def _compare_floats(code: Code, part: Apply, a: Array, b: Array) -> Array:
    if relation := expr.relation_of(part)[0]:
        return compare(relation, a, b)
    predicate = int(dict(part.attributes)["predicate"].split()[0])
    holds = code.full(a.shape, 0, "i1")
    for relation in _FLOAT_RELATIONS[predicate].split():
        holds = pointwise("or", holds, compare(relation, a, b))
    return holds if predicate < _FIRST_UNORDERED else pointwise("not", holds)


def _composite(code: Code, name: str, x: Array) -> Array:
    """Emit a call of a function that a consumer may know by name. Upstream's passes fill in its decomposition later."""
    type = tensor_type(x.shape, x.type)
    if (name, str(type)) not in code.decompositions:
        symbol = code.decompositions[name, str(type)] = f"{name}.{len(code.decompositions)}"
        with ir.InsertionPoint(code.module.body):
            func = build.function(symbol, [type], [type], sym_visibility="private")
        with build.block(func.regions[0], [type]) as arguments:
            build.operation("func.return", [build.value(name, arguments, type)])
    decomposition = ir.FlatSymbolRefAttr.get(code.decompositions[name, str(type)])
    version = ir.IntegerAttr.get(build.parse_type("i32"), 1)
    return emit("composite", [x], x.type, x.shape, name=name, decomposition=decomposition, version=version)
