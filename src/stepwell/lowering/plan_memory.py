"""Put the host functions on buffers: outputs become arguments, and intermediates views of one arena.

@main(symbols..., inputs..., outputs..., arena)
@main_sizes(symbols...) -> (arena bytes, every dimension of every input that is not a weight, and of every output)
"""

from typing import Any

from torch_mlir import ir

from stepwell.ir import build
from stepwell.ir.build import Value
from stepwell.ir.function import Function, Opaque, View
from stepwell.ir.poly import Size
from stepwell.ir.reader import read
from stepwell.ir.rewriting import hosts
from stepwell.ir.sizes import shape_attributes, symbol_attributes
from stepwell.lowering.arena import Plan, plan_arena
from stepwell.lowering.code import Code


def plan_memory(module: ir.Module) -> None:
    for func in hosts(module):
        function = read(func)
        plan = plan_arena(function)
        with ir.InsertionPoint(func), func.location:
            _write_host(function, plan)
            _write_sizes(function, plan)
        func.erase()


def _memref(view: View) -> Any:
    return build.shaped_type("memref", view.shape, view.tensor.type)


def _write_host(function: Function, plan: Plan) -> None:
    unit, count = ir.UnitAttr.get(), len(function.symbols)
    views = [View(tensor, tensor.shape) for tensor in function.inputs] + function.outputs
    types = [build.parse_type("index")] * count + [*map(_memref, views), build.parse_type("memref<?xi8>")]
    marks = [*map(symbol_attributes, function.symbols)]
    marks += [
        shape_attributes(t.shape, count) | ({"stepwell.weight": unit} if t in function.weights else {})
        for t in function.inputs
    ]
    marks += [{"stepwell.output": unit}] * len(function.outputs) + [{"stepwell.arena": unit}]
    attributes = function.attributes | {"arg_attrs": marks}
    func = build.function(function.name, types, [], **attributes)
    with build.block(func.regions[0], types) as arguments:
        code = Code(arguments[:count], {}, {})
        offsets, _ = plan.offsets(code.name)
        buffers: dict[Any, Value] = {view.tensor: argument for view, argument in zip(views, arguments[count:])}
        for node in function.nodes:
            assert isinstance(node, Opaque), "a host function only launches and checks"
            with node.location:
                for result in (result for result in node.results if result not in buffers):
                    operands = [arguments[-1], code.index(offsets[result]), *code.index.dynamic(result.shape)]
                    buffers[result] = build.value("memref.view", operands, _memref(View(result, result.shape)))
                tensors = [*(view.tensor for view in node.operands), *node.results]
                build.operation(
                    node.name, [*map(code.index, node.sizes), *(buffers[t] for t in tensors)], **node.attributes
                )
        build.operation("func.return")


def _write_sizes(function: Function, plan: Plan) -> None:
    shapes = [tensor.shape for tensor in function.inputs if tensor not in function.weights] + [
        view.shape for view in function.outputs
    ]
    dims: list[Size] = [size for shape in shapes for size in shape]
    index, symbols = build.parse_type("index"), function.symbols
    func = build.function(f"{function.name}_sizes", [index] * len(symbols), [index] * (1 + len(dims)))
    with build.block(func.regions[0], [index] * len(symbols)) as arguments:
        code = Code(arguments, {}, {})
        build.operation("func.return", [code.index(size) for size in (plan.offsets(code.name)[1], *dims)])
