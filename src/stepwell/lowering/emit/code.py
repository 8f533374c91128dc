"""Emit a kernel's loops, and its reads and writes of flat tensors.

Tensors are values, so each write makes a new one. `Code` threads the current ones through loops and branches, in a
single chain that one-shot bufferization can turn into updates in place.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch_mlir import ir

from stepwell.ir.loops import poly
from stepwell.ir.loops.expr import Number, Tensor
from stepwell.ir.loops.poly import Atom, Shape, Size
from stepwell.ir.mlir import affine, build
from stepwell.ir.mlir.build import Value

# It names its tensor by position: as an operand, that would count as a read, and bufferization would make a copy.
PREFETCH = "stepwell.prefetch"
UNSIGNED_LESS = 6  # a predicate of `arith.cmpi`, by which one comparison tests both bounds of an index
_FIRST_INNER = 1 << 20  # beyond the numbers of any kernel's own symbols


def inner_symbol(number: int, count: Size) -> Atom:
    """A symbol for the counter of an outer loop, so that the nest inside it can be scheduled as a whole one is."""
    return poly.symbol(_FIRST_INNER + number, 0, max(0, poly.interval(count)[1] - 1))


def stored_type(tensor: Tensor) -> str:
    """The type of a tensor's elements in memory. A boolean takes a byte there, though only a bit in a vector."""
    return "i8" if tensor.type == "i1" else tensor.type


def flat_type(tensor: Tensor) -> Any:
    return build.shaped_type("tensor", [tensor.count], stored_type(tensor))


def vector_type(width: int, element: str) -> str:
    return f"vector<{width}x{element}>" if width > 1 else element


def _finished(draft: Any, operands: Sequence[Value], values: Sequence[Value], changed: Sequence[int]) -> list[Value]:
    """Rebuild a loop or a branch with results only for the values that it changes, and return all the values after it.

    Tensors that merely passed through would make the analysis of bufferization take exponential time.
    """
    op = build.operation(draft.name, operands, [values[number].type for number in changed], len(draft.regions))
    for old, new in zip(draft.regions, op.regions):
        old.blocks[0].append_to(new)
    draft.erase()
    results = dict(zip(changed, op.results))
    return [results.get(number, value) for number, value in enumerate(values)]


class Code:
    """Emits operations at the current insertion point, and keeps track of the newest value of each tensor."""

    def __init__(self, symbols: Sequence[Value], inputs: dict[Tensor, Value], outputs: dict[Tensor, Value]) -> None:
        self._symbols = symbols
        self._inner: dict[Atom, Value] = {}
        self.index = build.Indices(self.variable_value)
        self.written = dict(outputs)
        self._arguments = inputs | outputs
        self._entry = ir.InsertionPoint.current.block
        self._constants: dict[tuple[str, str], Value] = {}

    def variable_value(self, atom: Atom) -> Value:
        """The `index` value that a symbol or a variable stands for."""
        if atom.kind != "symbol":
            return atom.payload
        return self._symbols[atom.number] if atom.number < _FIRST_INNER else self._inner[atom]

    @contextmanager
    def binding(self, values: Mapping[Atom, Size]) -> Iterator[None]:
        """Give values to some of the symbols that `inner_symbol` makes."""
        self._inner.update({atom: self.index(value) for atom, value in values.items()})
        with self.index.scope():
            yield

    def use_tensors(self, inputs: dict[Tensor, Value], outputs: dict[Tensor, Value]) -> None:
        """Go on with other tensors, as for another operation of the same block."""
        self.written, self._arguments = dict(outputs), inputs | outputs

    def current(self, tensor: Tensor) -> Value:
        """The value of a tensor, with all that has been written to it so far."""
        return (self.written if tensor in self.written else self._arguments)[tensor]

    def add_scratch(self, tensor: Tensor) -> None:
        self.written[tensor] = build.value("tensor.empty", self.index.dynamic([tensor.count]), flat_type(tensor))

    def constant(self, number: Number, type: str) -> Value:
        key = (repr(number), type)
        if key not in self._constants:
            with ir.InsertionPoint.at_block_begin(self._entry):
                self._constants[key] = build.constant(number, type)
        return self._constants[key]

    def variable(self, value: Value, low: float = 0, high: float = math.inf) -> Size:
        """A variable that stands for an `index` value in polynomials, within inclusive bounds."""
        return poly.bounded_variable(low, high, value).poly

    def name(self, size: Size) -> Size:
        """Compute an index here, and return a variable for it. A long polynomial would slow all that is made of it."""
        return (
            size
            if isinstance(size, int) or poly.as_atom(size)
            else self.variable(self.index(size), *poly.interval(size))
        )

    def as_index(self, word: Value, low: float = 0) -> Size:
        """A variable that stands for an i64 value in polynomials."""
        return self.variable(build.value("arith.index_cast", [word], "index"), low)

    def word(self, size: Size) -> Value:
        """Compute an index as an i64."""
        return build.value("arith.index_cast", [self.index(size)], "i64")

    def less(self, a: Size, b: Size) -> Value:
        return build.value("arith.cmpi", [self.index(a), self.index(b)], "i1", predicate=2)

    def in_bounds(self, index: Size, size: Size) -> Value:
        return build.value("arith.cmpi", [self.index(index), self.index(size)], "i1", predicate=UNSIGNED_LESS)

    @contextmanager
    def _region(self, region: Any, types: Sequence[Any] = ()) -> Iterator[list[Value]]:
        with build.block(region, types) as arguments, self.index.scope():
            yield arguments

    def fold(
        self, start: Size, stop: Size, values: Sequence[Value], body: Callable[[Size, list[Value]], Sequence[Value]]
    ) -> list[Value]:
        """Emit a loop that carries values and writes no tensor, and return the values after it."""
        if poly.at_most(stop, start):
            return list(values)
        if stop - start == 1:
            return list(body(start, list(values)))
        bounds, draft = [self.index(size) for size in (start, stop, 1)], build.operation("scf.for", [], [], 1)
        with self._region(draft.regions[0], [bounds[0].type, *(v.type for v in values)]) as (counter, *carried):
            position = self.variable(counter, poly.interval(start)[0], poly.interval(stop)[1] - 1)
            results = list(body(position, list(carried)))
            changed = [number for number, (old, new) in enumerate(zip(carried, results)) if old != new]
            build.operation("scf.yield", [results[number] for number in changed])
        for number in reversed([number for number in range(len(values)) if number not in changed]):
            carried[number].replace_all_uses_with(values[number])
            draft.regions[0].blocks[0].erase_argument(1 + number)
        return _finished(draft, [*bounds, *(values[number] for number in changed)], values, changed)

    def repeat(self, start: Size, stop: Size, body: Callable[[Size], None]) -> None:
        """Emit a loop that writes tensors."""

        def step(counter: Size, nothing: list[Value]) -> list[Value]:
            body(counter)
            return nothing

        self.scan(start, stop, [], step)

    def scan(
        self, start: Size, stop: Size, values: Sequence[Value], body: Callable[[Size, list[Value]], Sequence[Value]]
    ) -> list[Value]:
        """Emit a loop that carries values and writes tensors, and return the values after it."""
        count = len(values)

        def step(counter: Size, carried: list[Value]) -> list[Value]:
            self.written = dict(zip(self.written, carried[count:]))
            return [*body(counter, carried[:count]), *self.written.values()]

        results = self.fold(start, stop, [*values, *self.written.values()], step)
        self.written = dict(zip(self.written, results[count:]))
        return results[:count]

    def each(self, sizes: Shape, body: Callable[[Shape], None], outer: Shape = ()) -> None:
        if sizes:
            self.repeat(0, sizes[0], lambda counter: self.each(sizes[1:], body, (*outer, counter)))
        else:
            body(outer)

    def choose(self, condition: Value, *branches: Callable[[], Sequence[Value]]) -> list[Value]:
        """Emit a branch that writes no tensor, and return the values that it yields."""
        draft, results = build.operation("scf.if", [], [], 2), []
        for region, branch in zip(draft.regions, branches):
            with self._region(region):
                results.append(branch())
        changed = [number for number, (first, second) in enumerate(zip(*results)) if first != second]
        for region, yielded in zip(draft.regions, results):
            with ir.InsertionPoint(region.blocks[0]):
                build.operation("scf.yield", [yielded[number] for number in changed])
        return _finished(draft, [condition], results[0], changed)

    def when(self, condition: Value, then: Callable[[], None], otherwise: Callable[[], None] = lambda: None) -> None:
        """Emit a branch that writes tensors."""
        tensors = list(self.written.values())
        branches = (lambda: self._threaded(tensors, then), lambda: self._threaded(tensors, otherwise))
        self.written = dict(zip(self.written, self.choose(condition, *branches)))

    def when_less(
        self, a: Size, b: Size, then: Callable[[], None], otherwise: Callable[[], None] = lambda: None
    ) -> None:
        if poly.at_most(a + 1, b) or poly.at_most(b, a):
            (otherwise if poly.at_most(b, a) else then)()
        else:
            self.when(self.less(a, b), then, otherwise)

    def _threaded(self, tensors: list[Value], body: Callable[[], None]) -> list[Value]:
        self.written = dict(zip(self.written, tensors))
        body()
        return list(self.written.values())

    def read(self, tensor: Tensor, offset: Size, width: int = 1, mask: Value | None = None) -> Value:
        """Read one element, or a vector of neighbouring ones."""
        value = self._load(tensor, offset, width, mask)
        return build.value("arith.trunci", [value], vector_type(width, "i1")) if tensor.type == "i1" else value

    def write(self, tensor: Tensor, offset: Size, value: Value, width: int = 1, mask: Value | None = None) -> None:
        if tensor.type == "i1":
            value = build.value("arith.extui", [value], vector_type(width, "i8"))
        self._store(tensor, offset, value, width, mask)

    def _load(self, tensor: Tensor, offset: Size, width: int, mask: Value | None) -> Value:
        source, element = self.current(tensor), stored_type(tensor)
        if width == 1:
            return build.value("tensor.extract", [source, self.index(offset)], element)
        operands = [source, self.index(offset), self.constant(0, element)]
        return self._transfer("vector.transfer_read", operands, mask, build.parse_type(vector_type(width, element)))

    def _store(self, tensor: Tensor, offset: Size, value: Value, width: int, mask: Value | None) -> None:
        operands = [value, self.written[tensor], self.index(offset)]
        if width == 1:
            self.written[tensor] = build.value("tensor.insert", operands, operands[1].type)
        else:
            self.written[tensor] = self._transfer("vector.transfer_write", operands, mask, operands[1].type)

    def _transfer(self, name: str, operands: list[Value], mask: Value | None, type: Any) -> Value:
        masks = [] if mask is None else [mask]
        return build.value(
            name,
            operands + masks,
            type,
            permutation_map=affine.to_map(poly.counters(1), 1),
            in_bounds=[True],
            operandSegmentSizes=build.segments(1, 1, 1, len(masks)),
        )

    def argument_number(self, tensor: Tensor) -> int:
        """The position of an input or an output among the kernel's arguments."""
        return int(self._arguments[tensor].arg_number)

    def prefetch(self, tensor: Tensor, offset: Size, level: int) -> None:
        """Ask for an element of an input or an output to be brought into a level of cache. Any offset is safe."""
        if tensor in self._arguments:  # scratch is there already
            build.operation(PREFETCH, [self.index(offset)], argument=self.argument_number(tensor), level=level)
