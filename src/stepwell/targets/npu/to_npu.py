"""The `npu` stage: convert the linalg operations of the NPU's kernels, and leave all others as they are.

%0 = linalg.fill(0)                                  %0 = npu.clear
%1 = linalg.generic {sum of products}(%a, %b, %0)    %1 = npu.matmul(%a, %b, %0) {tile_m, tile_n, tile_k}
%2 = linalg.generic {max(x, 0)}(%1)                  %2 = npu.activation(%1) {kind = "relu"}
"""

import functools
from dataclasses import astuple
from typing import Any

from torch_mlir import ir

from stepwell.sdk.patterns import Function, Generic, Rewrite, convert, kernels, read, steps_of
from stepwell.sdk.schedules import build, expr, poly
from stepwell.sdk.targets import CompileError
from stepwell.targets.npu.dialect import ACTIVATIONS, COLUMNWISE
from stepwell.targets.npu.runtime.chip import Chip
from stepwell.targets.npu.tiles import Problem, Window, choose_tiles

_NAME = "library_call"  # where linalg lets a generic operation say what it is
REWRITES = (
    *(Rewrite("linalg.generic", "npu.activation", {_NAME: kind}, {"kind": kind}) for kind in ACTIVATIONS),
    *(Rewrite("linalg.generic", "npu.columnwise", {_NAME: kind}, {"kind": kind}) for kind in COLUMNWISE),
    Rewrite("linalg.generic", "npu.convert", {_NAME: "convert"}),
)


def _body(func: Any) -> list[Any]:
    return [op.operation for op in func.regions[0].blocks[0].operations]


def name_steps(module: ir.Module) -> None:
    """Name each operation after the product by the step that its body computes."""
    for func in kernels(module, "npu"):
        nodes = [node for node in read(func).nodes if isinstance(node, Generic)]
        generics = [op for op in _body(func) if op.name == "linalg.generic"]
        for op, previous, node in zip(generics[1:], nodes, nodes[1:]):
            (source,) = previous.results
            sums = {load: expr.Accumulator(0, load.type) for load in node.loads if load.tensor is source}
            value = expr.replace(node.body, sums)[0]
            steps = steps_of(value, nodes[0].results[0].type, [poly.loop(node.parallel - 1)])
            if steps and len(steps) == 1:
                op.attributes[_NAME] = build.attribute(steps[0].kind)


def convert_kernels(module: ir.Module, chip: Chip) -> None:
    for func in kernels(module, "npu"):
        product = functools.partial(_product, *_product_of(read(func), chip))
        convert(func, ["npu"], ["linalg"], REWRITES, {"linalg.generic": product, "linalg.fill": _clear})
        for op in reversed(_body(func)):
            if op.results and not list(op.result.uses):
                op.erase()


def _clear(fill: Any) -> Any:
    value, total = fill.operands
    is_zero = isinstance(value, ir.OpResult) and getattr(value.owner.attributes.get("value"), "value", 1) == 0
    return build.operation("npu.clear", [total], [total.type]) if is_zero else None


def _product(name: str, attributes: dict[str, Any], generic: Any) -> Any:
    """Replace a reduction by the `npu` operation of a given name, or return None for any other generic.

    The pads and slices before the image are skipped, since the NPU's convolution pads its image itself.
    """
    if "reduction" not in str(generic.attributes["iterator_types"]):
        return None
    left, right, total = generic.operands
    while isinstance(left, ir.OpResult) and left.owner.operation.name in ("tensor.pad", "tensor.extract_slice"):
        left = left.owner.operands[0]
    return build.operation(name, [left, right, total], [total.type], **attributes)


def _product_of(kernel: Function, chip: Chip) -> tuple[str, dict[str, Any]]:
    """The name and the attributes of the `npu` operation that a kernel's first operation becomes."""
    node, result = kernel.nodes[0], kernel.outputs[0].tensor
    if not isinstance(node, Generic) or (len(node.sizes), node.parallel, len(node.loads)) not in ((4, 3, 2), (7, 4, 2)):
        raise CompileError(f"{kernel.name} is for the NPU, but does not start with a matrix product or a convolution")
    left, sizes = node.loads[0], node.sizes
    storage = expr.byte_width(left.type), expr.byte_width(result.type), len(kernel.inputs) - 2
    if node.parallel == 3:
        problem = Problem(1, sizes[1], sizes[2], sizes[3], Window(), *storage)
    else:
        stride, dilation = (
            [poly.estimate(poly.coefficient(left.index[1 + dim], poly.loop(first + dim)) or 1) for dim in range(2)]
            for first in (1, 4)
        )
        window = Window([poly.estimate(size) for size in sizes[4:6]], stride, dilation)
        problem = Problem(sizes[1], sizes[2], sizes[3], sizes[6], window, *storage)
    if not (tiles := choose_tiles(problem, chip)):
        raise CompileError(f"no tile of {kernel.name} fits the NPU's L1 of {chip.l1_bytes} bytes, and its L2")
    if node.parallel == 3:
        return "npu.matmul", {"tile_m": tiles.width, "tile_n": tiles.columns, "tile_k": tiles.channels}
    return "npu.conv2d", {
        "stride": stride,
        "padding": [-poly.estimate(poly.split_constant(index)[0]) for index in left.index[1:3]],
        "dilation": dilation,
        "fill": int(left.padding.fill.value) if left.padding and isinstance(left.padding.fill, expr.Const) else 0,
        "tiles": astuple(tiles),
    }
