"""The indices and shapes in a kernel that runs as written, as polynomials of its symbols and its loops' counters.

Whatever depends on data, or on an operation that is not known here, is None.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch_mlir import ir

from stepwell.ir.loops import poly
from stepwell.ir.loops.poly import Atom, Shape, Size
from stepwell.ir.mlir import affine, build
from stepwell.ir.mlir.build import Value
from stepwell.ir.written.kernels import body_of, producer_of
from stepwell.ir.written.operands import destination_of, segments

_ARITHMETIC: dict[str, Callable[[Size, Size], Size]] = {
    **dict.fromkeys(("arith.addi", "index.add"), operator.add),
    **dict.fromkeys(("arith.subi", "index.sub"), operator.sub),
    **dict.fromkeys(("arith.muli", "index.mul"), operator.mul),
    **dict.fromkeys(("arith.minsi", "index.mins"), poly.minimum),
    **dict.fromkeys(("arith.maxsi", "index.maxs"), poly.maximum),
}
_ON_POSITIVE_NUMBERS: dict[str, Callable[[Size, Size], Size]] = {
    **dict.fromkeys(("arith.divsi", "arith.divui", "arith.floordivsi"), operator.floordiv),
    **dict.fromkeys(("arith.remsi", "arith.remui"), operator.mod),
    **dict.fromkeys(("arith.ceildivsi", "arith.ceildivui"), poly.ceil_div),
    "arith.minui": poly.minimum,
    "arith.maxui": poly.maximum,
}
_SAME_SHAPE = ("tensor.cast", "memref.cast", "bufferization.to_tensor", "bufferization.to_buffer")
_SIZED_BY_OPERANDS = {  # the number of the first operand that is the size of an open dimension
    **dict.fromkeys(("tensor.empty", "tensor.generate", "bufferization.alloc_tensor"), 0),
    **dict.fromkeys(("memref.alloc", "memref.alloca"), 0),
    **dict.fromkeys(("tensor.splat", "tensor.expand_shape", "memref.expand_shape"), 1),
    "memref.view": 2,
}


class Range(NamedTuple):
    """The values of a loop's counter."""

    low: Size
    high: Size  # the counter stays below it
    step: Size

    @property
    def count(self) -> Size:  # type: ignore[override]
        return poly.maximum(0, poly.ceil_div(self.high - self.low, self.step))

    @property
    def last(self) -> Size:
        return self.low + (self.high - 1 - self.low) // self.step * self.step


class IndexAnalysis:
    def __init__(
        self, shape_of_argument: Callable[[Value], Shape], number_in: Callable[[Value], Size | None] = lambda _: None
    ) -> None:
        """`number_in` may know the integer that an argument of no dimensions holds."""
        self._shape_of_argument, self._number_in = shape_of_argument, number_in
        self._sizes: dict[Value, Size | None] = {}
        self.counters: dict[Atom, Range] = {}  # a loop's counter comes after all those that its range depends on

    def size(self, value: Value) -> Size | None:
        """The value of an integer."""
        if value not in self._sizes:
            op = producer_of(value)
            self._sizes[value] = self._counter(value) if op is None else self._computed(op)
        return self._sizes[value]

    def mixed(self, static: Sequence[int], dynamic: Sequence[Value]) -> list[Size | None]:
        """Merge the static numbers of an operation or a type with the values that stand for the others."""
        rest = iter(dynamic)
        return [self.size(next(rest)) if number == build.DYNAMIC else number for number in static]

    def mapped(self, attribute: Any, operands: Sequence[Value]) -> list[Size | None]:
        """The results of an affine map."""
        dims = attribute.value.n_dims
        symbols = [poly.symbol(-1 - number, -math.inf) for number in range(len(operands) - dims)]
        values = dict(zip([*map(poly.loop, range(dims)), *symbols], map(self.size, operands)))
        binding = {atom: size for atom, size in values.items() if size is not None}
        return [
            poly.substitute(result, binding) if poly.variables(result) <= binding.keys() else None
            for result in affine.from_map(attribute, symbols)
        ]

    def shape(self, value: Value) -> list[Size | None]:
        """The dimensions of a ranked tensor or memref."""
        static = list(value.type.shape)
        known = [] if value.type.has_static_shape else self._open_shape(value)
        return [size if size >= 0 else known[dim] if known else None for dim, size in enumerate(static)]

    def ranges(self, loop: Any) -> list[Range | None]:
        """The range of each counter of a loop. The list is empty for any other operation."""
        bounds: Sequence[Sequence[Size | None]] = ()
        attributes = loop.attributes
        if loop.name == "scf.for" and "unsignedCmp" not in attributes:
            bounds = [[self.size(bound)] for bound in loop.operands[:3]]
        elif loop.name == "scf.parallel":
            bounds = [list(map(self.size, group)) for group in segments(loop)[:3]]
        elif loop.name == "scf.forall":
            names = ("staticLowerBound", "staticUpperBound", "staticStep")
            bounds = [self.mixed(attributes[name], group) for name, group in zip(names, segments(loop))]
        elif loop.name == "affine.for":
            lows, highs = map(self.mapped, (attributes["lowerBoundMap"], attributes["upperBoundMap"]), segments(loop))
            bounds = [[_reduced(poly.maximum, lows)], [_reduced(poly.minimum, highs)], [attributes["step"].value]]
        elif loop.name == "affine.parallel":
            low_map, high_map = attributes["lowerBoundsMap"], attributes["upperBoundsMap"]
            operands, steps = list(loop.operands), [step.value for step in attributes["steps"]]
            lows = self.mapped(low_map, operands[: low_map.value.n_inputs])
            highs = self.mapped(high_map, operands[low_map.value.n_inputs :])
            bounds = [lows, highs, steps] if len(lows) == len(highs) == len(steps) else [[None] * len(steps)] * 3
        return [
            None if low is None or high is None or step is None or not poly.at_most(1, step) else Range(low, high, step)
            for low, high, step in zip(*bounds)
        ]

    def at_corner(self, size: Size, is_last: bool) -> Size:
        """The value of a size when every loop is in its first iteration, or else in its last."""
        for counter, values in reversed(self.counters.items()):
            if counter in poly.variables(size):
                size = poly.substitute(size, {counter: values.last if is_last else values.low})
        return size

    def bound(self, size: Size, is_upper: bool = True) -> Size | None:
        """A limit that a size keeps to in every iteration, in terms of the symbols alone."""
        total: Size = 0
        for monomial, factor in poly.terms(size).items():
            limits = [self._bound_of_atom(atom, is_upper == (factor > 0)) for atom in monomial]
            if None in limits or (len(monomial) > 1 and any(atom.low < 0 for atom in monomial)):
                return None
            total += factor * poly.product(limit for limit in limits if limit is not None)
        return total

    def _bound_of_atom(self, atom: Atom, is_upper: bool) -> Size | None:
        if self.counters.keys().isdisjoint(poly.variables(atom.poly)):
            return atom.poly
        if atom in self.counters:
            return self.bound(self.counters[atom].last if is_upper else self.counters[atom].low, is_upper)
        a, b = (self.bound(arg, is_upper) for arg in atom.args)
        if atom.kind == "mod":
            return b if is_upper else 0
        if a is None or b is None or (atom.kind == "floordiv" and not isinstance(atom.args[1], int)):
            return None
        return poly.OPERATIONS[atom.kind](a, b)

    def _counter(self, value: Value) -> Size | None:
        ranges = self.ranges(value.owner.owner.operation)
        if value.arg_number >= len(ranges) or (values := ranges[value.arg_number]) is None:
            return None
        counter = poly.bounded_variable(poly.interval(values.low)[0], poly.interval(values.high)[1] - 1)
        self.counters[counter] = values
        return counter.poly

    def _computed(self, op: Any) -> Size | None:
        name, operands = op.name, list(op.operands)
        if name in ("arith.constant", "index.constant"):
            return int(op.attributes["value"].value)
        if name in ("affine.apply", "affine.min", "affine.max"):
            combine = poly.minimum if name == "affine.min" else poly.maximum
            return _reduced(combine, self.mapped(op.attributes["map"], operands))
        if name in ("tensor.dim", "memref.dim") and operands[0].type.has_rank:
            dim, shape = self.size(operands[1]), self.shape(operands[0])
            return shape[dim] if isinstance(dim, int) and 0 <= dim < len(shape) else None
        if name == "tensor.extract" and len(operands) == 1 and _is_kernel_argument(operands[0]):
            return self._number_in(operands[0])
        if name == "arith.index_cast" and str(operands[0].type) in ("i32", "i64"):
            return self.size(operands[0])
        if name not in _ARITHMETIC | _ON_POSITIVE_NUMBERS or str(op.results[0].type) != "index":
            return None  # narrower integers may wrap
        a, b = map(self.size, operands)
        if a is None or b is None:
            return None
        if name in _ARITHMETIC:
            return _ARITHMETIC[name](a, b)
        return _ON_POSITIVE_NUMBERS[name](a, b) if poly.at_most(0, a) and poly.at_most(1, b) else None

    def _open_shape(self, value: Value) -> Sequence[Size | None]:
        if _is_kernel_argument(value):
            return self._shape_of_argument(value)
        if destination := destination_of(value):
            return self.shape(destination[0].operands[destination[1]])
        if (op := producer_of(value)) is None:
            return []
        static, operands = list(value.type.shape), list(op.operands)
        if op.name in _SAME_SHAPE or op.name.startswith(("arith.", "math.")):
            return self.shape(operands[-1]) if operands[-1].type.has_rank else []
        if op.name.endswith(".collapse_shape"):
            source, groups = self.shape(operands[0]), op.attributes["reassociation"]
            return [_reduced(operator.mul, [source[dim.value] for dim in group]) for group in groups]
        if op.name == "tensor.pad":
            low, high = map(self.mixed, (op.attributes["static_low"], op.attributes["static_high"]), segments(op)[1:])
            return [_reduced(operator.add, parts) for parts in zip(low, self.shape(operands[0]), high)]
        if op.name in ("tensor.extract_slice", "memref.subview"):
            sizes = segments(op)[2]
        else:
            sizes = operands[_SIZED_BY_OPERANDS.get(op.name, len(operands)) :]
        fits = len(sizes) == static.count(build.DYNAMIC) and all(str(size.type) == "index" for size in sizes)
        return self.mixed(static, sizes) if fits else []


def _is_kernel_argument(value: Value) -> bool:
    if not isinstance(value, ir.BlockArgument):
        return False
    owner = value.owner.owner.operation
    return bool(owner.name == "func.func" and value.owner == body_of(owner))


def _reduced(combine: Callable[[Size, Size], Size], sizes: Sequence[Size | None]) -> Size | None:
    known = [size for size in sizes if size is not None]
    return functools.reduce(combine, known) if len(known) == len(sizes) else None
