"""The multiplier that every processor with fused multiply-adds has."""

from collections.abc import Sequence

from stepwell.ir.analysis.dots import Operands
from stepwell.ir.mlir import build
from stepwell.ir.mlir.build import Value
from stepwell.lowering.multipliers.multiplier import Multiplier, Tile, broadcast


class Fma(Multiplier):
    """An outer product: each row's scalar is broadcast once, and multiplied by each vector."""

    def step(self, accumulators: Tile, lhs: Sequence[Value], rhs: Sequence[Value]) -> Tile:
        def updated(row: list[Value], factor: Value) -> list[Value]:
            return [build.value("math.fma", [factor, vector, total], total.type) for vector, total in zip(rhs, row)]

        return [updated(row, broadcast(scalar, rhs[0])) for row, scalar in zip(accumulators, lhs)]


FMA = tuple(Fma("fma", Operands(type, type, type)) for type in ("f32", "f64"))
