"""What a lowering works with: arrays, and the operator being lowered."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeAlias

from stepwell.errors import CompileError, InvalidModelError, UnsupportedError
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Accumulator, Expr, Index, Tensor, apply, is_float
from stepwell.ir.loops.function import CHECK, REGION, Function, Generic, Opaque, View, elementwise
from stepwell.ir.loops.poly import Atom, Poly, Shape, Size
from stepwell.ir.mlir.context import without_folders
from stepwell.to_linalg.builder import dtypes
from stepwell.to_linalg.builder.evaluate import Evaluator

Position: TypeAlias = Sequence[Size | Expr]
Scalar: TypeAlias = bool | int | float | Poly | Expr  # an `Expr` is a number computed from sizes or data


def _never_equal(a: Size, b: Size) -> bool:
    return isinstance(a - b, int) and a != b


@dataclass(frozen=True)
class Array:
    tensor: Tensor
    shape: Shape
    dtype: str

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def view(self) -> View:
        return View(self.tensor, self.shape)

    def reshape(self, shape: Sequence[Size]) -> Array:
        return Array(self.tensor, tuple(shape), self.dtype)

    def axis(self, dim: int) -> int:
        return dim % max(self.rank, 1)

    def at(self, index: Position, dtype: str | None = None) -> Expr:
        return dtypes.convert(self.view.at(index), self.dtype, dtype or self.dtype)

    def padded(
        self, index: Sequence[Size], dims: Sequence[int], fill: expr.Number = 0, dtype: str | None = None
    ) -> Expr:
        """An element, or `fill` where the index leaves one of `dims`."""
        load = self.view.at(index).with_padding(dims, expr.const(fill, self.tensor.type))
        return dtypes.convert(load, self.dtype, dtype or self.dtype)


Operand: TypeAlias = Array | Scalar


def dtype_of(operand: Operand) -> str:
    if isinstance(operand, Array):
        return operand.dtype
    if isinstance(operand, Expr):
        return operand.type
    return "i1" if isinstance(operand, bool) else "f64" if isinstance(operand, float) else "i64"


def _is_broadcast(size: Size) -> bool:
    """Whether a size is 1, or is an expression that cannot be more, which tracing takes for 1."""
    return size == 1 if isinstance(size, int) else poly.at_most(size, 1)


def element(operand: Operand, index: Position, dtype: str) -> Expr:
    """The element of an operand that is broadcast to an index, as `dtype`."""
    if isinstance(operand, Array):
        trailing = index[len(index) - operand.rank :]
        return operand.at([0 if _is_broadcast(size) else i for size, i in zip(operand.shape, trailing)], dtype)
    if isinstance(operand, Poly):
        operand = apply("arith.index_cast", Index(operand), type="i64")
    if isinstance(operand, Expr):
        return dtypes.convert(operand, operand.type, dtype)
    return expr.const(bool(operand) if dtype == "i1" else operand, dtypes.storage(dtype))


def scalar(value: Operand, dtype: str) -> Expr:
    return element(value, (), dtype)


def word(value: Operand) -> Expr:
    return scalar(value, "i64")


def as_index(value: Expr) -> Expr:
    """An integer that was computed from data, in the type that a load takes for a position."""
    return apply("arith.index_cast", value, type="index")


def with_item(items: Sequence[Any], position: int, item: Any) -> tuple[Any, ...]:
    return (*items[:position], item, *items[position + 1 :])


MOST_ELEMENTS = 2.0**50  # more than any memory holds, and few enough that no offset overflows
MOST_BYTES = 2**38  # in one tensor, at its smallest: 256 GiB
TOO_LARGE = f"makes a tensor of more than {MOST_BYTES >> 30} GiB, which is the limit"


@dataclass
class Scope:
    """A function that is being built, or one of its branches or loop bodies."""

    function: Function
    measured: dict[Atom, bool] = field(default_factory=dict)  # the symbols that depend on data: is each known yet?
    evaluator: Evaluator = field(default_factory=Evaluator)
    constants: dict[Tensor, Any] = field(default_factory=dict)  # the elements of those that become weights
    is_nested: bool = False
    # Conditions on the symbols, and the operator that needs each.
    requirements: dict[Expr, str] = field(default_factory=dict)
    start: int = 0  # the first operation after the last measurement of symbols, which is where they are checked
    random_key: Tensor = field(default_factory=lambda: Tensor("i64", ()))  # an input, if anything reads it
    random_operators: int = 0  # how many of PyTorch's have drawn from it. None of them is in a nested scope.

    def nested(self, inputs: list[Tensor]) -> Scope:
        return replace(
            self, function=Function(REGION, self.function.symbols, inputs), is_nested=True, requirements={}, start=0
        )

    def check_requirements(self) -> None:
        nodes = self.function.nodes
        work, nodes[self.start :] = nodes[self.start :], []
        error, message = (
            ("IndexError", "a size or position that was computed from data is out of range")
            if any(self.measured.values())
            else ("InputError", "a size does not fit the model")
        )
        by_operator: dict[str, Expr] = {}
        for condition, where in self.requirements.items():
            by_operator[where] = by_operator.get(where, expr.const(1, "i1")) & condition
        for where, condition in by_operator.items():
            if condition is not expr.const(1, "i1"):
                Op(Scope(self.function), [], None, where).check((), lambda _: condition, error, message)
        nodes += work
        self.requirements.clear()


@dataclass(frozen=True)
class Op:
    """One operator being lowered: the shapes and dtypes of its results, and where its linalg operations go."""

    scope: Scope
    results: Sequence[tuple[Shape, str]]
    location: Any
    where: str

    @property
    def function(self) -> Function:
        return self.scope.function

    @property
    def shape(self) -> Shape:
        return self.results[0][0]

    @property
    def dtype(self) -> str:
        return self.results[0][1]

    @property
    def compute(self) -> str:
        return dtypes.widened(self.dtype)

    def giving(self, *results: tuple[Sequence[Size], str]) -> Self:
        """The same operator, with other shapes and dtypes for its results."""
        return replace(self, results=[(tuple(shape), dtype) for shape, dtype in results])

    def unsupported(self, what: str) -> UnsupportedError:
        return UnsupportedError(f"{self.where} {what}")

    def invalid(self, what: str) -> CompileError:
        return InvalidModelError(f"the model is not valid: {self.where} {what}")

    def result(self, value: Callable[[Shape], Expr], number: int = 0) -> Array:
        """One of the operator's results, from a function of its index. Floats are rounded to the result's type."""
        shape, dtype = self.results[number]
        body = value(poly.counters(len(shape)))
        return self.map(shape, lambda _: dtypes.convert(body, body.type, dtype) if is_float(dtype) else body, dtype)

    def finish(self, array: Array, number: int = 0) -> Array:
        """Convert an array to the shape and the dtype of one of the operator's results."""
        shape, dtype = self.results[number]
        if array.dtype != dtype:
            array = self.map(array.shape, lambda index: array.at(index, dtype), dtype)
        return array.reshape(shape)

    def map(self, shape: Sequence[Size], value: Callable[[Shape], Expr], dtype: str | None = None) -> Array:
        node = elementwise(shape, value(poly.counters(len(shape))), self.location)
        self._append(node)
        return Array(node.results[0], node.shape, dtype or node.results[0].type)

    def fold(
        self,
        shape: Sequence[Size],
        window: Sequence[Size],
        init: Sequence[Expr],
        step: Callable[..., Sequence[Expr]],
    ) -> list[Array]:
        """A reduction with several results, whose next values are `step(index, position in the window, *totals)`."""
        shape, window = tuple(shape), tuple(window) or (1,)
        accumulators = [Accumulator(number, start.type) for number, start in enumerate(init)]
        body = step(poly.counters(len(shape)), poly.counters(len(window), len(shape)), *accumulators)
        results = tuple(Tensor(start.type, shape) for start in init)
        self._append(Generic(shape + window, len(shape), results, tuple(body), tuple(init), self.location))
        return [Array(result, shape, result.type) for result in results]

    def reduce(
        self, kind: str, shape: Sequence[Size], window: Sequence[Size], dtype: str, term: Callable[[Shape, Shape], Expr]
    ) -> Array:
        """The "sum", "prod", "max" or "min" of `term(index, position in the window)`."""
        start = scalar(dtypes.neutral(kind, dtype), dtype)
        (result,) = self.fold(
            shape, window, [start], lambda i, at, total: [dtypes.combine(kind, total, term(i, at), dtype)]
        )
        return Array(result.tensor, result.shape, dtype)

    def opaque(
        self, name: str, operands: Sequence[Array], results: Sequence[tuple[Shape, str]], /, **attributes: Any
    ) -> list[Array]:
        tensors = tuple(Tensor(dtypes.storage(dtype), shape) for shape, dtype in results)
        self.function.nodes.append(
            Opaque(name, tuple(a.view for a in operands), tensors, (), attributes, self.location)
        )
        return [Array(tensor, shape, dtype) for tensor, (shape, dtype) in zip(tensors, results)]

    def check(self, shape: Sequence[Size], holds: Callable[[Shape], Expr], error: str, message: str) -> None:
        """Fail the call, as the built-in exception named `error`, unless a condition holds at every index."""
        ok = self.reduce("min", (), shape, "i1", lambda _, index: holds(index[: len(shape)]))
        if self.scope.evaluator.values(ok.tensor) != [1]:
            what, at, place = self.where.partition(" at ")
            self.opaque(CHECK, [ok], [], error=error, message=f"{message} ({what}{at}{without_folders(place)})")

    def require(self, condition: Expr) -> None:
        self.scope.requirements.setdefault(condition, self.where)

    def require_equal(self, what: str, actual: Size, wanted: Size) -> None:
        """Refuse the model if a count cannot be the wanted one, and fail a call in which it turns out to differ."""
        if _never_equal(actual, wanted):
            raise self.invalid(f"has {actual} {what}, where it needs {wanted}")
        self.require(expr.equal(actual, wanted))

    def same_size(self, sizes: Sequence[Size], what: str = "sizes") -> Size:
        """Require some sizes to be equal, of which none is more right than another, and return the simplest."""
        if any(_never_equal(a, b) for a, b in itertools.combinations(sizes, 2)):
            raise self.invalid(f"has {what} that must be equal, and are {', '.join(map(str, sizes))}")
        simplest = min(sizes, key=lambda size: (not isinstance(size, int), len(str(size)), str(size)))
        for size in sizes:
            self.require(expr.equal(size, simplest))
        return simplest

    def _append(self, node: Generic) -> None:
        if any(poly.interval(x.count)[0] * expr.byte_width(x.type) > MOST_BYTES for x in node.results):
            raise self.unsupported(TOO_LARGE)
        node = node.without_empty_loops()
        # Upstream's verifier refuses a slice of an empty tensor. The requirements below keep it from being read.
        self.function.nodes.append(node.without_empty_loads() if any(0 in e.shape for e in node.loads) else node)
        self.scope.evaluator.note(node)
        if not self.function.symbols:
            return
        # Tracing assumes that open sizes are at least 2. Whatever relies on that must not run with a smaller one.
        for size in node.sizes:
            self.require(expr.before(-1, size))
        if poly.interval(count := poly.product(node.shape))[1] == math.inf and poly.variables(count) & set(
            self.scope.measured
        ):
            elements = functools.reduce(operator.mul, (scalar(size, "f64") for size in node.shape))
            self.require(expr.compare("lt", elements, MOST_ELEMENTS))
        idle = expr.before(poly.product(node.sizes), 1)
        for load in node.loads:
            for dim, (index, size) in enumerate(zip(load.index, load.shape)):
                if dim in load.padded_dims:
                    continue
                if bounds := poly.extent(index, node.sizes):
                    self.require(idle | (expr.before(-1, bounds[0]) & expr.before(bounds[1], size)))
                elif not load.args:  # a quotient or an extremum, which keeps inside any dimension that has elements
                    self.require(idle | expr.before(0, size))
