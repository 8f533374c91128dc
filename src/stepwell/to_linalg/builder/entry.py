"""Begin and end the conversion of a function whose types do not say which of its open dimensions are equal.

An argument may have a `stepwell.name`, a `stepwell.weight` mark, and in `stepwell.dims` a name for each of its open
dimensions: those of one name are equal. One of bytes may have one of the small types in `stepwell.dtype`. The shape
in a `stepwell.example` fixes them all. A result may have a `stepwell.name`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from torch_mlir import ir

from stepwell.ir.loops import poly
from stepwell.ir.loops.expr import Tensor
from stepwell.ir.loops.function import CONSTANTS, PORTS, Function
from stepwell.ir.loops.poly import Size
from stepwell.ir.loops.sizes import argument_attributes
from stepwell.ir.loops.writer import write
from stepwell.ir.mlir import build
from stepwell.runtime.signature import RANDOM_KEY
from stepwell.to_linalg.builder import dtypes
from stepwell.to_linalg.builder.complex_arrays import Complex, as_pairs, from_pairs, pairs_type
from stepwell.to_linalg.builder.op import Array, Op, Scope

NAME, DIMS, DTYPE = "stepwell.name", "stepwell.dims", "stepwell.dtype"
EXAMPLE = "stepwell.example"


class Entry:
    def __init__(
        self, func: Any, types: Sequence[tuple[Sequence[int | None], str]], aliases: Mapping[str, str | int] = {}
    ) -> None:
        """Start to convert a function.

        `types` has each argument's shape, with None for an open dimension, and its dtype. `aliases` has, by name, the
        open dimensions that are known to equal another or a number.
        """
        self._aliases = aliases
        self._func, self.scope = func, Scope(Function("main"))
        self._outside = Op(self.scope, [], func.location, "the entry function")
        self.symbols: dict[str, Size] = {}
        self._inputs: list[dict[str, str]] = []
        self.arguments = [
            self._argument(*type, marks, _name(marks, f"input_{number}"))
            for number, (type, marks) in enumerate(zip(types, argument_attributes(func)))
        ]

    def _argument(self, dims: Sequence[int | None], dtype: str, marks: Any, name: str) -> Any:
        function, names = self.scope.function, iter([item.value for item in marks[DIMS]] if DIMS in marks else ())
        dims = list(marks[EXAMPLE]) if EXAMPLE in marks else dims
        shape = tuple(
            self._symbol(next(names, "") or f"{name}_{n}") if size is None else size for n, size in enumerate(dims)
        )
        dtype = marks[DTYPE].value if DTYPE in marks else dtype
        shape, part = pairs_type(shape, dtype)
        function.inputs.append(Tensor(dtypes.storage(part), shape))
        if "stepwell.weight" in marks:
            function.weights.add(function.inputs[-1])
        else:
            self._inputs.append({"name": name, "dtype": dtypes.NAMES[dtype]})
        return from_pairs(self._outside, Array(function.inputs[-1], shape, part), dtype)

    def _symbol(self, name: str) -> Size:
        if name in self._aliases:
            return other if isinstance(other := self._aliases[name], int) else self._symbol(other)
        if name not in self.symbols:
            self.scope.function.symbols.append(poly.symbol(len(self.symbols)))
            self.symbols[name] = self.scope.function.symbols[-1].poly
        return self.symbols[name]

    def finish(self, results: Sequence[Array | Complex]) -> None:
        """Replace all that the module holds by the function that was built, as `main`."""
        function, module = self.scope.function, self._func.operation.parent
        function.outputs = [as_pairs(self._outside, result).view for result in results]
        self.scope.check_requirements()
        function.drop_dead_nodes()
        if self.scope.random_key in function.captured():
            function.inputs.insert(len(self._inputs), self.scope.random_key)
            self._inputs.append({"name": RANDOM_KEY.name, "dtype": RANDOM_KEY.dtype})
        tables = function.captured()
        function.inputs += tables
        function.weights.update(tables)
        marks = (
            list(self._func.attributes["res_attrs"]) if "res_attrs" in self._func.attributes else [{}] * len(results)
        )
        outputs = [
            {"name": _name(result_marks, f"output_{number}"), "dtype": dtypes.NAMES[result.dtype]}
            for number, (result, result_marks) in enumerate(zip(results, marks))
        ]
        function.attributes[PORTS] = {"symbols": list(self.symbols), "inputs": self._inputs, "outputs": outputs}
        if tables:
            data = (self.scope.constants[tensor].view("int8") for tensor in tables)
            module.attributes[CONSTANTS] = build.attribute([ir.DenseElementsAttr.get(part) for part in data])
        body = module.regions[0].blocks[0]
        old = list(body.operations)
        with ir.InsertionPoint(body), self._func.location:
            write(function)
        for op in old:
            op.erase()


def _name(marks: Any, default: str) -> str:
    return str(marks[NAME].value) if NAME in marks else default


def mark_ports(func: Any, kind: str, marks: Sequence[Mapping[str, Any]]) -> None:
    """Add to the attributes of each argument ("arg_attrs") or result ("res_attrs")."""
    old = func.attributes[kind] if kind in func.attributes else [()] * len(marks)
    func.attributes[kind] = build.attribute([as_dict(a) | dict(b) for a, b in zip(old, marks)])


def as_dict(marks: Any) -> dict[str, Any]:
    return {item.name: item.attr for item in marks}
