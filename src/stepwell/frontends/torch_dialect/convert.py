"""The conversion of a function in the torch backend contract to linalg.

Upstream's conversion is not used: it loses which open dimensions are equal, and aborts the process when a check
fails.
"""

import functools
from typing import Any

from torch_mlir import ir

from stepwell.errors import UnsupportedError
from stepwell.frontends.torch_dialect import dtypes
from stepwell.frontends.torch_dialect.lowering import LOWERINGS, Array, Op
from stepwell.ir import expr
from stepwell.ir.build import Value
from stepwell.ir.context import functions, source_line
from stepwell.ir.expr import Expr, Tensor
from stepwell.ir.function import Function
from stepwell.ir.poly import Shape
from stepwell.ir.sizes import Sizes, argument_attributes
from stepwell.ir.writer import write

BIND_SHAPE = "stepwell.bind_shape"  # gives the open dimensions of a tensor, as integers computed from the symbols
_DTYPES = {spelling: dtype for dtype, spelling in dtypes.SPELLINGS.items()}


def convert_to_linalg(module: ir.Module) -> None:
    for func in functions(module):
        with ir.InsertionPoint(func), func.location:
            write(_Conversion(func).function)
        func.erase()


@functools.cache
def _tensor_type(type: Any) -> tuple[list[str], str] | None:
    text = str(type)  # the bindings have no accessors for the torch dialect's types
    if not text.startswith("!torch.vtensor<["):
        return None
    dims, _, dtype = text.removeprefix("!torch.vtensor<[").removesuffix(">").partition("],")
    if dtype not in _DTYPES:
        raise UnsupportedError(f"tensors of type {dtype} are not supported")
    return dims.split(",") if dims else [], _DTYPES[dtype]


class _Conversion:
    def __init__(self, func: Any) -> None:
        self.function = Function(func.attributes["sym_name"].value, Sizes(func).symbols)
        self._requirements: dict[Expr, str] = {}
        body = func.regions[0].blocks[0]
        operations = [op.operation for op in body.operations]
        self._open_dims = {op.operands[0]: op.operands[1:] for op in operations if op.name == BIND_SHAPE}
        self._values: dict[Value, Any] = {
            argument: symbol.poly for argument, symbol in zip(body.arguments, self.function.symbols)
        }
        for argument, attributes in zip(body.arguments, argument_attributes(func)):
            if argument not in self._values:
                shape, dtype = self._type(argument)
                tensor = Tensor(dtypes.storage(dtype), shape)
                self._values[argument] = Array(tensor, shape, dtype)
                self.function.inputs.append(tensor)
                if "stepwell.weight" in attributes:
                    self.function.weights.add(tensor)
        for op in operations[:-1]:
            if op.name != BIND_SHAPE and (not op.results or op.results[0] not in self._values):
                self._lower(op)
        self.function.outputs = [self._values[operand].view for operand in operations[-1].operands]
        self._check_requirements()
        self.function.drop_dead_nodes()

    def _value(self, value: Value) -> Any:
        if value not in self._values:
            self._lower(value.owner.operation)  # a size that is computed after the tensor that has it
        return self._values[value]

    def _type(self, value: Value) -> tuple[Shape, str]:
        parsed = _tensor_type(value.type)
        if parsed is None:
            return (), ""
        open_dims = iter(self._open_dims.get(value, ()))
        return tuple(self._value(next(open_dims)) if dim == "?" else int(dim) for dim in parsed[0]), parsed[1]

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
            types = [self._type(result) for result in op.results]
            results = LOWERINGS[name](Op(self.function, types, op.location, where, self._requirements), *arguments)
            results = results if isinstance(results, tuple) else [results]
        self._values.update(zip(op.results, results))

    def _check_requirements(self) -> None:
        work, self.function.nodes = self.function.nodes, []
        for condition, where in self._requirements.items():
            if condition is not expr.const(1, "i1"):
                entry = Op(self.function, [], None, where, {})
                entry.check((), lambda _: condition, "InputError", "a size does not fit the shapes that were traced")
        self.function.nodes += work
