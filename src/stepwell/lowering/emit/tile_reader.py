"""Read the linalg operations of the `tiles` stage back into the loop form."""

import math
from dataclasses import dataclass
from typing import Any

from stepwell.errors import InputError
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Accumulator, Apply, Const, Expr, Index, Load, Tensor
from stepwell.ir.loops.poly import Shape, Size
from stepwell.ir.loops.reader import scalar_attributes
from stepwell.ir.loops.sizes import Sizes
from stepwell.ir.mlir import affine, build
from stepwell.ir.mlir.build import Value
from stepwell.ir.mlir.context import name_of
from stepwell.ir.mlir.vectors import maker_of
from stepwell.lowering.emit.code import PREFETCH, UNSIGNED_LESS

_LINEAR = ("arith.addi", "arith.muli")


class KernelValues:
    """A kernel's values as its operations see them: each `index` a polynomial, and each flat tensor a `Tensor`."""

    def __init__(self, func: Any) -> None:
        arguments, symbols = func.regions[0].blocks[0].arguments, Sizes(func).symbols
        self.name, self.symbols = name_of(func), list(arguments)[: len(symbols)]
        self._indices: dict[Value, Size] = {value: symbol.poly for value, symbol in zip(arguments, symbols)}
        self._tensors: dict[Value, Tensor] = {}

    def tensor(self, value: Value) -> Tensor:
        if value.type.rank != 1:
            raise self.unreadable("it reads or writes a tensor that is not flat")
        if value not in self._tensors:
            self._tensors[value] = Tensor(str(value.type.element_type), (1,))  # only offsets into it matter
        return self._tensors[value]

    def index(self, value: Value) -> Size:
        """An `index` value as a polynomial. Most become one variable with known bounds, to keep polynomials short."""
        if value not in self._indices:
            self._indices[value] = self._evaluate(value)
        return self._indices[value]

    def _evaluate(self, value: Value) -> Size:
        name = maker_of(value)
        if not name:
            loop = value.owner.owner.operation
            if loop.name == "scf.for" and value.arg_number == 0:
                start, stop = (poly.interval(self.index(bound)) for bound in list(loop.operands)[:2])
                return poly.bounded_variable(start[0], stop[1] - 1, value).poly
            return poly.bounded_variable(0 if loop.name == "func.func" else -math.inf, math.inf, value).poly
        if name == "arith.constant":
            return int(value.owner.attributes["value"].value)
        if name not in expr.INDEX_ARITHMETIC:
            return poly.bounded_variable(-math.inf, math.inf, value).poly
        a, b = map(self.index, value.owner.operands)
        size = expr.INDEX_ARITHMETIC[name](a, b)
        is_short = name in _LINEAR and (isinstance(a, int) or isinstance(b, int))
        if is_short or all(atom.kind == "symbol" for atom in poly.variables(size)):
            return size
        return poly.bounded_variable(*poly.interval(size), value).poly

    def shape(self, tile: Value) -> Shape:
        """The sizes of a small tensor, from the `tensor.empty` that it was first written to."""
        while maker_of(tile) == "linalg.generic":
            operands = list(tile.owner.operands)
            tile = operands[len(operands) - len(tile.owner.results) + tile.result_number]
        if maker_of(tile) != "tensor.empty":
            raise self.unreadable("its result does not start from a `tensor.empty`")
        open_sizes = iter(tile.owner.operands)
        return tuple(self.index(next(open_sizes)) if size == build.DYNAMIC else size for size in tile.type.shape)

    def unreadable(self, why: str) -> InputError:
        return InputError(f"kernel {self.name} has a linalg operation that is not in the form of stage `tiles`: {why}")


@dataclass(frozen=True)
class TileOperation:
    sizes: Shape
    parallel: int
    tiles: list[Value]  # what its accumulators stand for
    results: tuple[Expr, ...]
    tensors: dict[Tensor, Value]  # the flat ones that it reads
    prefetches: list[tuple[Size, dict[str, Any]]]  # each one's offset and attributes


def read_tile_operation(op: Any, kernel: KernelValues) -> TileOperation:
    operands, block = list(op.operands), op.regions[0].blocks[0]
    first_output = len(operands) - len(op.results)
    sizes = kernel.shape(operands[-1])
    parallel, reducing = len(sizes), len(op.attributes["iterator_types"]) - len(sizes)
    counters = poly.counters(parallel + reducing)
    expected = [counters[parallel:]] * bool(reducing) + [counters[:parallel]] * (len(operands) - bool(reducing))
    if [affine.from_map(attribute) for attribute in op.attributes["indexing_maps"]] != expected:
        raise kernel.unreadable("its indexing maps are not the identity")
    tiles = slice(first_output, None) if reducing else slice(first_output)
    arguments = list(block.arguments)[tiles]
    body = _BodyReader(kernel, block, {value: Accumulator(n, str(value.type)) for n, value in enumerate(arguments)})
    *operations, end = (inner.operation for inner in block.operations)
    prefetches = []
    for inner in operations:
        if inner.name == PREFETCH:
            attributes = {name: inner.attributes[name] for name in inner.attributes}
            prefetches.append((body.polynomial(inner.operands[0]), attributes))
        elif len(inner.results) == 1:
            body.known[inner.result] = body.operation(inner)
        else:
            raise kernel.unreadable(f"its body holds `{inner.name}`")
    sizes += kernel.shape(operands[0]) if reducing else ()
    results = tuple(map(body.scalar, end.operands))
    return TileOperation(sizes, parallel, operands[tiles], results, body.tensors, prefetches)


class _BodyReader:
    def __init__(self, kernel: KernelValues, block: Any, accumulators: dict[Value, Expr]) -> None:
        self._kernel, self._block, self.known = kernel, block, accumulators
        self.tensors: dict[Tensor, Value] = {}

    def scalar(self, value: Value) -> Expr:
        if value in self.known:
            return self.known[value]
        if str(value.type) == "index":
            return Index(self._kernel.index(value))
        if maker_of(value) != "arith.constant":
            raise self._kernel.unreadable("its body uses a value that is no index, constant or tile")
        return expr.const(value.owner.attributes["value"].value, str(value.type))

    def polynomial(self, value: Value) -> Size:
        index = self.scalar(value)
        if not isinstance(index, Index):
            raise self._kernel.unreadable("a bound or a prefetch depends on data")
        return index.value

    def operation(self, op: Any) -> Expr:
        if op.name == "linalg.index":
            return Index(poly.loop(op.attributes["dim"].value).poly)
        if op.name == "arith.constant":
            return expr.const(op.attributes["value"].value, str(op.result.type))
        if op.name == "tensor.extract":
            return self._load(op, [])
        if op.name == "scf.if":
            return self._padded_load(op)
        if not op.name.startswith(("arith.", "math.", "stepwell.dot")):
            raise self._kernel.unreadable(f"its body holds `{op.name}`")
        operands = map(self.scalar, op.operands)
        return expr.apply(op.name, *operands, type=str(op.result.type), attributes=scalar_attributes(op))

    def _load(self, extract: Any, bounds: list[tuple[Size, Size]], fill: Expr | None = None) -> Load:
        """Read a `tensor.extract` as a load, with a dimension for each tested bound and one for the rest."""
        tensor = self._kernel.tensor(extract.operands[0])
        self.tensors[tensor] = extract.operands[0]
        computed: list[Expr] = []
        offset = _as_polynomial(self.scalar(extract.operands[1]), computed)
        index, shape = [position for position, _ in bounds], [size for _, size in bounds]
        load = Load(tensor, (*shape, 1), (*index, offset - poly.linearize(index, shape)), None, tuple(computed))
        return load.with_padding(range(len(bounds)), fill)

    def _padded_load(self, branch: Any) -> Load:
        inside, outside = ([op.operation for op in region.blocks[0].operations] for region in branch.regions)
        is_load = [op.name for op in inside] == ["tensor.extract", "scf.yield"] and len(outside) == 1
        if not is_load or inside[1].operands[0] != inside[0].result:
            raise self._kernel.unreadable("a branch in its body is not a padded load")
        if not isinstance(fill := self.scalar(outside[0].operands[0]), Const):
            raise self._kernel.unreadable("a load is padded with something other than a constant")
        return self._load(inside[0], self._bounds(branch.operands[0]), fill)

    def _bounds(self, condition: Value) -> list[tuple[Size, Size]]:
        if maker_of(condition) == "arith.andi":
            return [bound for operand in condition.owner.operands for bound in self._bounds(operand)]
        if maker_of(condition) != "arith.cmpi" or condition.owner.attributes["predicate"].value != UNSIGNED_LESS:
            raise self._kernel.unreadable("a branch in its body tests something other than bounds")
        index, size = map(self.polynomial, condition.owner.operands)
        return [(index, size)]


def _as_polynomial(index: Expr, computed: list[Expr]) -> Size:
    """An offset as a polynomial. Its parts that depend on data are appended to `computed`, and become operands."""
    if isinstance(index, Index):
        return index.value
    if isinstance(index, Apply) and index.name in expr.INDEX_ARITHMETIC and not _is_computed_index(index):
        return expr.INDEX_ARITHMETIC[index.name](*(_as_polynomial(arg, computed) for arg in index.args))
    if index not in computed:
        computed.append(index)
    return poly.operand(computed.index(index)).poly


def _is_computed_index(index: Apply) -> bool:
    return index.name == "arith.maxsi" and index.args[1] is Index(0)
