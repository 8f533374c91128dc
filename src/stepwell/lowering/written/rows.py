"""Take the rows of a vector of several dimensions. A row runs along the last dimension, as a register does."""

import math
from typing import Any

import numpy as np
from torch_mlir import ir

from stepwell.ir.mlir import build
from stepwell.ir.mlir.build import Value
from stepwell.ir.written.kernels import producer_of

MOVES = ("vector.broadcast", "vector.transpose", "vector.shape_cast")


def shape_of(value: Value) -> tuple[int, ...]:
    """A vector's shape, which for a scalar is empty."""
    return tuple(value.type.shape) if isinstance(value.type, ir.VectorType) else ()


class Rows:
    """Reads a vector through the chain of moves that made it, from the value at the start of that chain."""

    def __init__(self, vector: Value) -> None:
        # For each element of the vector, `positions` has its row-major position in the source.
        self._source, self.positions = _source_of(vector)
        self._element, self._made = vector.type.element_type, dict[bytes, Value]()

    def row(self, positions: Any) -> Value:
        """A vector of one dimension, of the elements at some of `positions`."""
        if (key := positions.tobytes()) not in self._made:
            self._made[key] = self._gather(positions, ir.VectorType.get([len(positions)], self._element))
        return self._made[key]

    def _gather(self, positions: Any, type: Any) -> Value:
        if (positions == positions[0]).all():
            return build.value("vector.broadcast", [self._part(positions[0], self._element)], type)
        lanes = shape_of(self._source)[-1]
        if (positions // lanes == positions[0] // lanes).all():
            whole = self._part(positions[0], ir.VectorType.get([lanes], self._element))
            mask = ir.DenseI64ArrayAttr.get((positions % lanes).tolist())
            return build.value("vector.shuffle", [whole, whole], type, mask=mask)
        return build.value("vector.from_elements", [self._part(place, self._element) for place in positions], type)

    def _part(self, position: int, type: Any) -> Value:
        """The source's element at a position, or for a vector type the whole row that holds it."""
        if self._source.type == type:
            return self._source
        index = [int(i) for i in np.unravel_index(position, shape_of(self._source))]
        place = ir.DenseI64ArrayAttr.get(index[:-1] if isinstance(type, ir.VectorType) else index)
        return build.value("vector.extract", [self._source], type, static_position=place)


def _source_of(value: Value) -> tuple[Value, Any]:
    op, shape = producer_of(value), shape_of(value)
    if op is None or op.name not in MOVES:
        return value, np.arange(math.prod(shape)).reshape(shape)
    source, positions = _source_of(op.operands[0])
    if op.name == "vector.transpose":
        return source, positions.transpose(list(op.attributes["permutation"]))
    return source, np.broadcast_to(positions, shape) if op.name == "vector.broadcast" else positions.reshape(shape)


def from_rows(rows: list[Value], type: Any) -> Value:
    """A vector from all its rows, in row-major order."""
    if type.rank == 1:
        return rows[0]
    result = build.value("ub.poison", [], type)
    for index, row in zip(np.ndindex(*type.shape[:-1]), rows):
        result = build.value("vector.insert", [row, result], type, static_position=ir.DenseI64ArrayAttr.get(index))
    return result


def constant_like(number: float, value: Value) -> Value:
    """A constant of a value's type. A vector has the number in every lane."""
    if not isinstance(value.type, ir.VectorType):
        return build.constant(number, str(value.type))
    return build.value("vector.broadcast", [build.constant(number, str(value.type.element_type))], value.type)
