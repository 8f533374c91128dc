"""Sizes and indices: integers, or polynomials over symbols, loop counters and quotients of those.

A polynomial is kept in one canonical form, so `==` proves two sizes equal. Whatever is constant is a plain `int`.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, cached_property, lru_cache, reduce
from typing import Any, TypeAlias

# Passes ask the same few questions about the same sizes over and over.
_remembered = lru_cache(maxsize=4096)


class Atom(str):
    """A variable, or an operation that is not a sum or a product. Its text is its identity."""

    kind: str
    number: int = 0
    args: tuple[Size, ...] = ()
    low: float = 0
    high: float = math.inf
    payload: Any = None

    @staticmethod
    def make(text: str, kind: str, **fields: Any) -> Atom:
        atom = Atom(text)
        atom.__dict__.update(fields, kind=kind)
        return atom

    @cached_property
    def poly(self) -> Poly:
        return Poly({(self,): 1})


Monomial: TypeAlias = tuple[Atom, ...]


class Poly:
    """A sum of integer multiples of products of atoms, at least one of which is not constant."""

    __slots__ = ("_hash", "_interval", "_variables", "terms")

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms
        self._hash: int | None = None
        self._interval: tuple[float, float] | None = None
        self._variables: frozenset[Atom] | None = None

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash(frozenset(self.terms.items()))
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Poly) and self.terms == other.terms

    def __repr__(self) -> str:
        return " + ".join(
            "*".join([str(factor)] * (factor != 1 or not monomial) + list(monomial))
            for monomial, factor in sorted(self.terms.items(), reverse=True)
        )

    def __add__(self, other: Size) -> Size:
        return self._plus(other, 1)

    def _plus(self, other: Size, sign: int) -> Size:
        if other == 0:
            return self
        result = self.terms.copy()
        for monomial, factor in terms(other).items():
            if total := result.get(monomial, 0) + sign * factor:
                result[monomial] = total
            else:
                del result[monomial]
        return Poly(result) if any(result) else result.get((), 0)

    def __mul__(self, other: Size) -> Size:
        if isinstance(other, int):
            return self if other == 1 else other and Poly({m: factor * other for m, factor in self.terms.items()})
        result: dict[Monomial, int] = {}
        for left, a in self.terms.items():
            for right, b in other.terms.items():
                monomial = tuple(sorted(left + right))
                result[monomial] = result.get(monomial, 0) + a * b
        return from_terms(result)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self._plus(other, -1)

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return divide(self, other)[0]

    def __rfloordiv__(self, other: Size) -> Size:
        return divide(other, self)[0]

    def __mod__(self, other: Size) -> Size:
        return divide(self, other)[1]

    def __rmod__(self, other: Size) -> Size:
        return divide(other, self)[1]


Size: TypeAlias = int | Poly
Shape: TypeAlias = tuple[Size, ...]
Binding: TypeAlias = Mapping[Atom, Size]


def symbol(number: int, low: float = 0, high: float = math.inf) -> Atom:
    """A size that is known only at run time, within inclusive bounds."""
    return Atom.make(f"s{number}[{low},{high}]", "symbol", number=number, low=low, high=high)


@cache
def loop(number: int) -> Atom:
    """The counter of one loop of a structured operation."""
    return Atom.make(f"d{number:02}", "loop", number=number)


@cache
def operand(number: int) -> Atom:
    """An index that is computed from data: an argument of the load that uses it."""
    return Atom.make(f"x{number}", "operand", number=number, low=-math.inf)


_serial = itertools.count()


def bounded_variable(low: float = 0, high: float = math.inf, payload: Any = None) -> Atom:
    """A new variable, unequal to any other. Its `payload` is the IR's value, if it stands for one."""
    return Atom.make(f"v{next(_serial):012}", "value", payload=payload, low=low, high=high)


def counters(count: int, start: int = 0) -> Shape:
    return tuple(loop(start + number).poly for number in range(count))


def bind_loops(values: Iterable[Size]) -> dict[Atom, Size]:
    return {loop(number): value for number, value in enumerate(values)}


def terms(size: Size) -> dict[Monomial, int]:
    return size.terms if isinstance(size, Poly) else {(): size} if size else {}


def from_terms(parts: dict[Monomial, int]) -> Size:
    """The size with some terms. It may keep the given dictionary."""
    if not all(parts.values()):
        parts = {monomial: factor for monomial, factor in parts.items() if factor}
    return Poly(parts) if any(parts) else parts.get((), 0)


def as_atom(size: Size) -> Atom | None:
    """The atom that `size` consists of, or None if it is anything more than one atom."""
    if isinstance(size, Poly) and len(size.terms) == 1:
        ((monomial, factor),) = size.terms.items()
        if factor == 1 and len(monomial) == 1:
            return monomial[0]
    return None


def variables(size: Size) -> frozenset[Atom]:
    """The variables that `size` depends on, also inside quotients and extrema."""
    if isinstance(size, int):
        return frozenset()
    if size._variables is None:
        size._variables = frozenset(v for monomial in size.terms for atom in monomial for v in _leaves(atom))
    return size._variables


def _leaves(atom: Atom) -> Iterable[Atom]:
    return variables(atom.args[0]) | variables(atom.args[1]) if atom.args else (atom,)


def loops_in(size: Size) -> frozenset[Atom]:
    return frozenset(atom for atom in variables(size) if atom.kind == "loop")


@_remembered
def split_constant(index: Size) -> tuple[Size, Size]:
    """Separate the part of an index that is the same in every iteration from the part that moves."""
    if isinstance(index, int):
        return index, 0
    fixed = from_terms({m: f for m, f in index.terms.items() if all(v.kind == "symbol" for a in m for v in _leaves(a))})
    return fixed, index - fixed


def substitute(size: Size, binding: Binding) -> Size:
    """Replace the atoms of a size that `binding` has, all at once."""
    if isinstance(size, int):
        return size
    if (only := as_atom(size)) and (only in binding or not only.args):
        return binding.get(only, size)
    result: dict[Monomial, int] = {}
    for monomial, factor in size.terms.items():
        term: Size = 1
        for atom in monomial:
            if atom in binding:
                value = binding[atom]
            elif atom.args:
                value = OPERATIONS[atom.kind](*(substitute(arg, binding) for arg in atom.args))
            else:
                value = atom.poly
            term = value if term == 1 else term * value
        for key, part in terms(term).items():
            result[key] = result.get(key, 0) + part * factor
    return from_terms(result)


@_remembered
def coefficient(size: Size, atom: Atom) -> Size | None:
    """How much `size` grows when `atom` grows by one, or None if that is not the same everywhere."""
    if atom not in variables(size):
        return 0
    result = {}
    for monomial, factor in terms(size).items():
        rest = _without(monomial, (atom,))
        if any(atom in _leaves(other) for other in (monomial if rest is None else rest)):
            return None
        if rest is not None:
            result[rest] = factor
    return from_terms(result)


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    rest = list(monomial)
    for atom in factors:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


@_remembered
def split_multiple(size: Size, divisor: Size) -> tuple[Size, Size]:
    """Return `(whole, rest)` with `size == whole * divisor + rest`, by long division. `rest` may be of any size."""
    if divisor == 0:
        return 0, size
    if isinstance(size, int) and isinstance(divisor, int):
        return divmod(size, divisor)
    lead = max(terms(divisor), key=lambda monomial: (len(monomial), monomial))
    scale = terms(divisor)[lead]
    whole: Size = 0
    while True:
        step = {
            rest: factor // scale
            for monomial, factor in terms(size).items()
            if (rest := _without(monomial, lead)) is not None and (factor % scale == 0 or not monomial)
        }
        if (part := from_terms(step)) == 0:
            return whole, size
        whole, size = whole + part, size - part * divisor


def exact_quotient(size: Size, divisor: Size) -> Size | None:
    whole, rest = split_multiple(size, divisor)
    return whole if rest == 0 and divisor != 0 else None


def common_factor(sizes: Iterable[Size]) -> Size:
    """The largest product of a number and atoms that divides every term of some sizes."""
    parts = [part for size in sizes for part in terms(size).items()] or [((), 1)]
    atoms = reduce(operator.and_, (Counter(monomial) for monomial, _ in parts))
    return from_terms({tuple(sorted(atoms.elements())): math.gcd(*(factor for _, factor in parts))})


@_remembered
def divide(size: Size, divisor: Size) -> tuple[Size, Size]:
    """Floor division and its remainder, by a divisor that is not negative."""
    whole, rest = split_multiple(size, divisor)
    if divisor == 0 or rest == 0 or (at_most(0, rest) and at_most(rest + 1, divisor)):
        return whole, rest
    if isinstance(divisor, int):
        moving = {monomial: factor for monomial, factor in terms(rest).items() if monomial}
        if (common := math.gcd(divisor, *moving.values())) > 1:
            carry, left = divmod(terms(rest).get((), 0), common)
            quotient, remainder = divide(
                from_terms({m: f // common for m, f in moving.items()}) + carry, divisor // common
            )
            return whole + quotient, remainder * common + left
    (low, high), (least, most) = interval(rest), interval(divisor)
    least = max(least, 1)
    floor = low // most if low >= 0 and most < math.inf else min(low, 0)
    ceiling = high // least if 0 <= high < math.inf else max(high, 0)
    return whole + _compound("floordiv", rest, divisor, floor, ceiling), _compound(
        "mod", rest, divisor, 0, max(most - 1, 0)
    )


def recombined(size: Size) -> Size:
    """Put back together each quotient and remainder that add up to their dividend, as a flat offset's parts do."""
    parts = terms(size)
    for monomial, factor in parts.items():
        if len(monomial) == 1 and (atom := monomial[0]).kind == "mod" and isinstance(atom.args[1], int):
            dividend, divisor = atom.args
            quotient = as_atom(dividend // divisor)
            if quotient and parts.get((quotient,)) == factor * divisor:
                return recombined(size + (dividend - atom.poly - quotient.poly * divisor) * factor)
    return size


def ceil_div(size: Size, divisor: Size) -> Size:
    return divide(size + divisor - 1, divisor)[0]


@_remembered
def minimum(a: Size, b: Size) -> Size:
    if at_most(a, b):
        return a
    return b if at_most(b, a) else _compound("min", *sorted((a, b), key=repr), *map(min, interval(a), interval(b)))


@_remembered
def maximum(a: Size, b: Size) -> Size:
    if at_most(b, a):
        return a
    return b if at_most(a, b) else _compound("max", *sorted((a, b), key=repr), *map(max, interval(a), interval(b)))


def _compound(kind: str, *fields: Any) -> Poly:
    a, b, low, high = fields
    return Atom.make(f"{kind}({a}, {b})", kind, args=(a, b), low=low, high=high).poly


OPERATIONS: dict[str, Callable[[Size, Size], Size]] = {
    "floordiv": lambda a, b: divide(a, b)[0],
    "mod": lambda a, b: divide(a, b)[1],
    "min": minimum,
    "max": maximum,
}


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def strides(shape: Sequence[Size]) -> Shape:
    result: list[Size] = [1]
    for size in reversed(shape[1:]):
        result.append(result[-1] * size)
    return tuple(reversed(result))[: len(shape)]


def linearize(index: Sequence[Size], shape: Sequence[Size]) -> Size:
    offset: Size = 0
    for position, size in zip(index, shape):
        offset = offset * size + position
    return offset


def delinearize(offset: Size, shape: Sequence[Size]) -> Shape:
    index = []
    for size in reversed(shape[1:]):
        offset, position = divide(offset, size)
        index.append(position)
    return (offset, *reversed(index))[: len(shape)]


def interval(size: Size) -> tuple[float, float]:
    """The lowest and the highest value that a size may have, which may be infinite."""
    if isinstance(size, int):
        return size, size
    if size._interval:
        return size._interval
    low: float = 0
    high: float = 0
    for monomial, factor in size.terms.items():
        least: float = factor
        most: float = factor
        for atom in monomial:
            corners = [a * b if a and b else 0 for a in (least, most) for b in (atom.low, atom.high)]
            least, most = min(corners), max(corners)
        low, high = low + least, high + most
    size._interval = low, high
    return low, high


@_remembered
def at_most(a: Size, b: Size) -> bool:
    """Whether `a <= b` is certain."""
    return _never_negative(b - a, depth=3)


def _never_negative(size: Size, depth: int) -> bool:
    if isinstance(size, int):
        return size >= 0
    low, high = interval(size)
    if low >= 0 or high < 0 or depth == 0:
        return low >= 0
    for monomial, factor in size.terms.items():
        if len(monomial) != 1 or not monomial[0].args:
            continue
        atom = monomial[0]
        rest, (a, b) = size - atom.poly * factor, atom.args
        if atom.kind in ("min", "max"):
            needs = any if (atom.kind == "max") == (factor > 0) else all
            if needs(_never_negative(rest + arg * factor, depth - 1) for arg in (a, b)):
                return True
        elif atom.kind == "floordiv" and isinstance(b, int):
            scaled = rest * b + (a - b + 1 if factor > 0 else a) * factor
            if _never_negative(scaled, depth - 1):
                return True
    return False


def extent(index: Size, sizes: Sequence[Size]) -> tuple[Size, Size] | None:
    """Inclusive bounds of an index over loops of the given sizes, or None if it is not linear in them."""
    return _extent(index, tuple(sizes))


@_remembered
def _extent(index: Size, sizes: Shape) -> tuple[Size, Size] | None:
    low = high = split_constant(index)[0]
    for atom in variables(index):
        if atom.kind == "symbol":
            continue
        step = coefficient(index, atom)
        if atom.kind != "loop" or step is None or split_constant(step)[1] != 0:
            return None
        if at_most(0, step):
            high = high + step * (sizes[atom.number] - 1)
        elif at_most(step, 0):
            low = low + step * (sizes[atom.number] - 1)
        else:
            return None
    return low, high


def stays_within(index: Size, limit: Size, sizes: Sequence[Size]) -> bool:
    """Whether `0 <= index < limit` in every iteration."""
    bounds = extent(index, sizes)
    return bounds is not None and at_most(0, bounds[0]) and at_most(bounds[1] + 1, limit)


TYPICAL_SIZE = 96  # what heuristics assume of an open dimension: more than a few tiles, less than a cache


def estimate(size: Size) -> int:
    """A typical value of a size, for choices that affect speed alone."""
    if isinstance(size, int):
        return size
    guess = substitute(size, {atom: int(min(max(TYPICAL_SIZE, atom.low), atom.high)) for atom in variables(size)})
    assert isinstance(guess, int)
    return guess
