"""The shape analysis: what each `index` value and each argument's dimensions are, in terms of a function's symbols.

A function takes its symbols first, each with a `stepwell.range`. An argument with open dimensions has a
`stepwell.shape`, an affine map from the symbols. Every other shape follows from the operation that makes it.
"""

import math
from collections.abc import Sequence
from typing import Any

from torch_mlir import ir

from stepwell.errors import CompileError
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.poly import Atom, Shape, Size
from stepwell.ir.mlir import affine, build
from stepwell.ir.mlir.build import Value

UNBOUNDED = 2**63 - 1


def symbol_attributes(symbol: Atom) -> dict[str, Any]:
    return {
        "stepwell.range": ir.DenseI64ArrayAttr.get([int(max(symbol.low, -UNBOUNDED)), int(min(symbol.high, UNBOUNDED))])
    }


def shape_attributes(shape: Shape, symbols: int) -> dict[str, Any]:
    return {} if all(isinstance(size, int) for size in shape) else {"stepwell.shape": affine.to_map(shape, 0, symbols)}


def argument_attributes(func: Any) -> list[Any]:
    count = len(func.regions[0].blocks[0].arguments)
    return list(func.attributes["arg_attrs"]) if "arg_attrs" in func.attributes else [{}] * count


def output_arguments(func: Any) -> list[Value]:
    """The arguments that a function writes its results to."""
    pairs = zip(func.regions[0].blocks[0].arguments, argument_attributes(func))
    return [argument for argument, marks in pairs if "stepwell.output" in marks]


class Sizes:
    def __init__(self, func: Any) -> None:
        self.symbols: list[Atom] = []
        self._known: dict[Value, Size] = {}
        self._attributes = dict(zip(func.regions[0].blocks[0].arguments, argument_attributes(func)))
        for argument, attributes in self._attributes.items():
            if "stepwell.range" in attributes:
                low, high = (
                    b if abs(b) < UNBOUNDED else math.copysign(math.inf, b) for b in attributes["stepwell.range"]
                )
                self.symbols.append(poly.symbol(len(self.symbols), low, high))
                self._known[argument] = self.symbols[-1].poly

    def define(self, value: Value, size: Size) -> None:
        self._known[value] = size

    def of_argument(self, argument: Value) -> Shape:
        attributes = self._attributes[argument]
        if "stepwell.shape" in attributes:
            return affine.from_map(attributes["stepwell.shape"], self.symbols)
        if not argument.type.has_static_shape:
            raise CompileError(f"an argument of type {argument.type} needs a `stepwell.shape` attribute")
        return tuple(argument.type.shape)

    def __call__(self, value: Value) -> Size:
        if value not in self._known:
            self._known[value] = self._evaluate(value.owner.operation)
        return self._known[value]

    def mixed(self, static: Sequence[int], dynamic: Sequence[Value]) -> Shape:
        """Merge the static sizes of an operation or a type with the values that stand for the others."""
        rest = iter(dynamic)
        return tuple(self(next(rest)) if size == build.DYNAMIC else size for size in static)

    def _evaluate(self, op: Any) -> Size:
        if op.name == "arith.constant":
            return int(op.attributes["value"].value)
        if op.name == "memref.dim" and op.operands[0] in self._attributes:
            return self.of_argument(op.operands[0])[poly.estimate(self(op.operands[1]))]
        if op.name == "affine.apply":
            operands = [self(operand) for operand in op.operands]
            dims = op.attributes["map"].value.n_dims
            placeholders = [poly.symbol(n, -math.inf) for n in range(len(operands) - dims)]
            binding = poly.bind_loops(operands[:dims]) | dict(zip(placeholders, operands[dims:]))
            return poly.substitute(affine.from_map(op.attributes["map"], placeholders)[0], binding)
        if op.name.startswith("arith.") and len(op.operands) == 2:
            result = expr.apply(op.name, *(expr.Index(self(operand)) for operand in op.operands))
            if isinstance(result, expr.Index):
                return result.value
        raise CompileError(f"a size is computed by `{op.name}`, which the shape analysis does not know")
