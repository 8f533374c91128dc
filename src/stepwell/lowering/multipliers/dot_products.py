"""Multipliers for the instructions that add to each lane the dot product of two words' parts."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from stepwell.ir.mlir import build
from stepwell.ir.mlir.build import Value
from stepwell.lowering.emit.words import parts_of
from stepwell.lowering.multipliers.multiplier import Multiplier, Tile, broadcast


@dataclass(frozen=True)
class DotProduct(Multiplier):
    """An LLVM intrinsic that takes the totals, and the parts of the left and the right words."""

    intrinsic: str = field(kw_only=True)

    def step(self, accumulators: Tile, lhs: Sequence[Value], rhs: Sequence[Value]) -> Tile:
        right_parts = [self._right_parts(vector) for vector in rhs]

        def updated(row: list[Value], word: Value) -> list[Value]:
            left = parts_of(broadcast(word, rhs[0]), self.operands.lhs)
            return [self._added(total, left, right) for total, right in zip(row, right_parts)]

        return [updated(row, word) for row, word in zip(accumulators, lhs)]

    def _right_parts(self, words: Value) -> Value:
        return parts_of(words, self.operands.rhs)

    def _added(self, total: Value, left: Value, right: Value) -> Value:
        return build.intrinsic(self.intrinsic, [total, left, right], total.type)


class SwappedDotProduct(DotProduct):
    """The same intrinsic with its factors exchanged, for one whose two factors have different types."""

    def _added(self, total: Value, left: Value, right: Value) -> Value:
        return super()._added(total, right, left)


class PairProduct(DotProduct):
    """The x86 instruction `pmaddwd`, which takes 16 bits on both sides, and does not accumulate."""

    def _right_parts(self, words: Value) -> Value:
        parts = super()._right_parts(words)
        if self.operands.rhs == "i16":
            return parts
        return build.value("arith.extsi", [parts], f"vector<{parts.type.shape[0]}xi16>")

    def _added(self, total: Value, left: Value, right: Value) -> Value:
        pairs = build.intrinsic(self.intrinsic, [left, right], total.type)
        return build.value("arith.addi", [total, pairs], total.type)
