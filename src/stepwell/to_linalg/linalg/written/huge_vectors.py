"""Turn elementwise work on vectors as large as whole arrays back into linalg, and refuse other huge vectors.

A script that vectorizes a whole function also vectorizes the operations that it did not tile, such as a fill or an
activation. Vector code has no loops, so LLVM would take minutes over those.

write (maximumf (read %x : vector<512x512xf32>), %zeros), %y          linalg.generic ins(%x) outs(%y) { maximumf }
"""

import math
from collections.abc import Sequence
from typing import Any

from torch_mlir import ir

from stepwell.ir.loops import poly
from stepwell.ir.loops.poly import Shape
from stepwell.ir.mlir import build
from stepwell.ir.mlir.build import Value
from stepwell.ir.mlir.context import all_operations
from stepwell.ir.written.kernels import integer_constant, is_memref, operations_in, producer_of, unsupported
from stepwell.ir.written.operands import segments

LARGEST_TILE = 1024  # elements: twice what the vector registers of any processor hold in f32
MOST_ELEMENTS = 2**16  # in a vector, or products in a contraction: past this LLVM takes many seconds

_Element = tuple[Value, Shape]  # a vector, and an index into it in terms of the loops


def undo_huge_vectors(main: Any) -> None:
    for op in all_operations(main):
        is_huge = op.name == "vector.transfer_write" and math.prod(op.operands[0].type.shape) > LARGEST_TILE
        if is_huge and (index := _whole_array_index(op, poly.counters(op.operands[0].type.rank))) is not None:
            _rewrite_as_generic(op, index)


def refuse_huge_vectors(op: Any) -> None:
    sizes = [value.type.shape for value in op.results if isinstance(value.type, ir.VectorType)]
    if op.name == "vector.contract":
        pairs = zip(op.attributes["indexing_maps"], (op.operands[0].type.shape, op.operands[1].type.shape))
        sizes.append({str(dim): n for dims, shape in pairs for dim, n in zip(dims.value.results, shape)}.values())
    if (count := max(map(math.prod, sizes), default=0)) > MOST_ELEMENTS:
        raise unsupported(
            op, f"works on {count:,} elements at once, and the limit is {MOST_ELEMENTS:,}: tile it before vectorizing"
        )


def _whole_array_index(transfer: Any, index: Shape) -> Shape | None:
    """Where in its array an element of a transfer's vector lies, or None unless the vector covers the whole array."""
    (array,), starts, *_ = segments(transfer)[transfer.name == "vector.transfer_write" :]
    vector = transfer.operands[0] if transfer.name == "vector.transfer_write" else transfer.results[0]
    dims = zip(transfer.attributes["permutation_map"].value.results, index, vector.type.shape)
    covered = {dim.position: (i, size) for dim, i, size in dims if isinstance(dim, ir.AffineDimExpr)}
    places = [covered.get(dim, (0, 1)) for dim in range(array.type.rank)]
    is_plain = not segments(transfer)[-1] and all(integer_constant(start) == 0 for start in starts)
    return tuple(i for i, _ in places) if is_plain and [size for _, size in places] == array.type.shape else None


def _rewrite_as_generic(write: Any, place: Shape) -> None:
    vector, destination = write.operands[:2]
    root = (vector, poly.counters(vector.type.rank))
    sources: dict[_Element, Sequence[_Element]] = {}
    if not _collect(root, sources):
        return
    reads = {element: op for element in sources if _is_read(op := producer_of(element[0]))}
    inputs = [(op.operands[0], _whole_array_index(op, index) or ()) for (_, index), op in reads.items()]
    if any(is_memref(op.operands[0]) and not _may_delay(op, write) for op in reads.values()):
        return
    if is_memref(destination) and any(array == destination and index != place for array, index in inputs):
        return
    with ir.InsertionPoint(write), write.location:
        generic = build.generic(inputs, [(destination, place)], vector.type.rank)
        types = [operand.type.element_type for operand in generic.operands]
        with build.block(generic.regions[0], types) as arguments:
            scalars = dict(zip(reads, arguments))
            for element in (element for element in sources if element not in reads):
                scalars[element] = _as_scalar(element[0], [scalars[source] for source in sources[element]])
            build.operation("linalg.yield", [scalars[root]])
    for old, new in zip(write.results, generic.results):
        old.replace_all_uses_with(new)
    write.erase()


def _is_read(op: Any) -> bool:
    return op is not None and op.name == "vector.transfer_read"


def _collect(element: _Element, sources: dict[_Element, Sequence[_Element]]) -> bool:
    """Note what an element is computed from, sources first. Return whether that is all elementwise."""
    if element not in sources:
        operands = _operands_of(*element)
        if operands is None or not all(_collect(operand, sources) for operand in operands):
            return False
        sources[element] = operands
    return True


def _operands_of(value: Value, index: Shape) -> list[_Element] | None:
    if not isinstance(value.type, ir.VectorType):
        return []
    if (op := producer_of(value)) is None:
        return None
    if _is_read(op):
        return None if _whole_array_index(op, index) is None else []
    if op.name == "arith.constant":
        return [] if getattr(op.attributes["value"], "is_splat", False) else None
    if op.name == "vector.transpose":
        return [(op.operands[0], tuple(i for _, i in sorted(zip(op.attributes["permutation"], index))))]
    if op.name == "vector.broadcast":
        shape = getattr(op.operands[0].type, "shape", [])
        return [(op.operands[0], tuple(0 if n == 1 else i for n, i in zip(shape, index[len(index) - len(shape) :])))]
    is_elementwise = op.name.startswith(("arith.", "math.")) and len(op.results) == 1
    return [(operand, index) for operand in op.operands] if is_elementwise else None


def _as_scalar(value: Value, operands: list[Value]) -> Value:
    """One element of a vector, given the elements that it is computed from."""
    if not isinstance(value.type, ir.VectorType):
        return value
    op = producer_of(value)
    if op.name.startswith("vector."):
        return operands[0]
    attributes = {name: op.attributes[name] for name in op.attributes}
    if op.name == "arith.constant":
        attributes["value"] = attributes["value"].get_splat_value()
    return build.value(op.name, operands, value.type.element_type, **attributes)


def _may_delay(read: Any, write: Any) -> bool:
    """Whether a read of a memref may move down to a write: nothing between them writes, and neither is of a view."""
    operations = operations_in(write.block)
    arrays = (producer_of(array) for array in (read.operands[0], write.operands[1]))
    if read not in operations or any(op is not None and any(map(is_memref, op.operands)) for op in arrays):
        return False
    between = operations[operations.index(read) : operations.index(write)]
    return all(_is_read(op) or not (len(op.regions) or any(map(is_memref, op.operands))) for op in between)
