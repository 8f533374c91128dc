"""Spell out `linalg.pack` and `linalg.unpack`, on tensors or memrefs, as a `linalg.generic` that picks each element.

%p = linalg.pack %x inner_tiles = [8]         %p = generic (outer, inner) { extract %x[outer * 8 + inner] }
"""

from collections.abc import Sequence
from typing import Any

from torch_mlir import ir

from stepwell.ir.loops import poly
from stepwell.ir.mlir import build
from stepwell.ir.mlir.build import Value
from stepwell.ir.written.kernels import is_memref
from stepwell.ir.written.operands import segments

_LESS = 2  # the predicate `slt` of `arith.cmpi`


def expand_packing(op: Any) -> None:
    source, destination = op.operands[:2]
    is_pack, rank = op.name == "linalg.pack", destination.type.rank
    tiled = list(op.attributes["inner_dims_pos"])
    plain, packed = (source, destination) if is_pack else (destination, source)
    order = list(op.attributes.get("outer_dims_perm", ())) or list(range(plain.type.rank))
    with ir.InsertionPoint(op), op.location:
        tiles = {dim: _dim(packed, plain.type.rank + number) for number, dim in enumerate(tiled)}
        sizes = {dim: _dim(plain, dim) for dim in tiled}
        generic = build.generic([], [(destination, poly.counters(rank))], rank)
        with build.block(generic.regions[0], [destination.type.element_type]):
            counters = [build.value("linalg.index", [], "index", dim=dim) for dim in range(rank)]
            if is_pack:
                index = [counters[order.index(dim)] for dim in range(len(order))]
                for (dim, tile), inner in zip(tiles.items(), counters[len(order) :]):
                    index[dim] = _arith("addi", _arith("muli", index[dim], tile), inner)
                padding = segments(op)[2]
                element = _padded(source, index, sizes, padding[0]) if padding else _element(source, index)
            else:
                outer = [_arith("divui", counters[d], tiles[d]) if d in tiles else counters[d] for d in order]
                element = _element(source, [*outer, *(_arith("remui", counters[d], tiles[d]) for d in tiles)])
            build.operation("linalg.yield", [element])
    for old, new in zip(op.results, generic.results):
        old.replace_all_uses_with(new)
    op.erase()


def _arith(name: str, a: Value, b: Value) -> Value:
    return build.value(f"arith.{name}", [a, b], a.type)


def _dim(array: Value, dim: int) -> Value:
    if (size := array.type.shape[dim]) >= 0:
        return build.constant(size, "index")
    name = "memref.dim" if is_memref(array) else "tensor.dim"
    return build.value(name, [array, build.constant(dim, "index")], "index")


def _element(array: Value, index: Sequence[Value]) -> Value:
    name = "memref.load" if is_memref(array) else "tensor.extract"
    return build.value(name, [array, *index], array.type.element_type)


def _padded(array: Value, index: Sequence[Value], sizes: dict[int, Value], padding: Value) -> Value:
    """An element, or the padding where the index is past one of `sizes`. There the array's last element is read."""
    one = build.constant(1, "index")
    clamped = [_arith("minsi", i, _arith("subi", sizes[d], one)) if d in sizes else i for d, i in enumerate(index)]
    element = _element(array, clamped)
    for dim, size in sizes.items():
        is_inside = build.value("arith.cmpi", [index[dim], size], "i1", predicate=_LESS)
        element = build.value("arith.select", [is_inside, element, padding], element.type)
    return element
