"""Put the host functions on buffers: outputs become arguments, and intermediates views of one arena.

@main(symbols..., inputs..., outputs..., arena)
@main_sizes(symbols...) -> (arena bytes, every dimension of every input that is not a weight, and of every output)
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch_mlir import ir

from stepwell.ir.loops.expr import Tensor, bytes_of
from stepwell.ir.loops.function import IF, IN_PLACE, WHILE, WORDS, Function, Opaque, View, in_place_count
from stepwell.ir.loops.poly import Size
from stepwell.ir.loops.reader import read
from stepwell.ir.loops.rewriting import hosts
from stepwell.ir.loops.sizes import shape_attributes, symbol_attributes
from stepwell.ir.loops.writer import is_one
from stepwell.ir.mlir import build
from stepwell.ir.mlir.build import Value
from stepwell.lowering.emit.code import Code
from stepwell.lowering.memory.arena import Plan, plan_arena
from stepwell.lowering.memory.lifetimes import Lifetimes

COPY = "stepwell.copy"  # (bytes, source, destination); if it is marked in place, the two may be one address
TEST = "stepwell.test"  # reads a boolean for a branch or a loop; false once a check has failed


def plan_memory(module: ir.Module) -> None:
    for func in hosts(module):
        function = read(func)
        lifetimes = Lifetimes(function)
        plan = plan_arena(lifetimes)
        with ir.InsertionPoint(func), func.location:
            _write_host(function, lifetimes, plan)
            _write_sizes(function, plan)
        func.erase()


def _memref(view: View) -> Any:
    return build.shaped_type("memref", view.shape, view.tensor.type)


def _offsets(plan: Plan, code: Code) -> tuple[dict[Tensor, Size], Size]:
    """Compute a plan's offsets. Even a lone extremum gets a name, or they would nest as deep as the model is long."""
    return plan.offsets(lambda size: size if isinstance(size, int) else code.variable(code.index(size)))


def _write_host(function: Function, lifetimes: Lifetimes, plan: Plan) -> None:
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
        offsets, _ = _offsets(plan, code)
        buffers: dict[Any, Value] = {view.tensor: argument for view, argument in zip(views, arguments[count:])}
        for tensor, offset in offsets.items():
            operands = [arguments[-1], code.index(offset), *code.index.dynamic(tensor.shape)]
            buffers[tensor] = build.value("memref.view", operands, _memref(View(tensor, tensor.shape)))
        _Body(code, lifetimes, buffers, function.updated_inputs()).write(function)
        build.operation("func.return")


@dataclass(frozen=True)
class _Body:
    code: Code
    lifetimes: Lifetimes
    buffers: dict[Tensor, Value]
    updated: set[Tensor]  # the inputs whose addresses the caller may give for outputs

    def write(self, function: Function) -> None:
        for node in function.nodes:
            assert isinstance(node, Opaque)
            with node.location:
                if node.regions:
                    self._control(node)
                elif node.name != WORDS:  # which only gives memory another name
                    self._copy(node.operands[: in_place_count(node)], node.results)
                    buffers = map(self._buffer, [*(view.tensor for view in node.operands), *node.results])
                    build.operation(node.name, [*map(self.code.index, node.sizes), *buffers], **node.attributes)

    def _buffer(self, tensor: Tensor) -> Value:
        return self.buffers[self.lifetimes.home(tensor)]

    def _test(self, flag: View) -> Value:
        return build.value(TEST, [self._buffer(flag.tensor)], "i1")

    def _copy(self, sources: Sequence[View], destinations: Sequence[Tensor]) -> None:
        for view, tensor in zip(sources, destinations):
            if self.lifetimes.home(view.tensor) is not self.lifetimes.home(tensor):
                size = self.code.index(bytes_of(tensor))
                attributes = {IN_PLACE: True} if view.tensor in self.updated else {}
                build.operation(COPY, [size, self._buffer(view.tensor), self._buffer(tensor)], **attributes)

    def _control(self, node: Opaque) -> None:
        """Write a branch or a loop on buffers. The values that a loop carries live in the buffers of its results."""
        if node.name == WHILE:
            self._copy(node.operands, node.results)
        conditions = [is_one(self.code.index, size) for size in node.sizes]
        conditions += [self._test(flag) for flag in node.operands if node.name == IF]
        op = build.operation(node.name, conditions, [], 2)
        for region, function in zip(op.regions, node.regions):
            with build.block(region), self.code.index.scope():
                self.write(function)
                if node.name == WHILE and not function.is_loop_body:
                    build.operation("scf.condition", [self._test(*function.outputs)])
                else:
                    self._copy(function.outputs, node.results)
                    build.operation("scf.yield")


def _write_sizes(function: Function, plan: Plan) -> None:
    shapes = [tensor.shape for tensor in function.inputs if tensor not in function.weights] + [
        view.shape for view in function.outputs
    ]
    dims: list[Size] = [size for shape in shapes for size in shape]
    index, symbols = build.parse_type("index"), function.symbols
    func = build.function(f"{function.name}_sizes", [index] * len(symbols), [index] * (1 + len(dims)))
    with build.block(func.regions[0], [index] * len(symbols)) as arguments:
        code = Code(arguments, {}, {})
        build.operation("func.return", [code.index(size) for size in (_offsets(plan, code)[1], *dims)])
