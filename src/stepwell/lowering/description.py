"""What the shared schedules need to know of a processor."""

from dataclasses import dataclass

from stepwell.ir.loops.expr import byte_width
from stepwell.lowering.multipliers.fma import FMA
from stepwell.lowering.multipliers.multiplier import Multiplier


@dataclass(frozen=True)
class Core:
    vector_bytes: int
    registers: int  # vector registers
    has_fma: bool
    l1_bytes: int
    l2_bytes: int
    # The same on every recent core of Intel's, AMD's and Arm's, near enough.
    latency: int = 4  # cycles of an FMA
    issue: int = 2  # FMAs, and loads, that start in a cycle
    line_bytes: int = 64
    multipliers: tuple[Multiplier, ...] = ()  # besides FMA
    register_constraint: str = ""  # inline assembly's name for a vector register, if steps are to be fenced

    @property
    def all_multipliers(self) -> tuple[Multiplier, ...]:
        return (*self.multipliers, *(FMA if self.has_fma else ()))

    def lanes(self, type: str) -> int:
        """The elements in a vector. Narrow types get no more than f32, since they are mostly computed in it."""
        return max(1, self.vector_bytes // max(4, byte_width(type)))

    @property
    def least_tile_work(self) -> int:
        """How many scalar operations take about 2 µs, several times the cost of handing a piece to a thread."""
        return 6000 * self.issue * self.lanes("f32")


SCALAR = Core(vector_bytes=4, registers=16, has_fma=False, l1_bytes=32 << 10, l2_bytes=256 << 10)  # for plain loops
