"""Create StableHLO operations. Each change of shape takes its `dynamic_` form where a size is open."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch_mlir import ir

from stepwell.errors import UnsupportedError
from stepwell.ir.loops import poly
from stepwell.ir.loops.expr import Number, Tensor, is_float
from stepwell.ir.loops.function import View
from stepwell.ir.loops.poly import Atom, Shape, Size
from stepwell.ir.mlir import build
from stepwell.ir.mlir.build import Value
from stepwell.runtime.arrays import Bytes


@dataclass(frozen=True)
class Array:
    value: Value
    type: str
    shape: Shape
    origin: "Array | None" = None  # the array that this one is a reshape of


def tensor_type(shape: Sequence[Size], element: str) -> Any:
    return build.shaped_type("tensor", shape, element)


def is_fixed(*sizes: Size) -> bool:
    return all(isinstance(size, int) for size in sizes)


def integers(values: Sequence[Size]) -> Any:
    return ir.DenseI64ArrayAttr.get(list(values))


def numbering(kind: str, **fields: Any) -> Any:
    """The attribute that says which dimension of a dot, a gather or a scatter has which role."""
    return build.parse_attribute(f"#stablehlo.{kind}<{', '.join(f'{k} = {v}' for k, v in fields.items() if v != [])}>")


def emit(name: str, operands: Sequence[Array], type: str, shape: Sequence[Size], /, **attributes: Any) -> Array:
    value = build.value(f"stablehlo.{name}", [x.value for x in operands], tensor_type(shape, type), **attributes)
    return Array(value, type, tuple(shape))


def pointwise(name: str, *operands: Array) -> Array:
    return emit(name, operands, operands[-1].type, operands[-1].shape)


def convert(x: Array, type: str, name: str = "convert") -> Array:
    return x if x.type == type else emit(name, [x], type, x.shape)


def reinterpret(x: Array, type: str) -> Array:
    return convert(x, type, "bitcast_convert")


def compare(relation: str, a: Array, b: Array) -> Array:
    direction = build.parse_attribute(f"#stablehlo<comparison_direction {relation.upper()}>")
    return emit("compare", [a, b], "i1", a.shape, comparison_direction=direction)


def scalar(number: Number, type: str) -> Array:
    element = (ir.FloatAttr if is_float(type) else ir.IntegerAttr).get(build.parse_type(type), number)
    return emit("constant", [], type, (), value=ir.DenseElementsAttr.get_splat(tensor_type((), type), element))


def constant(data: Bytes, type: Any) -> Value:
    if str(type.element_type) == "i1":
        elements = ir.DenseElementsAttr.get(data.view(bool).reshape(type.shape))
    else:
        elements = ir.DenseElementsAttr.get(data, type=type)
    return build.value("stablehlo.constant", [], type, value=elements)


def transpose(x: Array, order: Sequence[int]) -> Array:
    if list(order) == sorted(order):
        return x
    return emit("transpose", [x], x.type, [x.shape[dim] for dim in order], permutation=integers(order))


def concatenate(parts: Sequence[Array], dim: int) -> Array:
    if len(parts) == 1:
        return parts[0]
    shape = list(parts[0].shape)
    shape[dim] = sum(part.shape[dim] for part in parts)
    return emit("concatenate", parts, parts[0].type, shape, dimension=dim)


@dataclass(frozen=True)
class Region:
    arguments: Sequence[tuple[str, Shape]]  # the type and shape of each
    body: Callable[..., Sequence[Array]]


def with_regions(
    name: str,
    operands: Sequence[Array],
    results: Sequence[tuple[str, Shape]],
    regions: Sequence[Region],
    /,
    **attributes: Any,
) -> list[Array]:
    types = [tensor_type(shape, type) for type, shape in results]
    op = build.operation(f"stablehlo.{name}", [x.value for x in operands], types, len(regions), **attributes)
    for created, region in zip(op.regions, regions):
        with build.block(created, [tensor_type(shape, type) for type, shape in region.arguments]) as values:
            returned = region.body(*(Array(value, *like) for value, like in zip(values, region.arguments)))
            build.operation("stablehlo.return", [x.value for x in returned])
    return [Array(value, *like) for value, like in zip(op.results, results)]


def loop(
    start: Sequence[Array], test: Callable[..., Sequence[Array]], step: Callable[..., Sequence[Array]]
) -> list[Array]:
    state = [(x.type, x.shape) for x in start]
    return with_regions("while", start, state, [Region(state, test), Region(state, step)])


@dataclass
class Code:
    """A module that is being written, and the values of the tensors and symbols that it has so far."""

    module: ir.Module
    tensors: dict[Tensor, Array] = field(default_factory=dict)
    symbols: dict[Atom, Array] = field(default_factory=dict)
    decompositions: dict[tuple[str, str], str] = field(default_factory=dict)  # symbol names, by function and type

    def view(self, view: View) -> Array:
        return self.reshape(self.tensors[view.tensor], view.shape)

    def full(self, shape: Sequence[Size], number: Number, type: str) -> Array:
        return self.broadcast(scalar(number, type), shape, [])

    def reshape(self, x: Array, shape: Sequence[Size]) -> Array:
        if x.shape == tuple(shape):
            return x
        if x.origin:
            return self.reshape(x.origin, shape)
        if 0 in shape:
            return self.full(shape, 0, x.type)
        if is_fixed(*x.shape, *shape):
            return Array(emit("reshape", [x], x.type, shape).value, x.type, tuple(shape), x)
        return Array(emit("dynamic_reshape", [x, self.sizes(shape)], x.type, shape).value, x.type, tuple(shape), x)

    def broadcast(self, x: Array, shape: Sequence[Size], dims: Sequence[int]) -> Array:
        """Broadcast `x` to a shape. `dims` says, in ascending order, where each of its dimensions goes."""
        if all(size == 1 for dim, size in enumerate(shape) if dim not in dims):
            return self.reshape(x, shape)
        if is_fixed(*shape):
            return emit("broadcast_in_dim", [x], x.type, shape, broadcast_dimensions=integers(dims))
        return emit(
            "dynamic_broadcast_in_dim", [x, self.sizes(shape)], x.type, shape, broadcast_dimensions=integers(dims)
        )

    def iota(self, shape: Sequence[Size], dim: int) -> Array:
        if is_fixed(*shape):
            return emit("iota", [], "i64", shape, iota_dimension=dim)
        return emit("dynamic_iota", [self.sizes(shape)], "i64", shape, iota_dimension=dim)

    def slice(self, x: Array, starts: Sequence[Size], steps: Sequence[Size], shape: Sequence[Size]) -> Array:
        if tuple(shape) == x.shape:
            return x
        limits = [
            poly.maximum(start + (count - 1) * step + 1, start) for start, step, count in zip(starts, steps, shape)
        ]
        if not is_fixed(*x.shape, *starts, *steps, *shape):
            return emit("real_dynamic_slice", [x, *map(self.sizes, (starts, limits, steps))], x.type, shape)
        first, last, strides = map(integers, (starts, limits, steps))
        return emit("slice", [x], x.type, shape, start_indices=first, limit_indices=last, strides=strides)

    def pad(self, x: Array, fill: Array, low: Sequence[Size], high: Sequence[Size]) -> Array:
        shape, between = tuple(a + b + c for a, b, c in zip(low, x.shape, high)), [0] * len(low)
        if shape == x.shape:
            return x
        if not is_fixed(*low, *high):
            return emit("dynamic_pad", [x, fill, *map(self.sizes, (low, high, between))], x.type, shape)
        before, after, inside = map(integers, (low, high, between))
        return emit(
            "pad", [x, fill], x.type, shape, edge_padding_low=before, edge_padding_high=after, interior_padding=inside
        )

    def sizes(self, sizes: Sequence[Size]) -> Array:
        """Emit a vector of sizes, in the form that the dynamic operations take."""
        parts = [self.reshape(self.polynomial(size, (), self.symbol), [1]) for size in sizes]
        return concatenate(parts, 0) if parts else self.full([0], 0, "i64")

    def symbol(self, atom: Atom) -> Array:
        if atom not in self.symbols:
            raise UnsupportedError(
                "cannot export a size that is not integer arithmetic on the inputs' sizes; fix the open dimensions"
            )
        return self.symbols[atom]

    def polynomial(self, size: Size, shape: Shape, variable: Callable[[Atom], Array]) -> Array:
        """Emit an index as an i64 tensor of a shape. `variable` gives each loop counter or symbol at that shape."""

        def of(part: Size) -> Array:
            if isinstance(part, int):
                return self.full(shape, part, "i64")
            products = (
                functools.reduce(
                    functools.partial(pointwise, "multiply"),
                    [*map(factor, monomial), *([of(scale)] if scale != 1 or not monomial else [])],
                )
                for monomial, scale in sorted(part.terms.items(), reverse=True)
            )
            return functools.reduce(functools.partial(pointwise, "add"), products)

        def factor(atom: Atom) -> Array:
            if not atom.args:
                return variable(atom)
            a, b = atom.args
            if atom.kind in ("min", "max"):
                return pointwise(f"{atom.kind}imum", of(a), of(b))
            dividend, divisor = of(a), of(poly.maximum(b, 1))
            if poly.at_most(0, a):
                return pointwise("divide" if atom.kind == "floordiv" else "remainder", dividend, divisor)
            rest = pointwise("remainder", pointwise("add", pointwise("remainder", dividend, divisor), divisor), divisor)
            return rest if atom.kind == "mod" else pointwise("divide", pointwise("subtract", dividend, rest), divisor)

        return of(size)
