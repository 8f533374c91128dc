"""Why kernels begin and end where they do, by the rules of `fuse_elementwise` and `group_kernels`, or are slow."""

from collections.abc import Sequence
from typing import Any

from stepwell.ir.loops.function import DEVICE, LAUNCH, Function, Opaque
from stepwell.ir.mlir.context import origins_with_layers

# The families of kernels that hold one operation, and no linalg.
EXPANDED = ("scan", "sort", "sort_runs", "merge", "rank", "scatter")
# LLVM turns these intrinsics into calls of the C library.
_LIBRARY_CALLS = {
    f"llvm.intr.{name}" for name in "sin cos tan asin acos atan atan2 sinh cosh tanh exp exp2 log log2 pow".split()
}


def family_of(node: Opaque) -> str:
    return str(node.attributes["kernel"].value.rpartition("_")[0]) if node.name == LAUNCH else node.name


def why_together(launch: Opaque, kernel: Function) -> str:
    """Why the operations of a kernel were fused."""
    if DEVICE in kernel.attributes:
        return f"The {launch.attributes['device'].value} takes the contraction, and what follows as far as it can."
    if len(kernel.nodes) == 1 and len(origins_with_layers(launch.location)) <= 1:
        return "Nothing: it is one operation."
    if len(kernel.nodes) == 1:
        return "Views fold into its indices, and an elementwise operation moves into the one operation that reads it."
    if family_of(launch) == "attention":
        return (
            "It is attention: a block of scores goes through the softmax and the second product while it is in cache."
        )
    if family_of(launch) == "pipeline":
        return "A product and its neighbours go line by line, so that the large tensors between them stay in cache."
    if family_of(launch) in ("rows", "transform"):
        return "Each operation needs only its own row of the others, so a row goes through all of them in cache."
    return "What follows the reduction reads each of its results in place, so it runs while they are in registers."


def why_alone(launch: Opaque, readers: Sequence[Opaque], is_returned: bool) -> str:
    """Why a kernel is not one with what reads its result."""
    own, others = family_of(launch), [family_of(reader) for reader in dict.fromkeys(readers)]
    if is_returned:
        return "It is a result of the program."
    if not others:
        return "It is a result of a branch or of a loop's body."
    if len(others) > 1:
        return f"{len(others)} operations read it, and each would have to compute it again."
    if readers[0].name != LAUNCH:
        return f"The host function reads it, for `{others[0]}`."
    if whole := next((family for family in (own, *others) if family in EXPANDED), None):
        return f"A {whole} is a kernel of its own, with its operands and its result in memory."
    if any(family.endswith("_contraction") for family in (own, *others)):
        return "It passes between the CPU and an accelerator, or from one of the accelerator's kernels to the next."
    if others[0] in ("contraction", "window"):
        return f"Its reader is a {others[0]}, which reads each element several times, or in another order."
    if own not in ("elementwise", "gather"):
        return "Its reader needs many of its results at once, or needs them in another order than they are made in."
    return "Its reader takes elements more than once or out of order, or the two together would be too large."


def why_slow(kernel: str, operations: Sequence[Any], opt_level: int) -> str:
    """Why a kernel is not all tuned vector code, given its operations in the llvm dialect. It is empty if it is."""
    family = kernel.rpartition("_")[0]
    calls = {op.attributes["callee"].value for op in operations if op.name == "llvm.call"}
    calls |= {op.name.rpartition(".")[2] for op in operations if op.name in _LIBRARY_CALLS}
    if not opt_level:
        return "At opt_level 0 every kernel is plain loops."
    if family.endswith("_contraction"):
        return ""  # it is an accelerator's, whose calls are commands
    if family in EXPANDED:
        return "Linalg cannot express it, so it is a fixed expansion into loops, and is not tiled for the target."
    if calls:
        return f"It calls the C library for {', '.join(sorted(calls))}, one element at a time: there is no vector code."
    return ""
