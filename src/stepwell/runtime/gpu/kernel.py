"""What the runtime must know to launch a kernel. Sizes are formulas of its symbols."""

from collections.abc import Sequence
from dataclasses import dataclass

from stepwell.errors import RunError
from stepwell.runtime.formula import Formula, evaluate

NARROW_INDICES = 2**31 - 2**20  # with room for the threads of a last block that lie beyond the end


@dataclass(frozen=True)
class Kernel:
    name: str
    blocks: Formula
    threads: int
    shared_bytes: int
    symbols: int
    operand_bytes: Sequence[Formula]  # the inputs, and then the outputs
    outputs: int
    reach: Sequence[Formula] | None  # bounds on its open indices if those have 32 bits, or None if they have 64
    # For Vulkan:
    bindings: Sequence[int] = ()  # of each operand
    wide_types: Sequence[str] = ()  # which of i64 and f64 it computes in

    def measure(self, symbols: Sequence[int]) -> tuple[int, list[int]]:
        """Return the number of blocks and the bytes of each operand, for given values of the symbols."""
        for bound in self.reach or ():
            if (size := evaluate(bound, [abs(symbol) for symbol in symbols])) > NARROW_INDICES:
                raise RunError(
                    f"kernel {self.name} would count to {size}, but with open sizes a GPU's indices have 32 bits; "
                    "compile the model for these sizes, or split the input"
                )
        return max(0, evaluate(self.blocks, symbols)), [max(0, evaluate(size, symbols)) for size in self.operand_bytes]
