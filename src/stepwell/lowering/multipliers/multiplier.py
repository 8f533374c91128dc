"""What a multiplier is: some data, and the three steps that compute a register tile's sums with it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from stepwell.errors import InputError
from stepwell.ir.analysis.dots import PACKED, Operands, ProductShape
from stepwell.ir.mlir import build
from stepwell.ir.mlir.build import Value

NO_MULTIPLIER = "none"  # in a schedule: the body is evaluated as ordinary arithmetic
Tile: TypeAlias = list[list[Value]]  # a list of vectors for each row


@dataclass(frozen=True)
class Multiplier:
    """One way to multiply a register tile. A subclass gives `step`, and `start` and `finish` if it needs them.

    With a depth of 1, the operands are widened to the total's type before the multiplier sees them. With more, they
    are packed along the depth, and each element that it sees is a word: an integer that holds that many of them.
    """

    name: str  # for the field `multiplier` of a schedule
    operands: Operands
    lanes: int | None = None  # of each vector of totals, if it takes only one width
    rate: float = 1  # its greatest speed, as a multiple of f32 FMA's
    # The rows and the vectors that suit it, if not those that suit FMA.
    tile: tuple[int, int] | None = field(default=None, kw_only=True)
    # Whether it reads its rows from memory, two strips at a time. `tile` then has the most rows of one strip.
    has_strips: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        if self.name == NO_MULTIPLIER:
            raise InputError(f"a multiplier cannot be named {NO_MULTIPLIER!r}, which stands for ordinary arithmetic")
        lhs, rhs, total, depth = self.operands
        if not (lhs == rhs == total if depth == 1 else self.operands in PACKED):
            raise InputError(
                f"no product has the operands of the multiplier {self.name!r}, {tuple(self.operands)}: with a depth "
                f"of 1 its three types must be the same, and otherwise they must be one of "
                f"{', '.join(str(tuple(operands)) for operands in PACKED)}"
            )

    def takes(self, types: Operands | None, lanes: int) -> bool:
        """Whether this can multiply the given types into vectors of `lanes` totals."""
        return self.operands == types and self.lanes in (None, lanes)

    def words(self, count: int) -> int:
        """How many words one step takes of an innermost loop that has `count`, or 0 if it cannot take that loop.

        `count` is 0 if it is open. With more than one word, `step` gets a vector of them for each row, and the vectors
        of each word in turn.
        """
        return 1

    def speed(self, shape: ProductShape) -> float:
        """Its `rate` for one product. Of the multipliers that take a kernel's product, the fastest is chosen."""
        return self.rate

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
