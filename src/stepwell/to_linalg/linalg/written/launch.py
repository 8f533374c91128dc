"""Lower the call of a kernel that runs as written to a launch, with the checks that its arrays' shapes need."""

import functools
from dataclasses import replace
from typing import Any

from torch_mlir import ir

from stepwell.errors import InputError
from stepwell.ir.loops.expr import Expr, Tensor
from stepwell.ir.loops.function import IN_PLACE, LAUNCH, Opaque
from stepwell.ir.loops.poly import Shape, Size
from stepwell.ir.mlir import build
from stepwell.ir.mlir.build import Value
from stepwell.ir.mlir.context import position, source_line
from stepwell.ir.written.indices import IndexAnalysis
from stepwell.ir.written.kernels import body_of, operations_in
from stepwell.to_linalg.builder import constants, dtypes
from stepwell.to_linalg.builder.op import Array
from stepwell.to_linalg.linalg.control_flow import boxed, unboxed
from stepwell.to_linalg.linalg.lowering import FALSE, Item, Node
from stepwell.to_linalg.linalg.written.accesses import COVERS, requirements

_LEAST_INDEX = -(2**62)  # that a number from the host may be, where it decides an index


def launch(node: Node, *operands: Item) -> list[Item]:
    module = node.source.parent.parent
    func = ir.SymbolTable(module)[node.attribute("kernel").value]
    arguments = [value for value in body_of(func).arguments if isinstance(value.type, ir.ShapedType)]
    given, outputs = arguments[: len(operands)], arguments[len(operands) :]
    updated, arrays, items = node.attribute(IN_PLACE).value, boxed(node, operands), dict(zip(given, operands))
    shapes = {value: x.shape for value, x in (*zip(given, arrays), *zip(outputs[:updated], arrays))}

    @functools.cache
    def number_in(argument: Value) -> Size | None:
        """A number that is data, such as the bound of a loop, is measured so that it can be checked like a size."""
        item = items.get(argument)
        if not isinstance(item, Expr):
            return None
        return constants.resolve(node, [dtypes.convert(item, item.type, "i64")], _LEAST_INDEX)[0]

    analysis = IndexAnalysis(shapes.__getitem__, number_in)
    for output, value in list(zip(outputs, operations_in(body_of(func))[-1].operands))[updated:]:
        shapes[output] = _known_shape(node, analysis, value)
    for op, condition in list(requirements(func, analysis)):
        access = replace(node, where=f"{op.name} at {source_line(op.location)}")
        if condition is FALSE and COVERS in op.attributes:
            raise InputError(
                f"{position(op.location)}: the script's `vector_sizes` are smaller than the operation here: "
                "each must be at least the size of the tile"
            )
        if condition is FALSE:
            raise access.invalid("reaches outside an array, or has arrays whose shapes do not fit")
        access.require(condition)

    results = [Tensor(node.type_of(result), shapes[output]) for result, output in zip(node.source.results, outputs)]
    symbols = [size for a in arguments for size, static in zip(shapes[a], a.type.shape) if static == build.DYNAMIC]
    attributes = {"kernel": node.attribute("kernel"), "device": "cpu", "loops": _loop_sizes(func, analysis)}
    attributes |= {IN_PLACE: updated} if updated else {}
    views = tuple(x.view for x in arrays)
    node.function.nodes.append(Opaque(LAUNCH, views, tuple(results), tuple(symbols), attributes, node.location))
    return unboxed([Array(tensor, tensor.shape, tensor.type) for tensor in results], node.source.results)


def _known_shape(node: Node, analysis: IndexAnalysis, value: Value) -> Shape:
    shape = tuple(size for size in analysis.shape(value) if size is not None)
    if len(shape) < value.type.rank:
        maker = replace(node, where=f"the code that runs as written at {source_line(node.location)}")
        raise maker.unsupported(f"gives a {value.type} whose size does not follow from the sizes of the inputs")
    return shape


def _loop_sizes(func: Any, analysis: IndexAnalysis) -> str:
    """For profiles: how often each loop of the kernel's first nest runs."""
    counts, op = [], func
    while op := next((inner for inner in operations_in(body_of(op)) if analysis.ranges(inner)), None):
        counts += [values and values.count for values in analysis.ranges(op)]
    return "x".join(str(count) if isinstance(count, int) else "?" for count in counts) or "1"
