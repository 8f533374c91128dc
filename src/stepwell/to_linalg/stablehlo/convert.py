"""The conversion of a StableHLO module to linalg. Calls and composites are inlined.

Upstream's conversion is not used: it leaves `while`, `case`, `sort` and `scatter` behind, and loses which open
dimensions are equal.
"""

import functools
import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch_mlir import ir

from stepwell.errors import CompileError, UnsupportedError
from stepwell.ir.loops.expr import Expr, Tensor
from stepwell.ir.loops.function import ARGUMENT
from stepwell.ir.mlir.build import Value
from stepwell.ir.mlir.context import all_operations, functions, name_of, run_passes, source_line
from stepwell.to_linalg.builder.complex_arrays import Complex, as_pairs, from_pairs
from stepwell.to_linalg.builder.entry import Entry
from stepwell.to_linalg.builder.op import Array, Op, Scope
from stepwell.to_linalg.stablehlo.attributes import named_attributes, tensor_type
from stepwell.to_linalg.stablehlo.complex_tensors import COMPLEX_LOWERINGS, complex_constant
from stepwell.to_linalg.stablehlo.floor_division import divided, may_divide
from stepwell.to_linalg.stablehlo.lowering import LOWERINGS, Node, Region

DIALECTS = ("stablehlo", "chlo", "mhlo")
_GROUPING = ("tuple", "get_tuple_element")  # which do not look at their operands
_SPELLINGS = {"topk": "top_k"}


def is_stablehlo(module: ir.Module) -> bool:
    """Whether a module is StableHLO. One that only returns its arguments is known by JAX's attribute on it."""
    return "mhlo.num_replicas" in module.operation.attributes or any(
        op.name.partition(".")[0] in DIALECTS for op in all_operations(module)
    )


def convert_stablehlo(module: ir.Module) -> None:
    """Convert a module to linalg. Its entry is `main`, or else its only public function."""
    _expand_chlo(module)
    named = {name_of(func): func for func in functions(module)}
    public = [name for name, func in named.items() if _text(func, "sym_visibility") in ("", "public")]
    if "main" not in named and len(public) != 1:
        raise CompileError(f"the module needs a function `main`, or else one public function, not {len(public)}")
    func = named["main" if "main" in named else public[0]]
    if not len(func.regions[0].blocks):
        raise CompileError("the entry function has no body")
    body = func.regions[0].blocks[0]
    entry = Entry(func, [tensor_type(value.type, f"argument {value.arg_number}") for value in body.arguments])
    outside = Op(entry.scope, [], func.location, "the entry function")
    results = _Conversion(named, entry.arguments).block(body, outside, *entry.arguments)
    if "res_attrs" in func.attributes and any(isinstance(result, tuple) for result in results):
        del func.attributes["res_attrs"]  # they are not those of the flattened results
    entry.finish(list(_flattened(results)))


def _expand_chlo(module: ir.Module) -> None:
    """Have upstream expand what we have no lowering for. The rest is hidden from it under MHLO's name."""
    chlo_operations = [op for op in all_operations(module) if op.name.startswith("chlo.")]
    kept = [op for op in chlo_operations if _short(op.name) in LOWERINGS and not any(map(_is_complex, op.results))]
    if len(kept) == len(chlo_operations):
        return
    for op in kept:
        marks, types = {name: op.attributes[name] for name in op.attributes}, [value.type for value in op.results]
        with ir.InsertionPoint(op), op.location:
            hidden = ir.Operation.create(f"mhlo.{_short(op.name)}", types, list(op.operands), marks)
        for old, new in zip(op.results, hidden.results):
            old.replace_all_uses_with(new)
        op.erase()
    run_passes(module, "func.func(chlo-legalize-to-stablehlo)")


def _short(name: str) -> str:
    dialect, _, rest = name.partition(".")
    return _SPELLINGS.get(rest, rest) if dialect in DIALECTS else name


def _text(op: Any, name: str) -> str:
    return str(op.attributes[name].value) if name in op.attributes else ""


def _flattened(values: Sequence[Any]) -> Iterator[Array]:
    for value in values:
        if value is None:
            raise UnsupportedError("a token among the results is not supported")
        yield from _flattened(value) if isinstance(value, tuple) else [value]


def _located(op: Any, caller: Op) -> Any:
    """The location to give an operation. One in a library's function takes its caller's, which has the user's line."""
    if op.name == "stablehlo.constant":  # JAX moves these to the top, and gives them no line of their own
        op = next((use.owner for use in op.result.uses), op)
    has_line, caller_has_line = (re.search(r":\d+$", source_line(owner.location)) for owner in (op, caller))
    return op.location if has_line or (source_line(op.location) and not caller_has_line) else caller.location


def _is_complex(value: Value) -> bool:
    return isinstance(value.type, ir.ShapedType) and isinstance(value.type.element_type, ir.ComplexType)


def _conformed(node: Node, result: Any, dims: Sequence[int | None]) -> Any:
    if isinstance(result, Complex):
        real, imag = (node.conform(part, dims) for part in (result.real, result.imag))
        return result if real is result.real and imag is result.imag else Complex(real, imag)
    return node.conform(result, dims) if isinstance(result, Array) else result


def _region(block: Any, convert: Callable[..., Sequence[Array]]) -> Region:
    *operations, end = block.operations
    arguments, results = list(block.arguments), list(end.operands)
    is_combiner = (
        len(operations) == 1
        and len(arguments) == 2
        and set(operations[0].operands) == set(arguments)
        and list(operations[0].results) == results
    )

    def with_pairs(caller: Op, *given: Array) -> list[Array]:
        """Convert the block, which complex tensors enter and leave as their pairs."""
        types = (tensor_type(value.type, caller.where)[1] if _is_complex(value) else "" for value in arguments)
        values = convert(caller, *(from_pairs(caller, array, dtype) for array, dtype in zip(given, types)))
        return [as_pairs(caller, value) for value in values]

    return Region(
        with_pairs,
        _short(operations[0].operation.name) if is_combiner else "",
        [arguments.index(result) if result in arguments else None for result in results],
    )


_signature = functools.cache(inspect.signature)


class _Conversion:
    def __init__(self, named: dict[str, Any], arguments: Sequence[Array]) -> None:
        self._functions, self._arguments = named, arguments
        self._values: dict[Value, Any] = {}  # arrays, tuples of them, and None for a token
        self._uniform: dict[Tensor, Expr] = {}
        self._calling: list[str] = []

    def block(self, block: Any, caller: Op, *arguments: Any) -> list[Any]:
        self._values.update(zip(block.arguments, arguments))
        *operations, end = (op.operation for op in block.operations)
        for op in operations:
            results = self._lower(op, caller.scope, _located(op, caller))
            self._values.update(zip(op.results, results))
        return [self._values[operand] for operand in end.operands]

    def _body(self, name: str, caller: Op) -> Any:
        if name not in self._functions or len(self._functions[name].regions[0].blocks) != 1:
            raise caller.unsupported(f"calls @{name}, which has no body of one block")
        return self._functions[name].regions[0].blocks[0]

    def _call(self, name: str, caller: Op, *arguments: Any) -> list[Any]:
        if name in self._calling:
            raise caller.unsupported(f"is not supported: @{name} calls itself")
        self._calling.append(name)
        try:
            return self.block(self._body(name, caller), caller, *arguments)
        finally:
            self._calling.pop()

    def _lower(self, op: Any, scope: Scope, location: Any) -> Sequence[Any]:
        name, title, operands = _short(op.name), op.name, [self._values[operand] for operand in op.operands]
        is_complex = name not in _GROUPING and any(map(_is_complex, (*op.operands, *op.results)))
        if name in ("custom_call", "composite"):
            target = _text(op, "call_target_name" if name == "custom_call" else "name")
            title = f"{title} @{target}"
            if name == "custom_call" or (target.startswith("chlo.") and _short(target) in LOWERINGS and not is_complex):
                name = _short(target) if _short(target) != target else f"@{target}"
        caller = Op(scope, [], location, f"{title} at {line}" if (line := source_line(location)) else title)
        if name in ("func.call", "composite"):
            callee = _text(op, "callee" if name == "func.call" else "decomposition")
            size = may_divide(callee, operands) and divided(self._node(op, caller, callee), *operands)
            return size or self._call(callee, caller, *operands)
        if name == ARGUMENT:
            return [self._arguments[op.attributes["number"].value]]
        if name == "constant" and is_complex:
            return [complex_constant(self._node(op, caller), op)]
        if not (lower := (COMPLEX_LOWERINGS if is_complex else LOWERINGS).get(name)):
            raise caller.unsupported(f"is not supported{' on complex numbers' * is_complex}")
        node, signature = self._node(op, caller), _signature(LOWERINGS.get(name, lower))
        attributes = named_attributes(op, list(signature.parameters)[1:])
        try:
            signature.bind(node, *operands, **attributes)
        except TypeError as error:
            raise node.unsupported(f"has operands or attributes that are not supported: {error}") from None
        results = lower(node, *operands, **attributes)
        results = [results] if isinstance(results, Array | Complex) else results
        return [_conformed(node, result, dims) for result, dims in zip(results, node.declared)]

    def _node(self, op: Any, caller: Op, *called: str) -> Node:
        types = [
            tensor_type(value.type, caller.where) if isinstance(value.type, ir.ShapedType) else ([], "")
            for value in op.results
        ]
        if "called_computations" in op.attributes:
            called += tuple(name.value for name in op.attributes["called_computations"])
        regions = [_region(part.blocks[0], functools.partial(self.block, part.blocks[0])) for part in op.regions]
        regions += [_region(self._body(name, caller), functools.partial(self._call, name)) for name in called]
        return Node(
            caller.scope,
            [((), dtype) for _, dtype in types],
            caller.location,
            caller.where,
            [dims for dims, _ in types],
            regions,
            self._uniform,
        )
