"""Read a `func.func` on tensors into a `Function`."""

from dataclasses import dataclass
from typing import Any

from torch_mlir import ir
from torch_mlir.dialects import tensor as _  # noqa: F401  (names the operands of slices and pads)

from stepwell.errors import UnsupportedError
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Accumulator, Expr, Index, Load, Tensor
from stepwell.ir.loops.function import (
    AS_WRITTEN,
    DOT,
    IF,
    REGION,
    VERSIONS,
    WHILE,
    Function,
    Generic,
    Opaque,
    View,
    elementwise,
)
from stepwell.ir.loops.poly import Shape, Size
from stepwell.ir.loops.sizes import Sizes, argument_attributes
from stepwell.ir.mlir import affine
from stepwell.ir.mlir.build import Value
from stepwell.ir.mlir.context import name_of, source_line

KERNEL = "stepwell.kernel"  # the attribute that marks a function as one
_RESHAPES = ("tensor.collapse_shape", "tensor.expand_shape", "tensor.cast")
_DEFAULT_FLAGS = ("#arith.fastmath<none>", "#arith.overflow<none>")


@dataclass(frozen=True)
class _Lazy:
    """A tensor value as an expression of its own indices, so that a view costs nothing until something reads it."""

    shape: Shape
    element: Expr

    def at(self, index: Shape) -> Expr:
        return expr.substitute([self.element], poly.bind_loops(index))[0]


def _whole(tensor: Tensor, shape: Shape) -> _Lazy:
    return _Lazy(shape, expr.load(tensor, shape, poly.counters(len(shape))))


def is_kernel(func: Any) -> bool:
    return KERNEL in func.attributes


def read(func: Any) -> Function:
    """Read a function into the loop form. A kernel that runs as written has none, so only its inputs are read."""
    return _Reader(func).function


class _Reader:
    def __init__(self, func: Any) -> None:
        self.sizes = Sizes(func)
        kept = {name: func.attributes[name] for name in func.attributes if name.startswith("stepwell.")}
        self.function = Function(name_of(func), self.sizes.symbols, is_kernel=is_kernel(func), attributes=kept)
        self.tensors: dict[Value, _Lazy] = {}
        self.scalars: dict[Value, Expr] = {}
        body = func.regions[0].blocks[0]
        for argument, attributes in zip(body.arguments, argument_attributes(func)):
            if isinstance(argument.type, ir.RankedTensorType):
                tensor = Tensor(str(argument.type.element_type), self.sizes.of_argument(argument))
                self.tensors[argument] = _whole(tensor, tensor.shape)
                if "stepwell.output" not in attributes:
                    self.function.inputs.append(tensor)
                if "stepwell.weight" in attributes:
                    self.function.weights.add(tensor)
        for op in body.operations if AS_WRITTEN not in func.attributes else ():
            self._operation(op.operation)

    def _operation(self, op: Any) -> None:
        name = op.name
        if name == "linalg.generic":
            self._generic(op)
        elif name in (IF, WHILE):
            self._control(op)
        elif name == "scf.condition":
            self.function.outputs = [self._flag(op.operands[0])]
        elif name in ("func.return", "scf.yield"):
            self.function.outputs = [self._view(operand) for operand in op.operands]
        elif name.startswith("stepwell."):
            self._opaque(op)
        elif isinstance(op.results[0].type, ir.RankedTensorType):
            self.tensors[op.result] = self._lazy(op)

    def _control(self, op: Any) -> None:
        sizes = (self.sizes(op.operands[0].owner.operands[0]),) if VERSIONS in op.attributes else ()
        operands = (
            () if sizes else (self._flag(op.operands[0]),) if op.name == IF else tuple(map(self._view, op.operands))
        )
        regions = tuple(self._region(region.blocks[0], operands) for region in op.regions)
        regions[1].is_loop_body = op.name == WHILE
        regions[0].is_branch = regions[1].is_branch = op.name == IF
        results = tuple(Tensor(view.tensor.type, view.shape) for view in regions[1].outputs)
        self.function.nodes.append(Opaque(op.name, operands, results, sizes, location=op.location, regions=regions))
        self.tensors.update((value, _whole(tensor, tensor.shape)) for value, tensor in zip(op.results, results))

    def _region(self, block: Any, arguments: tuple[View, ...]) -> Function:
        outer = self.function, self.tensors, self.scalars
        self.function, self.tensors, self.scalars = Function(REGION), dict(self.tensors), dict(self.scalars)
        for value, view in zip(block.arguments, arguments):
            self.function.inputs.append(Tensor(view.tensor.type, view.shape))
            self.tensors[value] = _whole(self.function.inputs[-1], view.shape)
        for op in block.operations:
            self._operation(op.operation)
        region = self.function
        self.function, self.tensors, self.scalars = outer
        return region

    def _flag(self, value: Value) -> View:
        return self._computed(_Lazy((), self._scalar(value)), value.location)

    def _lazy(self, op: Any) -> _Lazy:
        type = op.result.type
        if op.name == "tensor.empty":
            return _Lazy(self.sizes.mixed(type.shape, op.operands), expr.const(0, str(type.element_type)))
        if op.name == "linalg.fill":
            return _Lazy(self.tensors[op.operands[1]].shape, self._scalar(op.operands[0]))
        if op.name in _RESHAPES:
            return _whole(self._view(op.operands[0]).tensor, self._reshaped(op))
        if op.name == "tensor.extract_slice" and type.rank == op.operands[0].type.rank:
            view = op.opview
            offsets = self.sizes.mixed(view.static_offsets, view.offsets)
            steps = self.sizes.mixed(view.static_strides, view.strides)
            index = tuple(o + s * i for o, s, i in zip(offsets, steps, poly.counters(type.rank)))
            return _Lazy(self.sizes.mixed(view.static_sizes, view.sizes), self.tensors[view.source].at(index))
        if op.name == "tensor.pad":
            view = op.opview
            source = self._view(view.source)
            low, high = self.sizes.mixed(view.static_low, view.low), self.sizes.mixed(view.static_high, view.high)
            fill = self._scalar(list(op.regions[0].blocks[0].operations)[-1].operands[0])
            load = source.at([i - before for i, before in zip(poly.counters(type.rank), low)])
            dims = [dim for dim in range(type.rank) if low[dim] != 0 or high[dim] != 0]
            return _Lazy(tuple(a + b + c for a, b, c in zip(low, source.shape, high)), load.with_padding(dims, fill))
        raise _unsupported(op, f"`{op.name}`")

    def _reshaped(self, op: Any) -> Shape:
        source = self.tensors[op.operands[0]].shape
        if op.name == "tensor.expand_shape":
            return self.sizes.mixed(op.attributes["static_output_shape"], op.operands[1:])
        if op.name == "tensor.cast":
            return tuple(size if size >= 0 else old for size, old in zip(op.result.type.shape, source))
        return tuple(poly.product(source[dim.value] for dim in group) for group in op.attributes["reassociation"])

    def _view(self, value: Value) -> View:
        view = self._computed(self.tensors[value], value.location)
        self.tensors[value] = _whole(view.tensor, view.shape)
        return view

    def _computed(self, lazy: _Lazy, location: Any) -> View:
        """The tensor behind a value, which is computed now unless the value is a reshape of one."""
        element = lazy.element
        if isinstance(element, Load) and lazy == _whole(element.tensor, lazy.shape):
            return View(element.tensor, lazy.shape)
        node = elementwise(lazy.shape, element, location)
        self.function.nodes.append(node)
        return View(node.results[0], lazy.shape)

    def _scalar(self, value: Value) -> Expr:
        if value not in self.scalars:
            self.scalars[value] = self._compute(value)
        return self.scalars[value]

    def _compute(self, value: Value) -> Expr:
        type = str(value.type)
        if isinstance(value, ir.BlockArgument):
            return Index(self.sizes(value))
        op = value.owner.operation
        if op.name == "arith.constant":
            return expr.const(op.attributes["value"].value, type)
        if op.name == "tensor.extract":
            return self._view(op.operands[0]).at([self._scalar(index) for index in op.operands[1:]])
        if not op.name.startswith(("arith.", "math.", DOT)):
            raise _unsupported(op, f"`{op.name}` in the body of a linalg operation")
        return expr.apply(op.name, *map(self._scalar, op.operands), type=type, attributes=scalar_attributes(op))

    def _generic(self, op: Any) -> None:
        operands = [self.tensors.get(operand) or _Lazy((), self._scalar(operand)) for operand in op.operands]
        maps = [affine.from_map(attribute) for attribute in op.attributes["indexing_maps"]]
        first_output = len(operands) - len(op.results)
        written = [poly.as_atom(index) for index in maps[-1]]
        parallel = [atom.number for atom in written if atom and atom.kind == "loop"]
        if len(set(parallel)) != len(written) or any(m != maps[-1] for m in maps[first_output:]):
            raise _unsupported(op, "a linalg operation whose results are not indexed by the same distinct loops")

        count = len(op.attributes["iterator_types"])
        order = parallel + [number for number in range(count) if number not in parallel]
        counters = [poly.loop(order.index(number)).poly for number in range(count)]
        if order != sorted(order):
            maps = [tuple(poly.substitute(index, poly.bind_loops(counters)) for index in m) for m in maps]
        size_of: dict[Size, Size] = {}
        for operand, indices in zip(operands, maps):
            size_of.update(zip(indices, operand.shape))
        sizes = tuple(size_of[counter] for counter in poly.counters(count))

        body = op.regions[0].blocks[0]
        elements = [_without_idle_padding(operand.at(indices), sizes) for operand, indices in zip(operands, maps)]
        init = tuple(elements[first_output:]) if count > len(parallel) else ()
        elements[first_output : first_output + len(init)] = [Accumulator(n, e.type) for n, e in enumerate(init)]
        self.scalars.update(zip(body.arguments, elements))
        *inner, last = body.operations
        for part in inner:
            if part.operation.name == "linalg.index":
                self.scalars[part.result] = Index(counters[part.attributes["dim"].value])
            else:
                self._scalar(part.result)
        values = tuple(map(self._scalar, last.operands))
        results = tuple(Tensor(value.type, sizes[: len(parallel)]) for value in values)
        self.function.nodes.append(Generic(sizes, len(parallel), results, values, init, op.location))
        self.tensors.update((value, _whole(tensor, tensor.shape)) for value, tensor in zip(op.results, results))

    def _opaque(self, op: Any) -> None:
        """Read an operation of the `stepwell` dialect, which takes sizes, inputs, and a destination for each result."""
        operands = list(op.operands)
        split = len(operands) - len(op.results)
        sizes = tuple(self.sizes(operand) for operand in operands if operand not in self.tensors)
        inputs = tuple(map(self._view, operands[len(sizes) : split]))
        results = tuple(Tensor(str(v.type.element_type), self.tensors[v].shape) for v in operands[split:])
        attributes = {name: op.attributes[name] for name in op.attributes}
        self.function.nodes.append(Opaque(op.name, inputs, results, sizes, attributes, op.location))
        self.tensors.update((value, _whole(tensor, tensor.shape)) for value, tensor in zip(op.results, results))


def scalar_attributes(op: Any) -> expr.Attributes:
    """The attributes of an operation in a body, as an `Apply` keeps them."""
    texts = ((name, str(op.attributes[name])) for name in op.attributes)
    return tuple((name, text) for name, text in texts if text not in _DEFAULT_FLAGS)


def _without_idle_padding(element: Expr, sizes: Shape) -> Expr:
    if not isinstance(element, Load) or not element.padding:
        return element
    return element.with_padding(
        d for d in element.padded_dims if not poly.stays_within(element.index[d], element.shape[d], sizes)
    )


def _unsupported(op: Any, what: str) -> UnsupportedError:
    return UnsupportedError(f"{what} is not supported, at {source_line(op.location) or 'an unknown location'}")
