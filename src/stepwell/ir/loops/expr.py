"""The body of a structured operation, seen as a graph of scalar expressions.

Expressions are immutable and interned: equal ones are the same object. A type is MLIR's name for it, such as "f32".
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from typing import Any, TypeAlias

from stepwell.ir.loops import poly
from stepwell.ir.loops.poly import Atom, Binding, Shape, Size

Number: TypeAlias = int | float
Attributes: TypeAlias = tuple[tuple[str, str], ...]


def is_float(type: str) -> bool:
    return type[0] in "fb"


@cache
def bit_width(type: str) -> int:
    return 64 if type == "index" else int(type.lstrip("bfi"))


def byte_width(type: str) -> int:
    return max(1, bit_width(type) // 8)


@dataclass(eq=False)
class Tensor:
    """A dense row-major tensor. Any shape with as many elements is a free view of it."""

    type: str
    shape: Shape

    @property
    def count(self) -> Size:
        return poly.product(self.shape)


def bytes_of(tensor: Tensor) -> Size:
    return tensor.count * byte_width(tensor.type)


# A `WeakValueDictionary` would take a tenth of the time of the graph passes.
_alive: dict[tuple[Any, ...], weakref.ref[Any]] = {}


class _Interned(type):
    def __call__(cls, *fields: Any) -> Any:
        key = (cls, *fields)
        if (reference := _alive.get(key)) is None or (expr := reference()) is None:
            expr = super().__call__(*fields)
            _alive[key] = weakref.ref(expr, lambda gone: _alive.get(key) is gone and _alive.pop(key))
        return expr


class Expr(metaclass=_Interned):
    type: str
    args: tuple[Expr, ...]

    @cached_property
    def loops(self) -> frozenset[Atom]:
        """The loop counters that the value depends on."""
        return frozenset().union(*(arg.loops for arg in self.args), *map(poly.loops_in, self.indices))

    @cached_property
    def accumulates(self) -> bool:
        return isinstance(self, Accumulator) or any(arg.accumulates for arg in self.args)

    @property
    def indices(self) -> Shape:
        return ()

    def like(self, value: Expr | Number) -> Expr:
        return value if isinstance(value, Expr) else const(value, self.type)

    def _binary(self, for_floats: str, for_integers: str, other: Expr | Number) -> Expr:
        return apply(f"arith.{for_floats if is_float(self.type) else for_integers}", self, self.like(other))

    def __add__(self, other: Expr | Number) -> Expr:
        return self._binary("addf", "addi", other)

    def __sub__(self, other: Expr | Number) -> Expr:
        return self._binary("subf", "subi", other)

    def __mul__(self, other: Expr | Number) -> Expr:
        return self._binary("mulf", "muli", other)

    def __truediv__(self, other: Expr | Number) -> Expr:
        return apply("arith.divf", self, self.like(other))

    def __and__(self, other: Expr | int) -> Expr:
        return apply("arith.andi", self, self.like(other))

    def __or__(self, other: Expr | int) -> Expr:
        return apply("arith.ori", self, self.like(other))

    def __xor__(self, other: Expr | int) -> Expr:
        return apply("arith.xori", self, self.like(other))

    __radd__ = __add__
    __rmul__ = __mul__

    def __rsub__(self, other: Number) -> Expr:
        return self.like(other) - self

    def __rtruediv__(self, other: Number) -> Expr:
        return self.like(other) / self

    def __neg__(self) -> Expr:
        return apply("arith.negf", self) if is_float(self.type) else 0 - self

    def __invert__(self) -> Expr:
        return self ^ -1

    def __abs__(self) -> Expr:
        return apply("math.absf" if is_float(self.type) else "math.absi", self)


@dataclass(frozen=True, eq=False)
class Const(Expr):
    text: str  # not the number itself, since 0.0 and -0.0 would then be one constant, and NaN not equal itself
    type: str
    args = ()

    @property
    def value(self) -> Number:
        return float(self.text) if is_float(self.type) else int(self.text)


@dataclass(frozen=True, eq=False)
class Index(Expr):
    """A value computed from loop counters and symbols."""

    value: Size
    type = "index"
    args = ()

    @property
    def indices(self) -> Shape:
        return (self.value,)


@dataclass(frozen=True, eq=False)
class Accumulator(Expr):
    """What a reduction has gathered so far for one of its results."""

    number: int
    type: str
    args = ()


@dataclass(frozen=True)
class Padding:
    """Which dimensions a load may run out of, and what it reads there."""

    dims: tuple[int, ...]
    fill: Expr


@dataclass(frozen=True, eq=False)
class Load(Expr):
    """One element of `tensor` viewed as `shape`. `poly.operand(i)` in the index stands for `args[i]`."""

    tensor: Tensor
    shape: Shape
    index: Shape
    padding: Padding | None
    args: tuple[Expr, ...]

    @property
    def type(self) -> str:  # type: ignore[override]
        return self.tensor.type

    @property
    def indices(self) -> Shape:
        return self.index

    @property
    def padded_dims(self) -> tuple[int, ...]:
        return self.padding.dims if self.padding else ()

    @cached_property
    def offset(self) -> Size:
        return poly.linearize(self.index, self.shape)

    def stride(self, counter: Atom) -> Size | None:
        """The distance in memory between iterations of a loop, or None if it is irregular."""
        return None if any(counter in arg.loops for arg in self.args) else poly.coefficient(self.offset, counter)

    def with_padding(self, dims: Iterable[int], fill: Expr | None = None) -> Load:
        dims = tuple(sorted(dims))
        fill = fill or (self.padding.fill if self.padding else const(0, self.type))
        return Load(self.tensor, self.shape, self.index, Padding(dims, fill) if dims else None, self.args)


@dataclass(frozen=True, eq=False)
class Apply(Expr):
    """An elementwise operation of the arith or math dialect."""

    name: str
    type: str
    args: tuple[Expr, ...]
    attributes: Attributes


def is_op(value: Expr, *names: str) -> bool:
    """Whether an expression is an operation with one of the given names, such as "arith.addf"."""
    return isinstance(value, Apply) and value.name in names


def const(value: Number, type: str) -> Expr:
    return Const(repr(float(value)), type) if is_float(type) else _integer(int(value), type)


@lru_cache(maxsize=1024)
def _integer(value: int, type: str) -> Expr:
    if type == "index":
        return Index(value)
    half = 1 << (bit_width(type) - 1)
    return Const(str(value & 1 if type == "i1" else (value + half) % (2 * half) - half), type)


def word(size: Size) -> Expr:
    """A size or an index as an i64."""
    return const(size, "i64") if isinstance(size, int) else apply("arith.index_cast", Index(size), type="i64")


def load(tensor: Tensor, shape: Sequence[Size], index: Sequence[Size | Expr]) -> Load:
    """A load whose index may hold expressions of type `index`."""
    args: list[Expr] = []
    positions = []
    for position in index:
        if isinstance(position, Index):
            position = position.value
        elif isinstance(position, Expr):
            args.append(position)
            position = poly.operand(len(args) - 1).poly
        positions.append(position)
    return Load(tensor, tuple(shape), tuple(positions), None, tuple(args))


INDEX_ARITHMETIC: dict[str, Callable[[Size, Size], Size]] = {
    "arith.addi": lambda a, b: a + b,
    "arith.subi": lambda a, b: a - b,
    "arith.muli": lambda a, b: a * b,
    "arith.divui": poly.OPERATIONS["floordiv"],
    "arith.floordivsi": poly.OPERATIONS["floordiv"],
    "arith.remui": poly.OPERATIONS["mod"],
    "arith.minsi": poly.minimum,
    "arith.maxsi": poly.maximum,
}


def apply(name: str, *args: Expr, type: str | None = None, attributes: Attributes = ()) -> Expr:
    """Build an operation, of its last operand's type by default, or something simpler that is exactly equal."""
    first, last = args[0], args[-1]
    if name == "arith.select":
        if isinstance(first, Const) or args[1] is last:
            return last if first is const(0, "i1") else args[1]
    elif isinstance(first, Index) and isinstance(last, Index) and name in INDEX_ARITHMETIC:
        return Index(INDEX_ARITHMETIC[name](first.value, last.value))
    elif name in ("arith.andi", "arith.ori") and last.type == "i1":
        for fixed, other in (args, args[::-1]):
            if isinstance(fixed, Const):
                return other if fixed.value == (name == "arith.andi") else fixed
    elif name in ("arith.mulf", "arith.muli", "arith.divf") and isinstance(last, Const) and last.value == 1:
        return first
    return Apply(name, type or last.type, args, attributes)


def as_float(value: Expr, type: str = "f32") -> Expr:
    """A float or a signed integer as a float of some type. Between two types of 16 bits it goes by way of f32."""
    if value.type == type:
        return value
    if not is_float(value.type):
        return apply("arith.sitofp", value, type=type)
    if bit_width(value.type) == bit_width(type):
        return as_float(as_float(value), type)
    return apply("arith.extf" if bit_width(value.type) < bit_width(type) else "arith.truncf", value, type=type)


_FLOAT_PREDICATES = {"eq": 1, "gt": 2, "ge": 3, "lt": 4, "le": 5, "ne": 13}
_INTEGER_PREDICATES = {"eq": 0, "ne": 1, "lt": 2, "le": 3, "gt": 4, "ge": 5}
_UNSIGNED_OFFSET = 4
SIGNED_LESS: Attributes = (("predicate", f"{_INTEGER_PREDICATES['lt']} : i64"),)


def compare(relation: str, a: Expr, b: Expr | Number, unsigned: bool = False) -> Expr:
    """Compare as IEEE 754 does: with a NaN, only "ne" holds."""
    if is_float(a.type):
        name, predicate = "arith.cmpf", _FLOAT_PREDICATES[relation]
    else:
        name = "arith.cmpi"
        predicate = _INTEGER_PREDICATES[relation] + _UNSIGNED_OFFSET * (unsigned and relation not in ("eq", "ne"))
    return apply(name, a, a.like(b), type="i1", attributes=(("predicate", f"{predicate} : i64"),))


def relation_of(comparison: Apply) -> tuple[str, bool]:
    """What `compare` was given: the relation, and whether it is unsigned. The relation is empty for any other test."""
    predicate = int(dict(comparison.attributes)["predicate"].split()[0])
    unsigned = comparison.name == "arith.cmpi" and predicate > _INTEGER_PREDICATES["ge"]
    predicates = _INTEGER_PREDICATES if comparison.name == "arith.cmpi" else _FLOAT_PREDICATES
    return next((name for name, n in predicates.items() if n == predicate - _UNSIGNED_OFFSET * unsigned), ""), unsigned


def select(condition: Expr, chosen: Expr | Number, other: Expr | Number) -> Expr:
    typed = chosen if isinstance(chosen, Expr) else other
    assert isinstance(typed, Expr)
    return apply("arith.select", condition, typed.like(chosen), typed.like(other))


def before(a: Size, b: Size) -> Expr:
    """`a < b` for indices, in the form at which loops can be split."""
    if (holds := poly.at_most(a + 1, b)) or poly.at_most(b, a):
        return const(holds, "i1")
    return compare("lt", Index(a), Index(b))


def equal(a: Size, b: Size) -> Expr:
    return before(a, b + 1) & before(b, a + 1)


def in_bounds(index: Size, size: Size) -> Expr:
    return before(-1, index) & before(index, size)


def walk(roots: Iterable[Expr]) -> list[Expr]:
    """Every expression under `roots` once, operands first."""
    seen: dict[Expr, None] = {}
    stack: list[tuple[Any, Iterator[Expr]]] = [(None, iter(roots))]
    while stack:
        for expr in stack[-1][1]:
            if expr not in seen:
                if expr.args:
                    stack.append((expr, iter(expr.args)))
                    break
                seen[expr] = None
        else:
            seen[stack.pop()[0]] = None
    seen.popitem()  # the parent of the roots
    return list(seen)


def loads(roots: Iterable[Expr]) -> list[Load]:
    return [expr for expr in walk(roots) if isinstance(expr, Load)]


def rewrite(roots: Sequence[Expr], rule: Callable[[Expr], Expr]) -> tuple[Expr, ...]:
    """Apply `rule` to every expression, operands first."""
    done: dict[Expr, Expr] = {}
    for expr in walk(roots):
        args = expr.args and tuple(map(done.__getitem__, expr.args))
        rebuilt = expr
        if args != expr.args and isinstance(expr, Apply):
            rebuilt = apply(expr.name, *args, type=expr.type, attributes=expr.attributes)
            if rebuilt in args:
                done[expr] = rebuilt
                continue
        elif args != expr.args and isinstance(expr, Load):
            rebuilt = Load(expr.tensor, expr.shape, expr.index, expr.padding, args)
        done[expr] = rule(rebuilt)
    return tuple(done[root] for root in roots)


def replace(roots: Sequence[Expr], replacements: Mapping[Any, Expr]) -> tuple[Expr, ...]:
    return rewrite(roots, lambda expr: replacements.get(expr, expr))


def substitute(roots: Sequence[Expr], binding: Binding) -> tuple[Expr, ...]:
    """Replace loop counters or symbols in some expressions."""

    def rule(expr: Expr) -> Expr:
        if isinstance(expr, Index):
            return Index(poly.substitute(expr.value, binding))
        if isinstance(expr, Load):
            shape = tuple([size if isinstance(size, int) else poly.substitute(size, binding) for size in expr.shape])
            index = tuple([poly.substitute(position, binding) for position in expr.index])
            return Load(expr.tensor, shape, index, expr.padding, expr.args)
        return expr

    return rewrite(roots, rule)
