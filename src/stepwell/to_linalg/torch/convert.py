"""The conversion of a function in the torch backend contract to linalg.

Upstream's conversion is not used: it loses which open dimensions are equal, and aborts the process when a check
fails.
"""

import functools
from typing import Any

from torch_mlir import ir

from stepwell.errors import UnsupportedError
from stepwell.ir.loops.expr import Tensor
from stepwell.ir.loops.function import LAYER, PORTS, UPDATES, WRITES_EARLY, Function
from stepwell.ir.loops.poly import Shape
from stepwell.ir.loops.sizes import Sizes, argument_attributes
from stepwell.ir.loops.writer import write
from stepwell.ir.mlir.build import Value
from stepwell.ir.mlir.context import all_operations, functions, name_of, source_line
from stepwell.runtime.signature import RANDOM_KEY
from stepwell.to_linalg.builder import dtypes
from stepwell.to_linalg.builder.complex_arrays import Complex, as_pairs, from_pairs, pairs_type
from stepwell.to_linalg.builder.entry import as_dict
from stepwell.to_linalg.builder.op import Array, Op, Scope
from stepwell.to_linalg.builder.torch_types import tensor_type
from stepwell.to_linalg.ops.lowering import LOWERINGS, lowering_of
from stepwell.to_linalg.torch.complex_tensors import COMPLEX_LOWERINGS

BIND_SHAPE = "stepwell.bind_shape"  # gives the open dimensions of a tensor, as integers computed from the symbols
MEASURED = "stepwell.measured"  # on a symbol that depends on data: the first operation that has it gives its value


def convert_torch(module: ir.Module) -> None:
    for func in functions(module):
        with ir.InsertionPoint(func), func.location:
            write(_Conversion(func).function)
        func.erase()


def _has_complex(value: Any) -> bool:
    return any(map(_has_complex, value)) if isinstance(value, list) else isinstance(value, Complex | complex)


class _Conversion:
    def __init__(self, func: Any) -> None:
        self.function = Function(name_of(func), Sizes(func).symbols)
        # The ports are those of a dump that is compiled as a file.
        kept = (name for name in (PORTS, UPDATES, LAYER, WRITES_EARLY) if name in func.attributes)
        self.function.attributes = {name: func.attributes[name] for name in kept}
        self._scope = Scope(self.function)
        body, outside = func.regions[0].blocks[0], Op(self._scope, [], func.location, "the model")
        self._open_dims = {op.operands[0]: op.operands[1:] for op in all_operations(func) if op.name == BIND_SHAPE}
        self._values: dict[Value, Any] = {
            argument: symbol.poly for argument, symbol in zip(body.arguments, self.function.symbols)
        }
        for argument, attributes in zip(body.arguments, argument_attributes(func)):
            if MEASURED in attributes:
                self._scope.measured[self.function.symbols[argument.arg_number]] = False
            if argument not in self._values:
                shape, dtype = pairs_type(*self._type(argument))
                tensor = Tensor(dtypes.storage(dtype), shape)
                self._take(outside, argument, Array(tensor, shape, dtype))
                self.function.inputs.append(tensor)
                if "stepwell.weight" in attributes:
                    self.function.weights.add(tensor)
        self.function.outputs = [result.view for result in self._block(body, outside)]
        self._scope.check_requirements()
        self.function.drop_dead_nodes()
        if self._scope.random_operators:
            self._take_random_key()

    def _take_random_key(self) -> None:
        """Add the runtime's random key to the inputs, before the weights."""
        function = self.function
        function.inputs.insert(len(function.inputs) - len(function.weights), self._scope.random_key)
        if PORTS in function.attributes:
            ports = as_dict(function.attributes[PORTS])
            key = {"name": RANDOM_KEY.name, "dtype": RANDOM_KEY.dtype}
            function.attributes[PORTS] = ports | {"inputs": [*ports["inputs"], key]}

    def _take(self, op: Op, argument: Value, array: Array) -> None:
        self._values[argument] = from_pairs(op, array, self._type(argument)[1])

    def _block(self, block: Any, around: Op) -> list[Array]:
        *operations, end = (op.operation for op in block.operations)
        for op in operations:
            if op.name != BIND_SHAPE and (not op.results or op.results[0] not in self._values):
                self._lower(op)
        return [as_pairs(around, self._values[operand]) for operand in end.operands]

    def _body(self, block: Any, inner: Op, *arguments: Array) -> list[Array]:
        outer, self._scope = self._scope, inner.scope
        for argument, array in zip(block.arguments, arguments):
            self._take(inner, argument, array)
        results = self._block(block, inner)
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
            types = [self._type(result) for result in op.results]
            is_complex = _has_complex(arguments) or any(dtype in dtypes.COMPLEX for _, dtype in types)
            if name not in (COMPLEX_LOWERINGS if is_complex else LOWERINGS):
                raise UnsupportedError(f"{where} is not supported{' on complex numbers' * is_complex}")
            lower = COMPLEX_LOWERINGS[name] if is_complex else lowering_of(name, arguments)
            bodies = [functools.partial(self._body, region.blocks[0]) for region in op.regions]
            results = lower(Op(self._scope, types, op.location, where), *arguments, *bodies)
            results = results if isinstance(results, tuple) else [results]
        self._values.update(zip(op.results, results))
