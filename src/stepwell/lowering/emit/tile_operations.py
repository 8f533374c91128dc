"""Write the linalg operations of the `tiles` stage, which `vectorize` turns into vectors.

A tile's rows often cross several loops of the kernel, so it is no slice of a tensor. Each operation here is therefore
a `linalg.generic` that computes its offsets from `linalg.index`, and reads the kernel's flat tensors at them:

%sums = linalg.generic outs(%zeros : tensor<6x16xf32>)       # rows, columns, and the reduction's loops
%values, %offsets = linalg.generic ins(%sums)                # the epilogue, and where each result goes
%output = stepwell.store %values, %offsets, %output
"""

import functools
from collections.abc import Sequence
from typing import Any

from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Accumulator, Apply, Const, Expr, Index, Load
from stepwell.ir.loops.nest import Nest, Store
from stepwell.ir.loops.poly import Atom, Shape, Size
from stepwell.ir.mlir import build
from stepwell.ir.mlir.build import Value
from stepwell.lowering.emit.code import PREFETCH, UNSIGNED_LESS, Code, stored_type
from stepwell.lowering.emit.prefetch import Prefetch
from stepwell.lowering.emit.vectorizer import all_of
from stepwell.lowering.multipliers.contracts import MULTIPLIER

STORE = "stepwell.store"  # (values, offsets, flat tensor): that tensor with each value written at its offset
# The attributes that tell `vectorize` what to make of an operation, besides the name of its multiplier.
LANES = "stepwell.lanes"
UNROLL = "stepwell.unroll"  # on a reduction: the most steps in one loop body
IN_REGISTERS = "stepwell.in_registers"  # all its rows and vectors are unrolled; otherwise they become loops


class TileOperations:
    """The operations on one register tile. A tile is a small tensor, which accumulator `n` of an expression reads."""

    def __init__(self, code: Code, rows: int, columns: Size, lanes: int) -> None:
        self._code, self._shape = code, (rows, columns)
        self._attributes = {LANES: lanes, IN_REGISTERS: True}

    def compute(self, expressions: Sequence[Expr], tiles: Sequence[Value] = ()) -> list[Value]:
        """A new tile for each expression."""
        results = [_empty(self._code, self._shape, expression.type) for expression in expressions]
        return _generic(self._code, self._shape, tiles, results, expressions, self._attributes)

    def reduce(
        self,
        sizes: Shape,
        update: Sequence[Expr],
        totals: Sequence[Value],
        unroll: int,
        multiplier: str,
        prefetches: Sequence[Prefetch] = (),
    ) -> list[Value]:
        """The totals after reduction loops of the given sizes, whose counters follow those of the row and column."""
        attributes = self._attributes | {UNROLL: unroll, MULTIPLIER: multiplier}
        return _generic(self._code, (*self._shape, *sizes), (), totals, update, attributes, prefetches, len(sizes))

    def store(self, stores: Sequence[Store], tiles: Sequence[Value] = ()) -> None:
        _store(self._code, self._shape, stores, tiles, self._attributes)


def write_copy(code: Code, nest: Nest, lanes: int) -> None:
    """Write a nest that has no reduction, and that is to become loops over vectors."""
    _store(code, nest.sizes, nest.stores, (), {LANES: lanes})


def _store(code: Code, shape: Shape, stores: Sequence[Store], tiles: Sequence[Value], attributes: Any) -> None:
    pairs = [part for store in stores for part in (_as_stored(store.value), Index(poly.recombined(store.offset)))]
    results = _generic(code, shape, tiles, [_empty(code, shape, part.type) for part in pairs], pairs, attributes)
    for store, values, offsets in zip(stores, results[::2], results[1::2]):
        destination = code.written[store.tensor]
        code.written[store.tensor] = build.value(STORE, [values, offsets, destination], destination.type)


def _as_stored(value: Expr) -> Expr:
    return expr.apply("arith.extui", value, type="i8") if value.type == "i1" else value


def _empty(code: Code, shape: Shape, element: str) -> Value:
    return build.value("tensor.empty", code.index.dynamic(shape), build.shaped_type("tensor", shape, element))


def _generic(
    code: Code,
    sizes: Shape,
    inputs: Sequence[Value],
    outputs: Sequence[Value],
    roots: Sequence[Expr],
    attributes: dict[str, Any],
    prefetches: Sequence[Prefetch] = (),
    reducing: int = 0,
) -> list[Value]:
    """Write one `linalg.generic`, whose last `reducing` loops reduce, and return its results.

    In a reduction the accumulators in `roots` stand for the outputs, and otherwise for the inputs.
    """
    counters, parallel = poly.counters(len(sizes)), len(sizes) - reducing
    operands = [(tile, counters[:parallel]) for tile in inputs]
    if reducing:  # as in linalg's pooling operations, a tensor that is never read gives the sizes of these loops
        operands.append((_empty(code, sizes[parallel:], "i1"), counters[parallel:]))
    op = build.generic(operands, [(tile, counters[:parallel]) for tile in outputs], parallel, reducing, **attributes)
    with build.block(op.regions[0], [value.type.element_type for value in op.operands]) as arguments:
        body = _Body(code, arguments[len(operands) :] if reducing else arguments[: len(inputs)])
        for prefetch in prefetches:
            number = code.argument_number(prefetch.tensor)
            build.operation(PREFETCH, [body.index(prefetch.offset)], argument=number, level=prefetch.level)
        build.operation("linalg.yield", body.values(roots))
    return list(op.results)


class _Body:
    """Writes expressions as scalar operations. Offsets are spelled out here, so that `vectorize` sees their form."""

    def __init__(self, code: Code, accumulators: Sequence[Value]) -> None:
        self._code, self._accumulators = code, accumulators
        self.index = build.Indices(self._variable)

    def _variable(self, atom: Atom) -> Value:
        if atom.kind == "loop":
            return build.value("linalg.index", [], "index", dim=atom.number)
        return self._code.variable_value(atom)

    def values(self, roots: Sequence[Expr]) -> list[Value]:
        known: dict[Expr, Value] = {}
        for part in expr.walk(roots):
            known[part] = self._value(part, [known[arg] for arg in part.args])
        return [known[root] for root in roots]

    def _value(self, part: Expr, operands: list[Value]) -> Value:
        if isinstance(part, Accumulator):
            return self._accumulators[part.number]
        if isinstance(part, Const):
            return self._code.constant(part.value, part.type)
        if isinstance(part, Index):
            return self.index(part.value)
        if isinstance(part, Apply):
            return build.apply(part, operands, part.type)
        assert isinstance(part, Load)
        value = self._load(part, operands)
        return build.value("arith.trunci", [value], "i1") if part.type == "i1" else value

    def _load(self, load: Load, computed: list[Value]) -> Value:
        """Write a load as a `tensor.extract`, under an `scf.if` if it has padding.

        Each index that is computed from data goes through a maximum with 0. That changes nothing, and shows
        `tile_reader` where that index ends and the rest of the offset begins.
        """
        indices = (build.value("arith.maxsi", [value, self.index(0)], "index") for value in computed)
        binding = {poly.operand(number): self._code.variable(value) for number, value in enumerate(indices)}
        offset, element = self.index(poly.recombined(poly.substitute(load.offset, binding))), stored_type(load.tensor)
        extract = functools.partial(build.value, "tensor.extract", [self._code.current(load.tensor), offset], element)
        if not load.padding:
            return extract()
        assert isinstance(load.padding.fill, Const), "padding is filled with a constant"
        fill = self._code.constant(load.padding.fill.value, element)
        bounds = [(poly.substitute(load.index[dim], binding), load.shape[dim]) for dim in load.padded_dims]
        tests = [build.value("arith.cmpi", [*map(self.index, pair)], "i1", predicate=UNSIGNED_LESS) for pair in bounds]
        branch = build.operation("scf.if", [all_of(tests)], [fill.type], 2)
        with build.block(branch.regions[0]):
            build.operation("scf.yield", [extract()])
        with build.block(branch.regions[1]):
            build.operation("scf.yield", [fill])
        return branch.result
