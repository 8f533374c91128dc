"""The conversion of a function of ONNX operators to linalg."""

import functools
from typing import Any

from torch_mlir import ir

from stepwell.ir.mlir.build import Value
from stepwell.ir.mlir.context import functions, source_line
from stepwell.to_linalg.builder.constants import constant
from stepwell.to_linalg.builder.entry import Entry
from stepwell.to_linalg.builder.op import Array, Op, Scope
from stepwell.to_linalg.builder.torch_types import tensor_type
from stepwell.to_linalg.onnx.half_precision import HalfPrecision
from stepwell.to_linalg.onnx.lowering import LOWERINGS, TAKE_SEQUENCES, Node, tensors
from stepwell.to_linalg.onnx.small_types import refuse_small_types

OPSET = "torch.onnx_meta.opset_version"  # on the module, and on an operator of a function's body
BODIES = "torch.onnx_meta.bodies"  # the names of the attributes that an operator's regions stand for
PREFIX = "torch.onnx."  # of an operator's own attributes
MOST_RANK = 64  # as in NumPy
_RANDOM = ("onnx.Random", "onnx.Bernoulli", "onnx.Multinomial", "onnx.Dropout")


def convert_onnx(module: ir.Module, rounds_factors: bool) -> None:
    """Lower an ONNX function to linalg. With `rounds_factors`, an f16 model's products take their operands in f16."""
    (func,) = functions(module)
    body = func.regions[0].blocks[0]
    entry = Entry(func, [tensor_type(argument.type) or ((), "") for argument in body.arguments])
    halves = HalfPrecision(entry.scope.function.weights, rounds_factors)
    results = _Conversion(module.operation.attributes[OPSET].value, halves).block(body, entry.scope, entry.arguments)
    entry.scope.check_requirements()  # first, since the scope knows the operations by their positions
    halves.read_in_place(entry.scope.function)
    entry.finish(tensors(Op(entry.scope, [], None, "an output of the model"), results))


class _Conversion:
    def __init__(self, opset: int, halves: HalfPrecision) -> None:
        self._opset, self._halves = opset, halves
        self._values: dict[Value, Any] = {}
        self._numbers: dict[Any, int] = {}  # a body that is lowered twice must draw the same random numbers

    def block(self, block: Any, scope: Scope, arguments: Any, iterations: tuple[Array, ...] = ()) -> list[Array]:
        self._values.update(zip(block.arguments, arguments))
        *operations, end = (op.operation for op in block.operations)
        # A node that repeats another is not lowered again, so the sizes that they measure are known to be equal.
        done: dict[Any, list[Any]] = {}
        for op in operations:
            key = self._key(op)
            if key not in done:
                done[key] = self._lower(op, scope, iterations) if op.name == "torch.operator" else [None]
            self._values.update(zip(op.results, done[key]))
        return [self._values[operand] for operand in end.operands]

    def _key(self, op: Any) -> Any:
        marks = op.attributes
        if len(op.regions) or ("name" in marks and marks["name"].value.startswith(_RANDOM)):
            return op
        inputs = tuple(self._values[operand] for operand in op.operands)
        return tuple((key, marks[key]) for key in marks), inputs, len(op.results)

    def _body(self, block: Any, op: Node, *arguments: Array) -> list[Array]:
        if len(arguments) != len(block.arguments):
            raise op.invalid(f"has a graph that takes {len(block.arguments)} inputs, not {len(arguments)}")
        return self.block(block, op.scope, arguments, op.iterations)

    def _lower(self, op: Any, scope: Scope, iterations: tuple[Array, ...]) -> list[Any]:
        name, marks = op.attributes["name"].value.removeprefix("onnx."), op.attributes
        opset = marks[OPSET].value if OPSET in marks else self._opset
        where, number = f"{name} at {source_line(op.location)}", self._numbers.setdefault(op, len(self._numbers))
        node = Node(scope, [], op.location, where, opset, len(op.results), number, iterations)
        if name not in LOWERINGS:
            raise node.unsupported("is not supported")
        attributes = {key.removeprefix(PREFIX): _attribute(node, marks[key]) for key in marks if key.startswith(PREFIX)}
        for place, region in enumerate(op.regions):
            attributes[marks[BODIES][place].value] = functools.partial(self._body, region.blocks[0])
        inputs = [self._values[operand] for operand in op.operands]
        while inputs and inputs[-1] is None:
            inputs.pop()
        if LOWERINGS[name] not in TAKE_SEQUENCES:
            tensors(node, inputs)
        attributes.pop("consumed_inputs", None)  # opset 1's hint of what may be overwritten
        refuse_small_types(node, name, inputs)
        results = self._halves.lower(node, name, inputs, attributes)
        refuse_small_types(node, name, results)
        for shape in (result.shape for result in results if isinstance(result, Array)):
            if len(shape) > MOST_RANK:
                raise node.unsupported(f"gives a tensor of rank {len(shape)}, and the limit is {MOST_RANK}")
        if len(results) < node.outputs:
            raise node.unsupported(f"has {node.outputs} outputs, of which only {len(results)} are supported")
        return results


def _attribute(node: Node, attribute: Any) -> Any:
    if isinstance(attribute, ir.ArrayAttr):
        return [_attribute(node, item) for item in attribute]
    if isinstance(attribute, ir.DictAttr):
        data = bytes(byte % 256 for byte in attribute["data"])
        return constant(node, data, _attribute(node, attribute["shape"]), attribute["dtype"].value)
    return attribute.value
