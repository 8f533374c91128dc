"""What a multiplier is: some data, and the three steps that compute a register tile's sums with it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from stepwell.errors import InputError
from stepwell.ir.analysis.dots import Operands
from stepwell.ir.mlir import build
from stepwell.ir.mlir.build import Value

NO_MULTIPLIER = "none"  # in a schedule: the body is evaluated as ordinary arithmetic
Tile: TypeAlias = list[list[Value]]  # a list of vectors for each row

# The products whose operands the graph passes can pack into words.
_PACKED = [
    Operands("i16", "i8", "i32", 2),
    Operands("i16", "i16", "i32", 2),
    Operands("u8", "i8", "i32", 4),
    Operands("i8", "u8", "i32", 4),
    Operands("i8", "i8", "i32", 4),
    Operands("bf16", "bf16", "f32", 2),
]


@dataclass(frozen=True)
class Multiplier:
    """One way to multiply a register tile. A subclass gives `step`, and `start` and `finish` if it needs them.

    With a depth of 1, the operands are widened to the total's type before the multiplier sees them. With more, they
    are packed along the depth, and each element that it sees is a word: an integer that holds that many of them.
    """

    name: str  # for the field `multiplier` of a schedule
    operands: Operands
    lanes: int | None = None  # of each vector of totals, if it takes only one width
    rate: float = 1  # its speed, as a multiple of f32 FMA's. Of those that fit a kernel, the fastest is chosen.

    def __post_init__(self) -> None:
        if self.name == NO_MULTIPLIER:
            raise InputError(f"a multiplier cannot be named {NO_MULTIPLIER!r}, which stands for ordinary arithmetic")
        lhs, rhs, total, depth = self.operands
        if not (lhs == rhs == total if depth == 1 else self.operands in _PACKED):
            raise InputError(
                f"no product has the operands of the multiplier {self.name!r}, {tuple(self.operands)}: with a depth "
                f"of 1 its three types must be the same, and otherwise they must be one of "
                f"{', '.join(str(tuple(operands)) for operands in _PACKED)}"
            )

    def takes(self, types: Operands | None, lanes: int) -> bool:
        """Whether this can multiply the given types into vectors of `lanes` totals."""
        return self.operands == types and self.lanes in (None, lanes)

    def start(self, totals: Tile) -> Tile:
        """Put the totals in the instruction's own form, in which they stay for the whole reduction loop."""
        return totals

    def step(self, accumulators: Tile, lhs: Sequence[Value], rhs: Sequence[Value]) -> Tile:
        """Add the products of `lhs`, which has one scalar for each row, and `rhs`, which has one row's vectors."""
        raise NotImplementedError

    def finish(self, accumulators: Tile) -> Tile:
        """Turn the accumulators back into totals."""
        return accumulators


def broadcast(scalar: Value, like: Value) -> Value:
    """A vector with a scalar in each lane, and as many lanes as `like` has."""
    return build.value("vector.broadcast", [scalar], f"vector<{like.type.shape[0]}x{scalar.type}>")
