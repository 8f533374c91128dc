"""What the lowering of an ONNX operator works with: the node, broadcasting, and the registry."""

import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar, cast

from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.poly import Shape, Size
from stepwell.to_linalg.builder.op import Array, Op

# The dtypes, by their numbers in `TensorProto.DataType`.
DTYPES = {1: "f32", 2: "u8", 3: "i8", 4: "u16", 5: "i16", 6: "i32", 7: "i64", 9: "i1", 10: "f16", 11: "f64"}
DTYPES |= {12: "u32", 13: "u64", 16: "bf16", 17: "e4m3fn", 18: "e4m3fnuz", 19: "e5m2", 20: "e5m2fnuz", 21: "uint4"}
DTYPES |= {22: "int4", 23: "e2m1", 24: "e8m0", 25: "uint2", 26: "int2", 27: "e2m3", 28: "e3m2"}
STANDARD_OPSET = 19  # of the operators that ONNX Runtime's own stand for
_signature = functools.cache(inspect.signature)


@dataclass(frozen=True)
class Node(Op):
    """The ONNX node that is being lowered. Its results have no types until `giving` states them."""

    opset: int
    outputs: int
    number: int  # tells it from the model's other nodes
    iterations: tuple[Array, ...]  # the counter of each loop that it is in, from the outermost

    def axis(self, axis: int, rank: int) -> int:
        if not -rank <= axis < max(rank, 1):
            raise self.invalid(f"has axis {axis}, which is out of range for rank {rank}")
        return axis % max(rank, 1)

    def element_type(self, number: int) -> str:
        """The dtype of a number in `TensorProto.DataType`."""
        if number not in DTYPES:
            what = "strings" if number == 8 else f"elements of type {number}"
            raise self.unsupported(f"gives {what}, which are not supported")
        return DTYPES[number]

    def call(self, name: str, /, *inputs: Array | None, **attributes: Any) -> Any:
        """Lower this node as the operator of that name."""
        return self.checked(LOWERINGS[name], *inputs, **attributes)

    def checked(self, lower: Callable[..., Any], /, *inputs: Any, **attributes: Any) -> Any:
        """Call a lowering, or refuse the node if the lowering does not take its inputs and attributes."""
        signature = _signature(lower)
        try:
            given = signature.bind(self, *inputs, **attributes).arguments
        except TypeError as error:
            raise self.unsupported(f"has inputs or attributes that are not supported: {error}") from None
        for name, value in given.items():
            if value is None and signature.parameters[name].annotation is Array:
                raise self.invalid(f"lacks its input {name}")
        return lower(self, *inputs, **attributes)

    def results_of(self, name: str, inputs: Sequence[Any], attributes: dict[str, Any]) -> list[Any]:
        """As `call`, but gives a list even if the operator has one result."""
        results = self.call(name, *inputs, **attributes)
        return [results] if isinstance(results, Array | Items) else list(results)


def in_iteration(op: Op, iteration: Array) -> Node:
    """A loop's node, set up for lowering the body whose counter is `iteration`."""
    node = cast(Node, op)
    return replace(node, iterations=(*node.iterations, iteration))


@dataclass(frozen=True)
class Items:
    """A value of ONNX's sequence type, whose length is known at compile time."""

    arrays: Sequence[Array]
    where: str  # the node that made it


def tensors(op: Op, values: Sequence[Any]) -> list[Array]:
    """Refuse a sequence among some values."""
    for value in values:
        if isinstance(value, Items):
            raise op.unsupported(f"needs a tensor, and has the sequence from {value.where}")
    return list(values)


def _uncapped(size: Size) -> Size:
    """A size without its cap: for `min(n, 512)` it is `n`. Either is 1 just when the other is."""
    atom = poly.as_atom(size)
    if atom and atom.kind == "min":
        for cap, other in (atom.args, atom.args[::-1]):
            if poly.at_most(2, cap):
                return _uncapped(other)
    return size


def common_shape(op: Op, *shapes: Sequence[Size]) -> Shape:
    """The shape that NumPy's broadcasting gives for some shapes. An open size may turn out to be 1."""

    def common(sizes: Sequence[Size]) -> Size:
        fixed, others = {size for size in sizes if isinstance(size, int) and size != 1}, [s for s in sizes if s != 1]
        if len(fixed) > 1:
            raise op.invalid(f"cannot broadcast the shapes {', '.join(str(list(shape)) for shape in shapes)}")
        if len({_uncapped(size) for size in others}) == 1:
            return op.same_size(others)
        result = min(fixed) if fixed else functools.reduce(poly.maximum, others or [1])
        for size in sizes:
            op.require(expr.equal(size, result) | expr.equal(size, 1))
        return result

    return tuple(map(common, itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)))[::-1]


def broadcast(op: Op, x: Array, shape: Sequence[Size]) -> Array:
    """Make `element` able to read an array at any index of a shape that `common_shape` gave."""
    wanted = tuple(1 if size == 1 else full for size, full in zip(x.shape, shape[len(shape) - x.rank :]))
    if wanted == x.shape:
        return x
    steps = [
        1 if _uncapped(size) == _uncapped(full) else poly.minimum(poly.maximum(size - 1, 0), 1)
        for size, full in zip(x.shape, wanted)
    ]
    return op.map(wanted, lambda index: x.at([i * step for i, step in zip(index, steps)]), x.dtype)


Lowering = TypeVar("Lowering", bound=Callable[..., Any])
LOWERINGS: dict[str, Callable[..., Any]] = {}
TAKE_SEQUENCES: set[Callable[..., Any]] = set()


def takes_sequences(function: Lowering) -> Lowering:
    """Let a lowering be given `Items`. Any other refuses them."""
    TAKE_SEQUENCES.add(function)
    return function


def lowers(*names: str) -> Callable[[Lowering], Lowering]:
    """Register the lowering of operators, for every opset. It takes a `Node`, the inputs, and the attributes by name.

    An input that is left out is None, a tensor attribute is an `Array`, and a graph is a `control.Body`. A node is
    refused if it has an attribute that the function does not name. One with no lowering is expanded to its body.
    """

    def register(function: Lowering) -> Lowering:
        LOWERINGS.update(dict.fromkeys(names, function))
        return function

    return register
