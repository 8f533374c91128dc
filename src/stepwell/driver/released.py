"""Bring a dump that an earlier release wrote up to today's stages and passes."""

from torch_mlir import ir

from stepwell.ir.analysis.dots import usual_types
from stepwell.ir.loops.function import DOT
from stepwell.ir.mlir import build, marks
from stepwell.ir.mlir.context import all_operations, is_within
from stepwell.ir.mlir.marks import mark
from stepwell.ir.mlir.vectors import element_type
from stepwell.lowering.emit.words import dot_by_arithmetic

# A stage and the last pass that had run after it, with what stands in that place today.
_PLACES = {
    ("kernels", "schedule"): ("tiles", "vectorize"),
    ("buffers", "select-dots"): ("buffers", "set-data-layout"),
}
RENAMED_PASSES = {"select-dots": "lower-multipliers"}  # for `stepwell opt`


def upgrade_dump(module: ir.Module, stage_names: list[str]) -> None:
    place = _PLACES.get((mark(module, marks.STAGE), mark(module, marks.PASS)))
    if place and place[0] in stage_names:
        for name, value in zip((marks.STAGE, marks.PASS), place):
            module.operation.attributes[name] = build.attribute(value)
    if marks.DESCRIPTION in module.operation.attributes:
        expand_vector_dots(module)


def expand_vector_dots(module: ir.Module) -> None:
    """A `stepwell.dot` once stayed until the llvm dialect. Outside a linalg body it now becomes arithmetic."""
    for op in all_operations(module):
        if op.name == DOT and not is_within(op, "linalg.generic"):
            left, right = op.operands
            with ir.InsertionPoint(op), op.location:
                types = usual_types(op.attributes["left"].value, element_type(right))
                op.result.replace_all_uses_with(dot_by_arithmetic(left, right, types))
            op.erase()
