"""The operators that Stepwell itself puts into a language model's step: calls of layers, and uses of a cache."""

from collections.abc import Sequence
from typing import Any

from torch_mlir import ir

from stepwell.ir.loops.function import CALL
from stepwell.ir.loops.poly import Size
from stepwell.to_linalg.builder.op import Array, Op
from stepwell.to_linalg.ops.lowering import lowers
from stepwell.to_linalg.ops.scatter import scatter_slice


@lowers("stepwell.call_layer")
def call_layer(op: Op, name: str, operands: Sequence[Array], *like: Any) -> tuple[Array, ...]:
    return tuple(op.opaque(CALL, operands, op.results, callee=ir.FlatSymbolRefAttr.get(name)))


@lowers("stepwell.write_positions")
def write_positions(op: Op, cache: Array, new: Array, start: Size) -> Array:
    return scatter_slice(op, cache, new, cache.axis(-2), start, 1)


@lowers("stepwell.read_positions")
def read_positions(op: Op, cache: Array, start: Size, count: Size) -> Array:
    return op.result(lambda index: cache.at((*index[:-2], start + index[-2], index[-1])))
