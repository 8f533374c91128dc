"""What the GPU schedules need to know of a device."""

from dataclasses import dataclass

from stepwell.ir.loops import poly
from stepwell.ir.loops.expr import byte_width
from stepwell.ir.loops.poly import Size

VECTOR_BYTES = 16  # the widest access of one thread
LINE_BYTES = 128


@dataclass(frozen=True)
class Gpu:
    subgroup: int  # threads that can exchange values by shuffles; 1 if that is not known
    shared_bytes: int  # for one block
    most_threads: int  # in one block
    multiprocessors: int
    # Multiply-adds of one multiprocessor in a cycle: in f32, and in half precision by each matrix instruction.
    multiply_adds: int
    matrix: tuple[tuple[str, int], ...] = ()
    async_copies: bool = False  # from global to shared memory, past the registers
    has_exp2: bool = False  # an instruction for powers of two
    registers: int = 256  # of one thread
    vector_bytes: int = VECTOR_BYTES

    @property
    def threads(self) -> int:
        """How many threads it takes to hide the latency of memory."""
        return self.multiprocessors * 1024

    def width(self, length: Size, type: str, max_width: int = 8) -> int:
        """How many neighbouring elements a thread takes at once, so that lines of this length hold whole vectors."""
        width = min(max_width, max(1, self.vector_bytes // byte_width(type)))
        while poly.exact_quotient(length, width) is None:
            width //= 2
        return width


def power_of_two_above(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def power_of_two_below(count: int) -> int:
    return 1 << max(count, 1).bit_length() - 1


def powers_of_two(least: int, most: int) -> list[int]:
    return [1 << bit for bit in range(most.bit_length()) if 1 << bit >= least]
