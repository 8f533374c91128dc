"""Short ways to create operations at the current insertion point."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any, TypeAlias

from torch_mlir import ir

from stepwell.ir.loops import poly
from stepwell.ir.loops.expr import Apply, Number, is_float
from stepwell.ir.loops.poly import Atom, Shape, Size
from stepwell.ir.mlir import affine

Value: TypeAlias = Any
DYNAMIC = -(2**63)
_create = ir.Operation.create


@cache
def parse_type(text: str) -> Any:
    return ir.Type.parse(text)


@cache
def parse_attribute(text: str) -> Any:
    return ir.Attribute.parse(text)


def shaped_type(kind: str, shape: Sequence[Size], element: str) -> Any:
    return parse_type(f"{kind}<{''.join(f'{size}x' if isinstance(size, int) else '?x' for size in shape)}{element}>")


def attribute(value: Any) -> Any:
    """An attribute from a Python value."""
    if isinstance(value, bool):
        return ir.BoolAttr.get(value)
    if isinstance(value, int):
        return ir.IntegerAttr.get(parse_type("i64"), value)
    if isinstance(value, str):
        return ir.StringAttr.get(value)
    if isinstance(value, dict):
        return ir.DictAttr.get({name: attribute(item) for name, item in value.items()})
    if isinstance(value, list | tuple):
        return ir.ArrayAttr.get([attribute(item) for item in value])
    return value


def operation(
    name: str, operands: Sequence[Value] = (), types: Sequence[Any] = (), regions: int = 0, /, **attributes: Any
) -> Any:
    return _create(name, types, operands, {k: attribute(v) for k, v in attributes.items()} or None, regions=regions)


def value(name: str, operands: Sequence[Value], type: Any, /, **attributes: Any) -> Value:
    types = [parse_type(type) if isinstance(type, str) else type]
    return (operation(name, operands, types, **attributes) if attributes else _create(name, types, operands)).result


def segments(*counts: int) -> Any:
    return ir.DenseI32ArrayAttr.get(counts)


@lru_cache(maxsize=4096)
def _index_attribute(number: int) -> Any:
    return ir.IntegerAttr.get(parse_type("index"), number)


def constant(number: Number, type: str) -> Value:
    if type == "index":
        return _create("arith.constant", [parse_type(type)], (), {"value": _index_attribute(number)}).result
    element = parse_type(type)
    if type == "i1":
        return value("arith.constant", [], element, value=bool(number))
    return value(
        "arith.constant", [], element, value=(ir.FloatAttr if is_float(type) else ir.IntegerAttr).get(element, number)
    )


def intrinsic(name: str, operands: Sequence[Value], type: Any = None) -> Value:
    """Call one of LLVM's intrinsics, and return its result, if it has one."""
    sizes = {"op_bundle_sizes": segments(), "operandSegmentSizes": segments(len(operands), 0)}
    return next(
        iter(operation("llvm.call_intrinsic", operands, [type] if type else [], intrin=name, **sizes).results), None
    )


def apply(expr: Apply, operands: Sequence[Value], type: str) -> Value:
    return value(expr.name, operands, type, **{name: parse_attribute(text) for name, text in expr.attributes})


@contextmanager
def block(region: Any, types: Sequence[Any] = ()) -> Iterator[list[Value]]:
    """Append a block to a region, insert there, and yield its arguments."""
    created = region.blocks.append(*types, arg_locs=[ir.Location.current] * len(types))
    with ir.InsertionPoint(created):
        yield list(created.arguments)


def function(name: str, inputs: Sequence[Any], results: Sequence[Any], /, **attributes: Any) -> Any:
    """A `func.func` with no body yet."""
    signature = ir.TypeAttr.get(ir.FunctionType.get(inputs, results))
    return operation("func.func", [], [], 1, sym_name=name, function_type=signature, **attributes)


def generic(
    inputs: Sequence[tuple[Value, Shape]],
    outputs: Sequence[tuple[Value, Shape]],
    parallel: int,
    reducing: int = 0,
    /,
    **attributes: Any,
) -> Any:
    """A `linalg.generic` with no body yet. Each operand comes with its indices, and the parallel loops are first."""
    kinds, operands = ["parallel"] * parallel + ["reduction"] * reducing, [*inputs, *outputs]
    return operation(
        "linalg.generic",
        [operand for operand, _ in operands],
        [output.type for output, _ in outputs if isinstance(output.type, ir.RankedTensorType)],
        1,
        indexing_maps=[affine.to_map(indices, len(kinds)) for _, indices in operands],
        iterator_types=[parse_attribute(f"#linalg.iterator_type<{kind}>") for kind in kinds],
        operandSegmentSizes=segments(len(inputs), len(outputs)),
        **attributes,
    )


class Indices:
    """Turns polynomials into `index` arithmetic, reusing what is already computed in an enclosing block."""

    def __init__(self, variable: Callable[[Atom], Value]) -> None:
        self._variable = variable
        self._known: dict[Size, Value] = {}

    @contextmanager
    def scope(self) -> Iterator[None]:
        outer = self._known
        self._known = dict(outer)
        yield
        self._known = outer

    def __call__(self, size: Size) -> Value:
        if (known := self._known.get(size)) is None:
            known = self._known[size] = self._emit(size)
        return known

    def mixed(self, sizes: Sequence[Size]) -> tuple[Any, list[Value]]:
        """Sizes as MLIR takes them: an array of the static ones, and values for the others."""
        static = ir.DenseI64ArrayAttr.get([size if isinstance(size, int) else DYNAMIC for size in sizes])
        return static, self.dynamic(sizes)

    def dynamic(self, sizes: Sequence[Size]) -> list[Value]:
        return [self(size) for size in sizes if not isinstance(size, int)]

    def _binary(self, name: str, a: Size, b: Size) -> Value:
        return value(name, [self(a), self(b)], "index")

    def _emit(self, size: Size) -> Value:
        if isinstance(size, int):
            return constant(size, "index")
        if len(size.terms) > 1:
            # The constant goes last, where it folds into an address, and before it the newest variable.
            last = (
                ()
                if () in size.terms
                else max(size.terms, key=lambda monomial: max(poly.variables(poly.Poly({monomial: 1}))))
            )
            term = poly.from_terms({last: size.terms[last]})
            return self._binary("arith.addi", size - term, term)
        ((monomial, factor),) = size.terms.items()
        if factor != 1:
            return self._binary("arith.muli", poly.Poly({monomial: 1}), factor)
        if len(monomial) > 1:
            return self._binary("arith.muli", poly.Poly({monomial[:-1]: 1}), monomial[-1].poly)
        return self._compound(monomial[0]) if monomial[0].args else self._variable(monomial[0])

    def _compound(self, atom: Atom) -> Value:
        a, b = atom.args
        if atom.kind in ("min", "max"):
            return self._binary(f"arith.{atom.kind}si", a, b)
        b = poly.maximum(b, 1)  # a divisor is 0 only where a tensor is empty, and then it must not trap
        if poly.at_most(0, a):
            return self._binary("arith.divui" if atom.kind == "floordiv" else "arith.remui", a, b)
        quotient = self._binary("arith.floordivsi", a, b)
        if atom.kind == "floordiv":
            return quotient
        rest = value("arith.subi", [self(a), value("arith.muli", [quotient, self(b)], "index")], "index")
        return value("arith.remui", [rest, self(b)], "index")  # which changes nothing, but is read back as `atom`
