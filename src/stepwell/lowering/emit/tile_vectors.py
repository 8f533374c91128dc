"""Replace the linalg operations in a tiled kernel by vectors, which keep each tile in registers."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch_mlir import ir

from stepwell.ir.analysis import idioms
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Expr, Index
from stepwell.ir.loops.nest import Nest, Store
from stepwell.ir.loops.poly import Atom, Size
from stepwell.ir.mlir import build
from stepwell.ir.mlir.build import Value
from stepwell.ir.mlir.context import all_operations
from stepwell.lowering.description import Core
from stepwell.lowering.emit import vector_math
from stepwell.lowering.emit.accumulate import blocking_for
from stepwell.lowering.emit.code import PREFETCH, Code
from stepwell.lowering.emit.elementwise import Lines
from stepwell.lowering.emit.tile_operations import IN_REGISTERS, LANES, STORE, UNROLL
from stepwell.lowering.emit.tile_reader import KernelValues, TileOperation, read_tile_operation
from stepwell.lowering.emit.tile_reduction import RegisterTile, TileReduction
from stepwell.lowering.emit.vectorizer import Lanes, Vectorizer
from stepwell.lowering.multipliers.contracts import MULTIPLIER
from stepwell.lowering.multipliers.matching import product_in
from stepwell.lowering.multipliers.multiplier import NO_MULTIPLIER
from stepwell.lowering.schedules.fields import Fields

_ROW, _COLUMN = poly.loop(0), poly.loop(1)


def vectorize_tiles(func: Any, core: Core) -> None:
    operations = [op for op in all_operations(func) if op.name == "linalg.generic" and LANES in op.attributes]
    vectorizer = _TileVectorizer(KernelValues(func), core)
    for op in operations:
        with ir.InsertionPoint(op), op.location:
            vectorizer.replace(op)
    for op in reversed(operations):
        if any(list(result.uses) for result in op.results):
            raise vectorizer.kernel.unreadable("only another such operation, or a store, may use its result")
        operands = dict.fromkeys(op.operands)  # after `cse`, one `tensor.empty` may be several of them
        op.erase()
        for empty in (value for value in operands if not isinstance(value, ir.BlockArgument)):
            if empty.owner.operation.name == "tensor.empty" and not list(empty.uses):
                empty.owner.operation.erase()


class _TileVectorizer:
    def __init__(self, kernel: KernelValues, core: Core) -> None:
        self.kernel, self._core = kernel, core
        self._registers: dict[tuple[Value, int], list[Value]] = {}  # the vectors of each tile, by it and their lanes
        # The operations of one block share the indices that they have computed.
        self._blocks: dict[Any, tuple[Code, dict[Size, Size]]] = {}

    def replace(self, op: Any) -> None:
        operation = read_tile_operation(op, self.kernel)
        results = vector_math.expand(operation.results, self._core)
        stores, old_stores = self._stores(op, results)
        if op.block not in self._blocks:
            self._blocks[op.block] = Code(self.kernel.symbols, {}, {}), {}
        code, names = self._blocks[op.block]
        code.use_tensors(operation.tensors, {store.tensor: old.operands[2] for store, old in zip(stores, old_stores)})
        marks = {
            name.removeprefix("stepwell."): op.attributes[name]
            for name in (LANES, UNROLL, MULTIPLIER)
            if name in op.attributes
        }
        fields = Fields.of_attributes(self.kernel.name, marks)
        lanes = fields.lanes(self._core)
        if IN_REGISTERS not in op.attributes:
            if operation.tiles or not stores:
                raise self.kernel.unreadable(f"it takes or makes a tile, but lacks `{IN_REGISTERS}`")
            nest = Nest(operation.sizes, operation.parallel, stores)
            replace(Lines.of(nest, self._core), width=lanes).emit(code)
        else:
            indices = [index for part in expr.walk(results) for index in part.indices]
            tile = self._tile(operation, lanes, indices, lambda size: _named(code, names, size))
            totals = self._totals(operation.tiles, lanes)
            if stores:
                Vectorizer(code).store(stores, tile.points(totals))
            else:
                is_reduction = operation.parallel < len(operation.sizes)
                reduction = is_reduction and self._reduction(code, operation, tile, results, fields)
                values = reduction.emit(code, totals) if reduction else tile.evaluate(code, results, totals)
                for number, result in enumerate(op.results):
                    self._registers[result, lanes] = values[number :: len(results)]
        for store, old in zip(stores, old_stores):
            old.result.replace_all_uses_with(code.written[store.tensor])
            old.erase()

    def _stores(self, op: Any, results: Sequence[Expr]) -> tuple[tuple[Store, ...], list[Any]]:
        """What an operation's results store, with each `stepwell.store` that says so. There may be none."""
        users = [[use.owner.operation for use in result.uses] for result in op.results]
        if not any(user.name == STORE for each in users for user in each):
            return (), []
        stores, pairs = [], list(zip(list(op.results)[::2], list(op.results)[1::2]))
        for number, pair in enumerate(pairs):
            (old, *others), offset = users[2 * number] or [op], results[2 * number + 1]
            if others or old.name != STORE or tuple(old.operands)[:2] != pair or not isinstance(offset, Index):
                raise self.kernel.unreadable("its results are not pairs of values and offsets, each with one store")
            stores.append(Store(self.kernel.tensor(old.operands[2]), offset.value, results[2 * number]))
        written = {store.tensor: store.offset for store in stores}
        if any(written.get(load.tensor, load.offset) != load.offset for load in expr.loads(results)):
            raise self.kernel.unreadable("it reads the tensor that it writes, at other offsets")
        return tuple(stores), [each[0] for each in users[: 2 * len(pairs) : 2]]

    def _tile(self, operation: TileOperation, lanes: int, indices: Sequence[Size], name: Any) -> RegisterTile:
        """Lay out an operation's rows and vectors.

        A row's quotients and extrema are computed here, once, and not in each step of a reduction.
        """
        height, width = operation.sizes[:2] if operation.parallel == 2 else (None, 0)
        if not isinstance(height, int) or not (isinstance(width, int) or poly.at_most(width, lanes)):
            raise self.kernel.unreadable("a tile must have a fixed number of rows, and of vectors in each")
        fixed = sorted({atom for index in indices for atom in _atoms_of_row(index)})
        rows: list[dict[Atom, Size]] = [
            {atom: name(poly.substitute(atom.poly, {_ROW: row})) for atom in fixed} | {_ROW: row}
            for row in range(height)
        ]
        if not isinstance(width, int):
            return RegisterTile(rows, [Lanes(_COLUMN, 0, lanes, width)])
        return RegisterTile(rows, [Lanes(_COLUMN, at, min(lanes, width - at)) for at in range(0, width, lanes)])

    def _totals(self, tiles: Sequence[Value], lanes: int) -> list[Value]:
        if any((tile, lanes) not in self._registers for tile in tiles):
            raise self.kernel.unreadable(f"it reads a tile that no operation with the same `{LANES}` has made")
        return [vector for cell in zip(*(self._registers[tile, lanes] for tile in tiles)) for vector in cell]

    def _reduction(
        self, code: Code, operation: TileOperation, tile: RegisterTile, update: tuple[Expr, ...], fields: Fields
    ) -> TileReduction:
        def prefetch(steps: Sequence[dict[Atom, Size]]) -> None:
            """Once for each unrolled body, and never in a remainder."""
            for offset, attributes in operation.prefetches if len(steps) > 1 else ():
                build.operation(PREFETCH, [code.index(poly.substitute(offset, steps[0]))], **attributes)

        product = product_in(update, [_ROW], _COLUMN)
        lanes = fields.lanes(self._core)
        choices = {
            m.name: m for m in self._core.all_multipliers if m.takes(product and product.types, lanes) and lanes > 1
        }
        return TileReduction(
            tile,
            {poly.loop(number): size for number, size in enumerate(operation.sizes) if number >= operation.parallel},
            update,
            choices.get(fields.choice("multiplier", [*choices, NO_MULTIPLIER])),
            fields.unroll(len(tile.rows) * len(tile.vectors)),
            blocking_for(update, bool(idioms.factors(update))),
            partial(vector_math.fused, has_fma=self._core.has_fma),
            prefetch,
        )


def _named(code: Code, names: dict[Size, Size], size: Size) -> Size:
    if size not in names:
        names[size] = code.name(size)
    return names[size]


def _atoms_of_row(index: Size) -> set[Atom]:
    """The outermost quotients and extrema in an index that are the same throughout a row of a tile."""
    found: set[Atom] = set()
    for atom in (atom for monomial in poly.terms(index) for atom in monomial if atom.args):
        kinds = {variable.kind for variable in poly.variables(atom.poly) if variable != _ROW}
        if kinds <= {"symbol", "value"}:
            found.add(atom)
        else:
            found.update(*map(_atoms_of_row, atom.args))
    return found
