"""The conversion of a function in the torch backend contract to linalg.

Upstream's conversion is not used: it loses which open dimensions are equal, and aborts the process when a check
fails.
"""

import functools
from typing import Any

from torch_mlir import ir

from stepwell.errors import UnsupportedError
from stepwell.ir.loops.expr import Expr, Tensor
from stepwell.ir.loops.function import LAYER, PORTS, UPDATES, WRITES_EARLY, Function
from stepwell.ir.loops.poly import Shape
from stepwell.ir.loops.sizes import Sizes, argument_attributes
from stepwell.ir.loops.writer import write
from stepwell.ir.mlir.build import Value
from stepwell.ir.mlir.context import all_operations, functions, name_of, source_line
from stepwell.to_linalg.builder import dtypes
from stepwell.to_linalg.builder.op import Array, Op, Scope
from stepwell.to_linalg.builder.torch_types import tensor_type
from stepwell.to_linalg.ops.lowering import LOWERINGS

BIND_SHAPE = "stepwell.bind_shape"  # gives the open dimensions of a tensor, as integers computed from the symbols
MEASURED = "stepwell.measured"  # on a symbol that depends on data: the first operation that has it gives its value


def convert_torch(module: ir.Module) -> None:
    for func in functions(module):
        with ir.InsertionPoint(func), func.location:
            write(_Conversion(func).function)
        func.erase()


class _Conversion:
    def __init__(self, func: Any) -> None:
        self.function = Function(name_of(func), Sizes(func).symbols)
        # The ports are those of a dump that is compiled as a file.
        kept = (name for name in (PORTS, UPDATES, LAYER, WRITES_EARLY) if name in func.attributes)
        self.function.attributes = {name: func.attributes[name] for name in kept}
        self._scope = Scope(self.function)
        body = func.regions[0].blocks[0]
        self._open_dims = {op.operands[0]: op.operands[1:] for op in all_operations(func) if op.name == BIND_SHAPE}
        self._values: dict[Value, Any] = {
            argument: symbol.poly for argument, symbol in zip(body.arguments, self.function.symbols)
        }
        for argument, attributes in zip(body.arguments, argument_attributes(func)):
            if MEASURED in attributes:
                self._scope.measured[self.function.symbols[argument.arg_number]] = False
            if argument not in self._values:
                shape, dtype = self._type(argument)
                tensor = Tensor(dtypes.storage(dtype), shape)
                self._values[argument] = Array(tensor, shape, dtype)
                self.function.inputs.append(tensor)
                if "stepwell.weight" in attributes:
                    self.function.weights.add(tensor)
        self.function.outputs = [result.view for result in self._block(body)]
        self._scope.check_requirements()
        self.function.drop_dead_nodes()

    def _block(self, block: Any) -> list[Array]:
        *operations, end = (op.operation for op in block.operations)
        for op in operations:
            if op.name != BIND_SHAPE and (not op.results or op.results[0] not in self._values):
                self._lower(op)
        return [self._values[operand] for operand in end.operands]

    def _body(self, block: Any, inner: Op, *arguments: Array) -> list[Array]:
        outer, self._scope = self._scope, inner.scope
        self._values.update(zip(block.arguments, arguments))
        results = self._block(block)
        self._scope = outer
        return results

    def _value(self, value: Value) -> Any:
        if value not in self._values:
            self._lower(value.owner.operation)  # a size that is computed after the tensor that has it
        return self._values[value]

    def _type(self, value: Value) -> tuple[Shape, str]:
        parsed = tensor_type(value.type)
        if parsed is None:
            return (), ""
        open_dims = iter(self._open_dims.get(value, ()))
        return tuple(self._value(next(open_dims)) if dim is None else dim for dim in parsed[0]), parsed[1]

    def _lower(self, op: Any) -> None:
        name = op.attributes["name"].value if op.name == "torch.operator" else op.name
        name = name.removeprefix("torch.")
        arguments = [self._value(operand) for operand in op.operands]
        if name.startswith("constant."):
            results = op.attributes["value"].value if "value" in op.attributes else None
            results = [results]
        elif name == "prim.ListConstruct":
            results = [arguments]
        else:
            where = f"{name} at {line}" if (line := source_line(op.location)) else name
            if name not in LOWERINGS:
                raise UnsupportedError(f"{where} is not supported")
            with_data = any(isinstance(argument, Expr) for argument in arguments)
            lower = (with_data and LOWERINGS.get(f"{name}.with_data")) or LOWERINGS[name]
            types = [self._type(result) for result in op.results]
            bodies = [functools.partial(self._body, region.blocks[0]) for region in op.regions]
            results = lower(Op(self._scope, types, op.location, where), *arguments, *bodies)
            results = results if isinstance(results, tuple) else [results]
        self._values.update(zip(op.results, results))
