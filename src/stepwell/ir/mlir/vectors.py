"""Short ways to create the vector dialect's operations."""

import itertools
from collections.abc import Sequence

from torch_mlir import ir

from stepwell.ir.mlir import build
from stepwell.ir.mlir.build import Value


def is_vector(value: Value) -> bool:
    return isinstance(value.type, ir.VectorType)


def element_type(value: Value) -> str:
    """The type of a vector's elements, or of a scalar."""
    return str(value.type.element_type if is_vector(value) else value.type)


def shuffle(a: Value, b: Value, lanes: Sequence[int], element: str) -> Value:
    return build.value(
        "vector.shuffle", [a, b], f"vector<{len(lanes)}x{element}>", mask=ir.DenseI64ArrayAttr.get(list(lanes))
    )


def extract(vector: Value, lane: int, element: str) -> Value:
    return build.value("vector.extract", [vector], element, static_position=ir.DenseI64ArrayAttr.get([lane]))


def with_lanes(value: Value, lanes: int) -> Value:
    """A vector that is cut to some lanes, or filled up to them with zeros. A scalar stands for one lane."""
    element, width = element_type(value), value.type.shape[0] if is_vector(value) else 1
    if width == lanes:
        return value
    if lanes == 1:
        return extract(value, 0, element)
    type = f"vector<{width}x{element}>"
    value = value if is_vector(value) else build.value("vector.broadcast", [value], type)
    zeros = build.value("vector.broadcast", [build.constant(0, element)], type)
    return shuffle(value, zeros, [min(lane, width) for lane in range(lanes)], element)


def stacked(rows: Sequence[Value], shape: Sequence[int]) -> Value:
    """One vector from smaller ones, which are in row-major order over its leading dimensions, `shape`."""
    type = build.shaped_type("vector", [*shape, *rows[0].type.shape], element_type(rows[0]))
    if all(row == rows[0] for row in rows):
        return build.value("vector.broadcast", [rows[0]], type)
    result = build.value("ub.poison", [], type)
    for position, row in zip(itertools.product(*map(range, shape)), rows):
        result = build.value("vector.insert", [row, result], type, static_position=ir.DenseI64ArrayAttr.get(position))
    return result


def unstacked(vector: Value) -> list[Value]:
    """A vector's innermost rows, in row-major order. Where `stacked` made it, they are the values that it was given."""
    *shape, lanes = vector.type.shape
    type, positions = (
        build.shaped_type("vector", [lanes], element_type(vector)),
        list(itertools.product(*map(range, shape))),
    )
    known: dict[tuple[int, ...], Value] = {}
    while (name := maker_of(vector)) in ("vector.insert", "vector.broadcast"):
        operands = list(vector.owner.operands)
        if operands[0].type != type or len(operands) > 2:
            break
        if name == "vector.broadcast":
            return [known.get(position, operands[0]) for position in positions]
        known.setdefault(tuple(vector.owner.attributes["static_position"]), operands[0])
        vector = operands[1]
    return [
        known[position]
        if position in known
        else build.value("vector.extract", [vector], type, static_position=ir.DenseI64ArrayAttr.get(position))
        for position in positions
    ]


def maker_of(value: Value) -> str:
    """The name of the operation that gives a value, or an empty string for a block's argument."""
    return "" if isinstance(value, ir.BlockArgument) else str(value.owner.operation.name)
