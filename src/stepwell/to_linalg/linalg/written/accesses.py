"""Require that a kernel which runs as written stays inside its arrays, as far as that follows from their shapes.

Each access is tested with every loop around it in its first iteration, and again with every loop in its last. Both
really happen, so no valid call is refused. An index that only grows or only shrinks is then right everywhere. Accesses
under a condition or a mask, and indices that come from an array, are trusted.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch_mlir import ir
from torch_mlir._mlir_libs._mlirDialectsLinalg import get_indexing_maps

from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Expr
from stepwell.ir.loops.poly import Size
from stepwell.ir.mlir import affine
from stepwell.ir.mlir.build import Value
from stepwell.ir.written.indices import IndexAnalysis, Range
from stepwell.ir.written.kernels import body_of, operations_in
from stepwell.ir.written.operands import TRANSFERS, segments

COVERS = "stepwell.covers"  # on a mask that a script made: its vector must be at least as large as the sizes given
# For each kind of access, the number of the operand that is the array. The indices follow it.
_ELEMENTS = {"memref.load": 0, "tensor.extract": 0, "vector.load": 0, "affine.load": 0, "affine.vector_load": 0}
_ELEMENTS |= {"memref.store": 1, "tensor.insert": 1, "vector.store": 1, "affine.store": 1, "affine.vector_store": 1}
_SLICES = {"memref.subview": 0, "tensor.extract_slice": 0, "tensor.insert_slice": 1, "tensor.parallel_insert_slice": 1}


class _AtMost(NamedTuple):
    """A requirement that `low <= high`, which applies if each of `counts` is positive."""

    low: Size | None
    high: Size | None
    counts: Sequence[Size | None] = ()


def requirements(func: Any, analysis: IndexAnalysis) -> Iterator[tuple[Any, Expr]]:
    """Each operation that reads or writes an array, with a condition on the symbols that a call must meet."""
    for op, loops in _unconditional(body_of(func), [], analysis):
        for low, high, counts in _limits(op, analysis):
            known = [count for count in counts if count is not None]
            if low is None or high is None or len(known) < len(counts) or poly.at_most(low, high):
                continue
            for is_last in (False, True):
                holds = expr.before(-1, analysis.at_corner(high - low, is_last))
                for count in (*(loop.high - loop.low for loop in loops), *known):
                    holds |= expr.before(analysis.at_corner(count, is_last), 1)
                yield op, holds


def _unconditional(block: Any, loops: list[Range], analysis: IndexAnalysis) -> Iterator[tuple[Any, list[Range]]]:
    """The operations that run in every iteration of the loops around them, each with the ranges of those loops."""
    for op in operations_in(block):
        yield op, loops
        ranges = analysis.ranges(op)
        if (ranges and None not in ranges) or op.name in ("scf.forall.in_parallel", "memref.alloca_scope"):
            yield from _unconditional(body_of(op), [*loops, *filter(None, ranges)], analysis)


def _limits(op: Any, analysis: IndexAnalysis) -> Iterator[_AtMost]:
    operands = list(op.operands)
    if op.name in _ELEMENTS:
        array, *indices = operands[_ELEMENTS[op.name] :]
        is_affine = op.name.startswith("affine.")
        starts = analysis.mapped(op.attributes["map"], indices) if is_affine else list(map(analysis.size, indices))
        moved = (operands[0] if _ELEMENTS[op.name] else op.results[0]).type
        lengths = list(moved.shape) if moved != array.type.element_type else []
        yield from _inside(analysis.shape(array), starts, [1] * (len(starts) - len(lengths)) + lengths)
    elif op.name in _SLICES:
        names = ("static_offsets", "static_sizes", "static_strides")
        starts, lengths, steps = (analysis.mixed(op.attributes[n], v) for n, v in zip(names, segments(op)[-3:]))
        yield from _inside(analysis.shape(operands[_SLICES[op.name]]), starts, lengths, steps)
    elif op.name in TRANSFERS and not segments(op)[-1]:
        yield from _transferred(op, analysis)
    elif COVERS in op.attributes:
        yield from map(_AtMost, map(analysis.size, operands), op.results[0].type.shape)
    elif op.name == "memref.copy" or op.name in ("memref.cast", "tensor.cast"):
        yield from _equal([value for value in (*operands, *op.results) if value.type.has_rank], analysis)
    elif op.name.startswith("linalg.") and (maps := get_indexing_maps(op)) is not None:
        yield from _structured(operands, maps, analysis)


def _inside(
    shape: Sequence[Size | None],
    starts: Sequence[Size | None],
    lengths: Sequence[Size | None],
    steps: Sequence[Size | None] = (),
) -> Iterator[_AtMost]:
    for size, start, length, step in zip(shape, starts, lengths, steps or [1] * len(shape)):
        if start is not None and length is not None and step is not None:
            for index in dict.fromkeys((start, start + (length - 1) * step)):
                yield _AtMost(0, index, lengths)
                yield _AtMost(index + 1, size, lengths)


def _transferred(op: Any, analysis: IndexAnalysis) -> Iterator[_AtMost]:
    """A transfer tests the end of each dimension itself, unless it states that the vector is in bounds there."""
    (array,), indices = segments(op)[TRANSFERS[op.name] :][:2]
    vector = (op.operands[0] if TRANSFERS[op.name] else op.results[0]).type
    starts, lengths = list(map(analysis.size, indices)), [1] * len(indices)
    dims = op.attributes["permutation_map"].value.results
    for dim, length, is_in_bounds in zip(dims, vector.shape, op.attributes["in_bounds"]):
        if isinstance(dim, ir.AffineDimExpr):
            lengths[dim.position] = length
            starts[dim.position] = starts[dim.position] if is_in_bounds.value else None
    yield from _inside(analysis.shape(array), starts, lengths)


def _equal(arrays: Sequence[Value], analysis: IndexAnalysis) -> Iterator[_AtMost]:
    for sizes in zip(*map(analysis.shape, arrays)):
        yield from (_AtMost(sizes[0], sizes[-1]), _AtMost(sizes[-1], sizes[0]))


def _structured(operands: Sequence[Value], maps: Any, analysis: IndexAnalysis) -> Iterator[_AtMost]:
    """A loop takes its size from the first dimension that it indexes alone, and any other such must equal that."""
    places = [
        (index, size)
        for operand, attribute in zip(operands, maps)
        if isinstance(operand.type, ir.RankedTensorType | ir.MemRefType) and not attribute.value.n_symbols
        for index, size in zip(affine.from_map(attribute), analysis.shape(operand))
    ]
    first = dict(reversed(places))
    loops = [first.get(counter) for counter in poly.counters(maps[0].value.n_dims if len(maps) else 0)]
    known = [size for size in loops if size is not None]
    for index, size in places:
        if poly.as_atom(index) in poly.loops_in(index):
            yield from (_AtMost(first[index], size), _AtMost(size, first[index]))
        elif len(known) == len(loops):
            yield _AtMost(poly.substitute(index, poly.bind_loops(count - 1 for count in known)) + 1, size, loops)
