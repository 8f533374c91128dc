"""The table of lowerings, and the operation that each is given.

A tensor is an `Array` of a signless dtype and a scalar is an `Expr`. An `index` is an i64 like any other, so that
one set of rules finds the sizes among both.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeAlias

from torch_mlir import ir

from stepwell.errors import InputError
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Apply, Const, Expr, Index, Tensor, apply, compare, select
from stepwell.ir.loops.poly import Shape, Size
from stepwell.ir.mlir import build
from stepwell.to_linalg.builder import constants, dtypes
from stepwell.to_linalg.builder.op import Array, Op, Position, scalar

Item: TypeAlias = Array | Expr
Lowering: TypeAlias = Callable[..., Item | Sequence[Item]]  # called with a `Node`, then the operands

LOWERINGS: dict[str, Lowering] = {}
TRUE, FALSE = expr.const(1, "i1"), expr.const(0, "i1")


def lowers(*names: str) -> Callable[[Lowering], Lowering]:
    def register(lowering: Lowering) -> Lowering:
        LOWERINGS.update(dict.fromkeys(names, lowering))
        return lowering

    return register


def dtype_of(type: Any) -> str | None:
    """The dtype of a scalar type or of a ranked tensor's elements, or None if it is not supported."""
    name = str(type.element_type if isinstance(type, ir.RankedTensorType) else type)
    name = "i64" if name == "index" else name.replace("si", "i").replace("ui", "u")
    return name if name in dtypes.NAMES else None


def as_size(value: Size | Expr) -> Size | None:
    """An i64 as a polynomial of symbols and loop counters, if it is one."""
    if not isinstance(value, Expr):
        return value
    if isinstance(value, Const) and value.type == "i64":
        return int(value.value)
    is_cast = isinstance(value, Apply) and value.name == "arith.index_cast"
    return value.args[0].value if is_cast and isinstance(value.args[0], Index) else None


@dataclass
class Facts:
    """What the conversion of one function has found so far."""

    splats: dict[Tensor, Expr] = field(default_factory=dict)
    equalities: dict[Expr, tuple[Size, Size]] = field(default_factory=dict)  # conditions that compare two sizes
    equal: list[tuple[Size, Size]] = field(default_factory=list)  # sizes that every call must have equal


@dataclass(frozen=True)
class Node(Op):
    source: Any  # the operation in the file
    facts: Facts
    convert: Callable[[Node, Any, Sequence[Item]], list[Item]]
    loops: Shape | None = None  # of the structured operation that this is in the body of
    skipped: Expr = FALSE  # in a body: where a branch around this is not taken

    def run(self, block: Any, *arguments: Item) -> list[Item]:
        """Convert a block, and return the operands of its terminator."""
        return self.convert(self, block, arguments)

    def block(self, number: int = 0) -> Any:
        return self.source.regions[number].blocks[0]

    def over(self, loops: Sequence[Size]) -> Self:
        return replace(self, loops=tuple(loops))

    def attribute(self, name: str) -> Any:
        return self.source.attributes[name]

    def type_of(self, value: Any) -> str:
        dtype = dtype_of(value.type)
        if dtype is None:
            raise self.unsupported(f"has the type {value.type}, which is not supported")
        return dtypes.storage(dtype)

    def splat(self, shape: Sequence[Size], value: Expr) -> Array:
        result = self.map(shape, lambda _: value)
        self.facts.splats[result.tensor] = value
        return result

    def read(self, x: Array, index: Position) -> Expr:
        """Read an element. The index is checked in the call unless it is provably in range."""
        places = [self.within(position, size) for position, size in zip(index, x.shape)]
        return self.facts.splats.get(x.tensor) or (expr.const(0, x.dtype) if 0 in x.shape else x.at(places))

    def folded(self, value: Expr) -> Expr:
        """Replace a scalar by a constant or a size if it provably equals one."""
        if value.loops or value.accumulates or isinstance(value, Const) or as_size(value) is not None:
            return value
        (known,) = constants.folded(self, [value])
        return value if isinstance(known, poly.Poly) and value.type != "i64" else scalar(known, value.type)

    def size(self, value: Size | Expr) -> Size:
        """Turn a scalar into a size, which is measured at run time if it depends on data."""
        if isinstance(value, Expr) and as_size(value) is None:
            return constants.resolve(self, [value])[0]
        return as_size(value) or 0

    def mixed(self, name: str, dynamic: Any) -> list[Size | Expr]:
        """The numbers in an attribute, with the next of some operands for each that it leaves open."""
        items = [self.folded(next(dynamic)) if n == build.DYNAMIC else n for n in self.attribute(name)]
        return [item if (size := as_size(item)) is None else size for item in items]

    def same(self, a: Size, b: Size) -> Size:
        """Require two sizes to be equal, and return the simpler."""
        if a == b:
            return a
        if not self.scope.is_nested:
            if isinstance(a - b, int):
                raise InputError(f"{self.where} needs two sizes to be equal, which are {a} and {b}")
            self.facts.equal.append((a, b))
        self.require(expr.equal(a, b))
        return b if isinstance(b, int) else a

    def ensure(self, condition: Expr, error: str, message: str) -> None:
        """Fail the call unless a condition holds wherever this operation runs."""
        condition |= self.skipped
        if condition is TRUE:
            return
        if condition.accumulates:
            raise self.unsupported("needs a check of a value that depends on the running total of a reduction")
        loops = enumerate(self.loops or ())
        sizes = [size if poly.loop(number) in condition.loops else poly.minimum(size, 1) for number, size in loops]
        self.check(sizes, lambda _: condition, error, message)

    def within(self, position: Size | Expr, size: Size) -> Size | Expr:
        """Check a position in a dimension. What is returned is in range even if the check fails."""
        index, loops = as_size(position), self.loops or ()
        if index is not None:
            if poly.stays_within(index, size, loops) or _is_within(index, size, loops):
                return index
            if self.skipped is FALSE and (bounds := poly.extent(index, loops)):
                fits = expr.before(poly.product(loops), 1) | (expr.before(-1, bounds[0]) & expr.before(bounds[1], size))
                if fits is not FALSE:
                    self.require(fits)
                    return index
        value = scalar(position, "i64")
        valid = compare("lt", value, scalar(size, "i64"), unsigned=True)
        self.ensure(valid, "IndexError", "an index is out of range")
        if self.skipped is not FALSE and size != 0:  # the load runs in either branch
            self.require(expr.before(poly.product(loops), 1) | expr.before(0, size))
        return apply("arith.index_cast", select(valid, value, 0), type="index")


def _is_within(index: Size, size: Size, loops: Shape) -> bool:
    """Whether numeric bounds, which also see through quotients and extrema, show that an index is in range."""
    bounded = [poly.symbol(-1 - n, 0, max(poly.interval(count)[1] - 1, 0)).poly for n, count in enumerate(loops)]
    index = poly.substitute(index, poly.bind_loops(bounded))
    return poly.at_most(0, index) and poly.at_most(index + 1, size)
