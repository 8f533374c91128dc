"""The copies that putting tensors into buffers costs, and their causes."""

from dataclasses import dataclass
from typing import Any

from torch_mlir import ir

from stepwell.ir.loops.function import IF, LAUNCH, WHILE, Function, Opaque, in_place_count
from stepwell.ir.mlir.context import all_operations, run_passes, source_line
from stepwell.lowering.memory.bufferize import one_shot
from stepwell.lowering.memory.lifetimes import Lifetimes
from stepwell.lowering.written.simplify_written import simplify_written


@dataclass(frozen=True)
class Copy:
    where: str
    type: str
    source: str
    why: str


def kernel_copies(name: str, module: ir.Module) -> list[Copy]:
    """Bufferize a kernel's module, and list the copies that this inserts.

    A copy takes the location of its cause, so every operation is first given a location of its own.
    """
    simplify_written(module)
    run_passes(module, one_shot(module, "test-analysis-only", "print-conflicts"))
    causes = []
    for number, op in enumerate(all_operations(module)):
        causes.append((source_line(op.location), _cause(op)))
        op.location = ir.Location.name(str(number))
    # The last two passes drop a tile's copy to itself.
    run_passes(module, one_shot(module), "canonicalize", "cse", "canonicalize")
    copies = (op for op in all_operations(module) if op.name == "memref.copy")
    return [Copy(name, str(op.operands[0].type), *causes[int(source_line(op.location))]) for op in copies]


def _cause(op: Any) -> str:
    if op.name == "memref.copy":
        return "It was written in the kernel."
    if any("CONFL-WRITE" in name for name in op.attributes):
        return f"`{op.name}` writes to a tensor whose old contents are read later, so it gets a copy."
    if op.name in ("tensor.pad", "tensor.insert_slice"):
        return f"`{op.name}` places a tensor inside a larger one, which is another buffer."
    if op.name in ("tensor.collapse_shape", "tensor.expand_shape"):
        return f"`{op.name}` needs contiguous elements, and its operand is a strided view."
    return f"`{op.name}` cannot work in place on its operand."


def host_copies(main: Function) -> list[Copy]:
    """The copies that `plan_memory` and the expansion of a scatter will make between kernels."""
    lifetimes, copies = Lifetimes(main), []
    for node in (node for node in main.walk() if isinstance(node, Opaque)):
        moves: list[tuple[Any, str]] = []
        if node.name == WHILE:
            moves = [(node.operands, "A loop changes its values in place, so it starts from a copy.")]
            moves += [(node.regions[1].outputs, "The loop's body still reads the old value while it writes the new.")]
        elif node.name == IF:
            moves = [(branch.outputs, "Both branches must end in one buffer.") for branch in node.regions]
        elif node.name == LAUNCH and node.attributes["kernel"].value.startswith("scatter"):
            moves = [(node.operands[:1], "The tensor that it scatters into is the caller's, or is read later.")]
        elif node.name == LAUNCH:
            updated = node.operands[: in_place_count(node)]
            moves = [(updated, "The tensor that it updates is the caller's, or is read later.")]
        for views, why in moves:
            for view, result in zip(views, node.results):
                home = lifetimes.home(result)
                if lifetimes.home(view.tensor) is not home and (home, view.tensor) not in lifetimes.overwrites:
                    where = node.attributes["kernel"].value if node.name == LAUNCH else node.name
                    type = f"{result.type}[{', '.join(map(str, result.shape))}]"
                    copies.append(Copy(where, type, source_line(node.location), why))
    return copies
