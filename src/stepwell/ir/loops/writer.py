"""Write a `Function` as a `func.func` on tensors, at the current insertion point."""

from collections.abc import Sequence
from typing import Any

from torch_mlir import ir

from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Accumulator, Apply, Const, Expr, Index, Load, Tensor
from stepwell.ir.loops.function import IF, VERSIONS, Function, Generic, Opaque, View
from stepwell.ir.loops.poly import Atom, Shape, Size
from stepwell.ir.loops.sizes import shape_attributes, symbol_attributes
from stepwell.ir.mlir import affine, build
from stepwell.ir.mlir.build import Value, shaped_type


def has_indexing_map(load: Load) -> bool:
    """Whether a load can be an operand of a `linalg.generic`. Any other is a `tensor.extract` in its body."""
    return all(
        affine.is_indexing_expression(poly.split_constant(index)[1])
        and (
            dim not in load.padded_dims
            or not any(atom.args for m in poly.terms(poly.split_constant(index)[1]) for atom in m)
        )
        for dim, index in enumerate(load.index)
    )


def write(function: Function) -> Any:
    symbols, unit = len(function.symbols), ir.UnitAttr.get()
    views = [View(tensor, tensor.shape) for tensor in function.inputs]
    marks = [{"stepwell.weight": unit} if tensor in function.weights else {} for tensor in function.inputs]
    attributes = dict(function.attributes)
    if function.is_kernel:
        views += function.outputs
        marks += [{"stepwell.output": unit}] * len(function.outputs)
        attributes["stepwell.kernel"] = unit
    types = [build.parse_type("index")] * symbols + [_type(view.shape, view.tensor.type) for view in views]
    attributes["arg_attrs"] = [
        *map(symbol_attributes, function.symbols),
        *(mark | shape_attributes(view.shape, symbols) for mark, view in zip(marks, views)),
    ]
    func = build.function(function.name, types, [_type(v.shape, v.tensor.type) for v in function.outputs], **attributes)
    with build.block(func.regions[0], types) as arguments:
        writer = _Writer(arguments[:symbols])
        writer.define(function.inputs, [view.shape for view in views], arguments[symbols:])
        writer.destinations = dict(zip(views[len(function.inputs) :], arguments[symbols + len(function.inputs) :]))
        build.operation("func.return", writer.body(function))
    return func


def _type(shape: Sequence[Size], element: str) -> Any:
    return shaped_type("tensor", shape, element)


def _flag(tensor: Value) -> Value:
    return build.value("tensor.extract", [tensor], "i1")


def is_one(indices: build.Indices, size: Size) -> Value:
    """The condition that chooses between a kernel's versions."""
    return build.value("arith.cmpi", [indices(size), indices(1)], "i1", predicate=0)


class _Writer:
    def __init__(self, symbols: Sequence[Value]) -> None:
        self.destinations: dict[View, Value] = {}
        self._symbols = symbols
        self._indices = build.Indices(self._variable)
        self._values: dict[Tensor, dict[Shape, Value]] = {}
        self._shared: dict[Any, Value] = {}

    def _variable(self, atom: Atom) -> Value:
        return (
            self._symbols[atom.number]
            if atom.kind == "symbol"
            else build.value("linalg.index", [], "index", dim=atom.number)
        )

    def define(self, tensors: Sequence[Tensor], shapes: Sequence[Shape], values: Sequence[Value]) -> None:
        self._values.update((tensor, {shape: value}) for tensor, shape, value in zip(tensors, shapes, values))

    def body(self, function: Function) -> list[Value]:
        """Write a function's operations, and return its outputs."""
        for node in function.nodes:
            with node.location or ir.Location.current:
                if isinstance(node, Generic):
                    self._generic(node)
                else:
                    self._control(node) if node.regions else self._opaque(node)
        return [self.view(output) for output in function.outputs]

    def view(self, view: View) -> Value:
        known = self._values[view.tensor]
        if view.shape not in known:
            known[view.shape] = self._reshape(view.tensor.type, *next(iter(known.items())), view.shape)
        return known[view.shape]

    def _reshape(self, element: str, old: Shape, value: Value, new: Shape) -> Value:
        if 0 in new:
            return self._empty(new, element)
        if len(old) != 1:
            count = poly.product(old)
            if old:
                value = build.value(
                    "tensor.collapse_shape", [value], _type([count], element), reassociation=[list(range(len(old)))]
                )
            else:
                value = self._expand(value, (1,), element, [])
        count = poly.product(new)
        if value.type != _type([count], element):
            value = build.value("tensor.cast", [value], _type([count], element))
        if not new:
            return build.value("tensor.collapse_shape", [value], _type([], element), reassociation=[])
        # Even to one dimension if it is open, since this is what tells the shape analysis its size.
        return (
            value
            if new == (count,) and isinstance(count, int)
            else self._expand(value, new, element, [list(range(len(new)))])
        )

    def _expand(self, value: Value, shape: Shape, element: str, groups: list[list[int]]) -> Value:
        static, dynamic = self._indices.mixed(shape)
        type = _type(shape, element)
        return build.value(
            "tensor.expand_shape", [value, *dynamic], type, reassociation=groups, static_output_shape=static
        )

    def _empty(self, shape: Shape, element: str) -> Value:
        if (shape, element) not in self._shared:
            self._shared[shape, element] = build.value(
                "tensor.empty", self._indices.dynamic(shape), _type(shape, element)
            )
        return self._shared[shape, element]

    def _destination(self, tensor: Tensor, shape: Shape) -> Value:
        given = self.destinations.get(View(tensor, shape))
        return self._empty(shape, tensor.type) if given is None else given

    def _constant(self, constant: Expr) -> Value:
        assert isinstance(constant, Const), "padding is filled with a constant"
        if constant not in self._shared:
            self._shared[constant] = build.constant(constant.value, constant.type)
        return self._shared[constant]

    def _operand(self, load: Load, sizes: Shape) -> tuple[Value, Shape]:
        """A view of a load's tensor, padded and sliced, and the indexing map into that view."""
        value, shape = self.view(View(load.tensor, load.shape)), load.shape
        starts, moving = map(list, zip(*map(poly.split_constant, load.index))) if shape else ([], [])
        reach = [bounds[1] + 1 if (bounds := poly.extent(index, sizes)) else None for index in moving]
        if load.padding:
            low: list[Size] = [0] * len(shape)
            high = low.copy()
            for dim in load.padding.dims:
                needed = reach[dim]
                assert needed is not None
                low[dim] = poly.maximum(0, -starts[dim])
                high[dim] = poly.maximum(0, starts[dim] + needed - shape[dim])
            value, shape = self._pad(value, shape, low, high, load.padding.fill)
            starts = [start + before for start, before in zip(starts, low)]
        # linalg takes the range of a loop from any dimension that it indexes alone, so such a one must fit exactly.
        lengths = [
            needed if needed is not None and poly.as_atom(index) else size - start
            for index, needed, size, start in zip(moving, reach, shape, starts)
        ]
        if tuple(lengths) != shape or any(start != 0 for start in starts):
            (offsets, dynamic_offsets), (counts, dynamic_counts) = (
                self._indices.mixed(starts),
                self._indices.mixed(lengths),
            )
            value = build.value(
                "tensor.extract_slice",
                [value, *dynamic_offsets, *dynamic_counts],
                _type(lengths, load.type),
                static_offsets=offsets,
                static_sizes=counts,
                static_strides=ir.DenseI64ArrayAttr.get([1] * len(shape)),
                operandSegmentSizes=build.segments(1, len(dynamic_offsets), len(dynamic_counts), 0),
            )
        return value, tuple(moving)

    def _pad(self, value: Value, shape: Shape, low: list[Size], high: list[Size], fill: Expr) -> tuple[Value, Shape]:
        padded, filler = tuple(a + b + c for a, b, c in zip(low, shape, high)), self._constant(fill)
        (static_low, dynamic_low), (static_high, dynamic_high) = self._indices.mixed(low), self._indices.mixed(high)
        op = build.operation(
            "tensor.pad",
            [value, *dynamic_low, *dynamic_high],
            [_type(padded, fill.type)],
            1,
            static_low=static_low,
            static_high=static_high,
            operandSegmentSizes=build.segments(1, len(dynamic_low), len(dynamic_high)),
        )
        with build.block(op.regions[0], [build.parse_type("index")] * len(shape)):
            build.operation("tensor.yield", [filler])
        return op.result, padded

    def _initial(self, node: Generic, number: int) -> Value:
        result = node.results[number]
        destination = self._destination(result, node.shape)
        if not node.is_reduction:
            return destination
        start = node.init[number]
        if not isinstance(start, Const):
            self._generic(Generic(node.shape, node.parallel, (result,), (start,)))
            return self.view(View(result, node.shape))
        fill = build.operation(
            "linalg.fill",
            [self._constant(start), destination],
            [destination.type],
            1,
            operandSegmentSizes=build.segments(1, 1),
        )
        with build.block(fill.regions[0], [build.parse_type(result.type)] * 2) as (value, _):
            build.operation("linalg.yield", [value])
        return fill.result

    def _generic(self, node: Generic) -> None:
        parts, count = expr.walk(node.body), len(node.sizes)
        mapped = [part for part in parts if isinstance(part, Load) and has_indexing_map(part)]
        operands = [self._operand(load, node.sizes) for load in mapped]
        elements = [load.type for load in mapped]
        reducing = poly.counters(count)[node.parallel :]
        if not {index for _, indices in operands for index in indices}.issuperset(reducing):
            # As in linalg's pooling operations, a tensor that is never read gives the size of the window.
            operands.append((self._empty(node.sizes[node.parallel :], "i1"), reducing))
            elements.append("i1")
        inputs = len(operands)
        operands += [(self._initial(node, n), poly.counters(node.parallel)) for n in range(len(node.results))]
        gathered = {p: self.view(View(p.tensor, p.shape)) for p in parts if isinstance(p, Load) and p not in mapped}
        constants: dict[Expr, Value] = {part: self._constant(part) for part in parts if isinstance(part, Const)}
        op = build.generic(operands[:inputs], operands[inputs:], node.parallel, len(reducing))
        types = [build.parse_type(name) for name in elements + [result.type for result in node.results]]
        with build.block(op.regions[0], types) as arguments, self._indices.scope():
            values: dict[Expr, Value] = {**constants, **dict(zip(mapped, arguments))}
            for part in parts:
                if isinstance(part, Accumulator):
                    values[part] = arguments[inputs + part.number]
                elif isinstance(part, Index):
                    values[part] = self._indices(part.value)
                elif isinstance(part, Apply):
                    values[part] = build.apply(part, [values[arg] for arg in part.args], part.type)
                elif isinstance(part, Load) and part in gathered:
                    values[part] = self._extract(part, gathered[part], [values[arg] for arg in part.args])
            build.operation("linalg.yield", [values[root] for root in node.body])
        self.define(node.results, [node.shape] * len(node.results), list(op.results))

    def _extract(self, load: Load, tensor: Value, computed: list[Value]) -> Value:
        assert not load.padding, "a padded load has an indexing map"
        indices = build.Indices(
            lambda atom: computed[atom.number] if atom.kind == "operand" else self._indices(atom.poly)
        )
        return build.value("tensor.extract", [tensor, *map(indices, load.index)], load.type)

    def _control(self, node: Opaque) -> None:
        shapes = [result.shape for result in node.results]
        types = [_type(result.shape, result.type) for result in node.results]
        operands = list(map(self.view, node.operands))
        if node.sizes:
            op = build.operation(IF, [is_one(self._indices, *node.sizes)], types, 2, **{VERSIONS: ir.UnitAttr.get()})
        else:
            op = build.operation(node.name, [_flag(*operands)] if node.name == IF else operands, types, 2)
        for number, (region, function) in enumerate(zip(op.regions, node.regions)):
            outer = self._values, self._shared
            self._values, self._shared = {t: dict(known) for t, known in self._values.items()}, dict(self._shared)
            with build.block(region, [] if node.name == IF else types) as arguments, self._indices.scope():
                self.define(function.inputs, shapes, arguments)
                outputs = self.body(function)
                if node.name == IF or number == 1:
                    build.operation("scf.yield", outputs)
                else:
                    build.operation("scf.condition", [_flag(*outputs), *arguments])
            self._values, self._shared = outer
        self.define(node.results, shapes, list(op.results))

    def _opaque(self, node: Opaque) -> None:
        destinations = [self._destination(result, result.shape) for result in node.results]
        operands = [*map(self._indices, node.sizes), *map(self.view, node.operands), *destinations]
        op = build.operation(node.name, operands, [value.type for value in destinations], **node.attributes)
        self.define(node.results, [result.shape for result in node.results], list(op.results))
