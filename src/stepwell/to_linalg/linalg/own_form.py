"""Convert a function that was at the `linalg` stage already, once a script has changed some of it."""

from collections.abc import Sequence
from typing import Any

from torch_mlir import ir

from stepwell.ir.loops.expr import Tensor
from stepwell.ir.loops.function import CHECK, RANK, SCAN, SCATTER, SORT, Function
from stepwell.ir.loops.sizes import Sizes, argument_attributes
from stepwell.ir.loops.writer import write
from stepwell.ir.written.kernels import body_of, operations_in
from stepwell.to_linalg.builder.op import Array, Scope, scalar
from stepwell.to_linalg.linalg.lowering import Item, Node

OWN_FORM = "stepwell"  # as the dialect of a module


class OwnEntry:
    """Like `Entry`, for a function that states its symbols, weights and ports itself. It keeps them as they are."""

    def __init__(self, func: Any) -> None:
        sizes = Sizes(func)
        kept = {name: func.attributes[name] for name in func.attributes if name.startswith("stepwell.")}
        function = Function("main", sizes.symbols, attributes=kept)
        self._func, self.scope = func, Scope(function)
        self.items: list[Item] = [scalar(symbol.poly, "i64") for symbol in sizes.symbols]
        for argument, marks in list(zip(body_of(func).arguments, argument_attributes(func)))[len(sizes.symbols) :]:
            tensor = Tensor(str(argument.type.element_type), sizes.of_argument(argument))
            function.inputs.append(tensor)
            function.weights.update([tensor] if "stepwell.weight" in marks else [])
            self.items.append(Array(tensor, tensor.shape, tensor.type))

    def finish(self, results: Sequence[Array]) -> None:
        """Replace all that the module holds by the function that was built."""
        function, body = self.scope.function, body_of(self._func.operation.parent)
        function.outputs = [result.view for result in results]
        self.scope.check_requirements()
        function.drop_dead_nodes()
        old = operations_in(body)
        with ir.InsertionPoint(body), self._func.location:
            write(function)
        for op in old:
            op.erase()


def _own_operation(node: Node, *operands: Array) -> list[Array]:
    count = len(operands) - len(node.source.results)
    attributes = {name: node.attribute(name) for name in node.source.attributes}
    return node.opaque(node.source.name, operands[:count], [(x.shape, x.dtype) for x in operands[count:]], **attributes)


OWN_LOWERINGS = dict.fromkeys((CHECK, RANK, SCAN, SCATTER, SORT), _own_operation)
