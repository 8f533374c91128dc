"""What a program keeps in memory during a call: its weights, its inputs and outputs, and the arena."""

from collections.abc import Iterable
from dataclasses import dataclass

from stepwell.diagnostics.explain.work import value_of
from stepwell.ir.loops import poly
from stepwell.ir.loops.expr import Tensor, bytes_of
from stepwell.ir.loops.function import LAUNCH, Function, Opaque
from stepwell.lowering.memory.arena import plan_arena
from stepwell.lowering.memory.lifetimes import Lifetimes


@dataclass(frozen=True)
class Block:
    """The piece of the arena that holds one tensor, from its first step to its last."""

    offset: int
    bytes: int
    first: int
    last: int
    launch: int | None  # the number of the launch that writes it
    type: str


@dataclass(frozen=True)
class Memory:
    blocks: list[Block]
    steps: int
    weight_bytes: int  # as they are after `prepare`
    port_bytes: int  # of the inputs and the outputs

    @property
    def arena_bytes(self) -> int:
        return max((block.offset + block.bytes for block in self.blocks), default=0)

    @property
    def fullest_launch(self) -> int | None:
        """The number of the launch whose result brings the live intermediates to their peak."""

        def live_bytes(newest: Block) -> int:
            return sum(block.bytes for block in self.blocks if block.first <= newest.first <= block.last)

        written = [block for block in self.blocks if block.launch is not None]
        return max(written, key=live_bytes).launch if written else None


def memory_of(main: Function, sizes: poly.Binding) -> Memory:
    def total(tensors: Iterable[Tensor]) -> int:
        return sum(value_of(bytes_of(tensor), sizes) for tensor in tensors)

    lifetimes = Lifetimes(main)
    offsets, _ = plan_arena(lifetimes).offsets(lambda size: value_of(size, sizes))
    launches = [node for node in main.walk() if isinstance(node, Opaque) and node.name == LAUNCH]
    writers: dict[Tensor, int] = {}
    for number, launch in enumerate(launches):
        for result in launch.results:
            writers.setdefault(lifetimes.home(result), number)
    blocks = []
    for tensor, span in lifetimes.spans.items():
        type = f"{tensor.type}[{', '.join(str(value_of(size, sizes)) for size in tensor.shape)}]"
        offset = value_of(offsets[tensor], sizes)
        blocks.append(Block(offset, total([tensor]), span.first, span.last, writers.get(tensor), type))
    ports = main.returned().union(main.inputs) - main.weights - {new for new, _ in lifetimes.overwrites}
    return Memory(blocks, lifetimes.steps, total(main.weights), total(ports))
