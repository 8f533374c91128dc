"""The ways in which a group of threads multiplies two tiles in shared memory into its registers.

Each matrix instruction fixes which thread holds which element. Those layouts are in the vendors' manuals: the PTX ISA
for `mma.sync`, `ldmatrix` and `wgmma`, and the CDNA instruction set references for MFMA.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, TypeAlias

from stepwell.ir.loops import expr
from stepwell.ir.loops.expr import Expr
from stepwell.ir.loops.poly import Size
from stepwell.ir.mlir import build
from stepwell.ir.mlir.build import Value
from stepwell.ir.mlir.vectors import extract
from stepwell.lowering.emit.vector_math import fused
from stepwell.lowering.emit.vectorizer import ANYWHERE, Vectorizer, placeholder
from stepwell.targets.gpu.code import ThreadCode, lanes_of, pack
from stepwell.targets.gpu.contraction.staging import Layout, Staged
from stepwell.targets.gpu.description import VECTOR_BYTES, Gpu

LOAD_MATRICES = "stepwell.load_matrices"  # (place) {transposed} -> four i32: `ldmatrix`
MMA = "stepwell.mma"  # (four i32, two i32, four f32) {element} -> four f32
MFMA = "stepwell.mfma"  # (vector of four, another, vector of four f32) -> the same
WGMMA = "stepwell.wgmma"  # (place, place, totals...) {left_transposed, right_transposed, depth} -> totals
HELD_WGMMA = "stepwell.held_wgmma"  # (four i32, place, totals...) {right_transposed, depth} -> totals
BEGIN_PRODUCTS = "stepwell.begin_products"  # orders the registers' earlier use before a `wgmma`
COMMIT_PRODUCTS = "stepwell.commit_products"
AWAIT_PRODUCTS = "stepwell.await_products"  # (totals...) {pending} -> totals
PUBLISH = "stepwell.publish"  # lets `wgmma` see what this thread has written to shared memory

Results: TypeAlias = Iterator[tuple[Size, Size, Sequence[Value]]]  # a row, a column, and the totals from there on


@dataclass(frozen=True)
class Multiplier:
    """A way for one group of threads to compute `rows` by `columns` of a contraction's result."""

    rows: int
    columns: int

    name: ClassVar[str]
    shapes: ClassVar[tuple[tuple[int, int], ...]]
    depths: ClassVar[tuple[int, ...]]  # how much of a step one group may take
    threads: ClassVar[int] = 32
    is_async: ClassVar[bool] = False  # whether it reads shared memory by itself, swizzled, while the threads go on
    # The threads that hold parts of one row of the result: how many they are, and how far apart.
    row_sharers: ClassVar[tuple[int, int]] = (4, 1)
    takes_held: ClassVar[bool] = True  # whether its totals can be the next product's left operand where they are

    @property
    def totals(self) -> int:
        """How many accumulators each thread holds."""
        return self.rows * self.columns // self.threads

    def reads(self) -> int:
        """How many elements the group reads from shared memory for each element of depth."""
        return self.rows + self.columns

    def operand_registers(self) -> int:
        return (self.rows + self.columns) * 16 // self.threads

    def start(self, code: ThreadCode, type: str) -> list[Value]:
        return [code.constant(0, type)] * self.totals

    def multiply(self, at: "Work", totals: list[Value]) -> list[Value]:
        raise NotImplementedError

    def settled(self, totals: list[Value]) -> list[Value]:
        return totals

    def results(self, layouts: Sequence[Layout], lane: Size, totals: list[Value]) -> Results:
        """Where a thread's totals lie in the group's result, in their own order, given both operands' tiles."""
        raise NotImplementedError


@dataclass(frozen=True)
class Term:
    """How a product updates a total, in terms of a placeholder for an element of each tile."""

    update: Expr
    left: Expr
    right: Expr

    @staticmethod
    def of(update: Expr, left: Expr, right: Expr) -> "Term":
        flat = {left: placeholder(left.type), right: placeholder(right.type)}
        return Term(expr.replace([fused(update)], flat)[0], flat[left], flat[right])


@dataclass(frozen=True)
class Held:
    """A left operand in registers: a thread's f32 results of an earlier product, in their order."""

    values: Sequence[Value]

    def fragments(self, depth: int, whole_depth: int, length: int, type: str) -> list[Value]:
        """For each sixteen rows, a thread's `length` values among sixteen of the depth, rounded to a type."""
        starts = range(depth // 16 * length, len(self.values), whole_depth // 16 * length)
        wide = (pack(self.values[start : start + length]) for start in starts)
        return [build.value("arith.truncf", [vector], f"vector<{length}x{type}>") for vector in wide]

    def words(self, depth: int, whole_depth: int, type: str) -> list[list[Value]]:
        """The same as NVIDIA's tensor cores take them, in four words."""
        fragments = self.fragments(depth, whole_depth, 8, type)
        vectors = (build.value("vector.bitcast", [fragment], "vector<4xi32>") for fragment in fragments)
        return [[extract(vector, number, "i32") for number in range(4)] for vector in vectors]


@dataclass(frozen=True)
class Work:
    """One group's part of a step."""

    code: ThreadCode
    term: Term
    lane: Size
    left: Staged | Held
    right: Staged
    depth: int


class Scalar(Multiplier):
    """Four by eight threads, each with a register tile, run the contraction's own body."""

    name = "scalar"
    shapes = ((8, 16), (16, 16), (16, 32), (32, 32), (32, 64))
    depths = (8, 16)
    row_sharers = (8, 1)
    takes_held = False

    def reads(self) -> int:
        return 16 * (self.rows // 4 + self.columns // 8)  # a vector that many threads read still takes two passes

    def operand_registers(self) -> int:
        return 4 * (self.rows // 4 + self.columns // 8)

    def start(self, code: ThreadCode, type: str) -> list[Value]:
        return [pack([code.constant(0, type)] * (self.columns // 8))] * (self.rows // 4)

    def _places(self, lane: Size, layout: Layout, is_left: bool) -> tuple[list[Size], int]:
        """A thread's rows or columns, which neighbouring threads interleave in runs, and the length of a run."""
        across, position, extent = (4, lane // 8, self.rows) if is_left else (8, lane % 8, self.columns)
        run = 1 if layout.along_depth else min(4, extent // across, VECTOR_BYTES // layout.bytes)
        return [(n // run * across + position) * run + n % run for n in range(extent // across)], run

    def _fragment(self, at: Work, tile: Staged, first: Size) -> list[list[Value]]:
        """Read a thread's elements of a tile, at each of four depths from `first` on."""
        places, run = self._places(at.lane, tile.layout, tile is at.left)
        if tile.layout.along_depth:
            lines = [lanes_of(at.code.read(tile.tensor, tile.offset(place, first), 4)) for place in places]
            return [list(elements) for elements in zip(*lines)]
        return [
            [e for place in places[::run] for e in lanes_of(at.code.read(tile.tensor, tile.offset(place, depth), run))]
            for depth in (first + number for number in range(4))
        ]

    def multiply(self, at: Work, totals: list[Value]) -> list[Value]:
        left_tile, term, unrolled = at.left, at.term, math.gcd(at.depth, self.depths[-1])
        assert isinstance(left_tile, Staged)
        point = replace(ANYWHERE, lanes=replace(ANYWHERE.lanes, width=self.columns // 8))

        def add(turn: Size, totals: list[Value]) -> list[Value]:
            for first in (turn * unrolled + number for number in range(0, unrolled, 4)):
                for lefts, rights in zip(self._fragment(at, left_tile, first), self._fragment(at, at.right, first)):
                    right = pack(rights)
                    totals = [
                        Vectorizer(at.code, {term.left: left, term.right: right}).vector(
                            term.update, replace(point, accumulators=(total,))
                        )
                        for left, total in zip(lefts, totals)
                    ]
            return totals

        return at.code.fold(0, at.depth // unrolled, totals, add)

    def results(self, layouts: Sequence[Layout], lane: Size, totals: list[Value]) -> Results:
        (rows, _), (columns, run) = self._places(lane, layouts[0], True), self._places(lane, layouts[1], False)
        for row, elements in zip(rows, map(lanes_of, totals)):
            yield from ((row, columns[n], elements[n : n + run]) for n in range(0, len(columns), run))


def _in_pairs(top: Size, lane: Size, totals: Sequence[Value]) -> Results:
    """Sixteen rows as NVIDIA's tensor cores hold them: of each eight columns, a thread has two in two rows."""
    for number in range(0, len(totals), 2):
        yield top + lane // 4 + number % 4 * 4, number // 4 * 8 + lane % 4 * 2, totals[number : number + 2]


class Mma(Multiplier):
    """`mma.sync` of 16 by 8 by 16, on fragments from `ldmatrix`."""

    name = "mma"
    shapes = ((16, 16), (16, 32), (32, 32), (32, 64), (64, 32), (64, 64))
    depths = (16, 32, 64)

    def _matrices(self, at: Work, tile: Staged, own: Size, depth: Size) -> list[Value]:
        """Load four matrices of 8 by 8.

        Eight threads name the lines of each, which starts at their `own` and `depth`.
        """
        line, along_depth = at.lane % 8, tile.layout.along_depth
        offset = tile.offset(own + line, depth) if along_depth else tile.offset(own, depth + line)
        types = [build.parse_type("i32")] * 4
        op = build.operation(LOAD_MATRICES, at.code.place(tile.tensor, offset), types, transposed=not along_depth)
        return list(op.results)

    def multiply(self, at: Work, totals: list[Value]) -> list[Value]:
        odd, high, types = at.lane // 8 % 2 * 8, at.lane // 16 * 8, [total.type for total in totals[:4]]
        for depth in range(0, at.depth, 16):
            if isinstance(at.left, Held):
                lefts = at.left.words(depth, at.depth, at.right.tensor.type)
            else:
                lefts = [self._matrices(at, at.left, row + odd, depth + high) for row in range(0, self.rows, 16)]
            fours = [self._matrices(at, at.right, column + high, depth + odd) for column in range(0, self.columns, 16)]
            pairs = [(left, four[half : half + 2]) for left in lefts for four in fours for half in (0, 2)]
            totals = [
                total
                for n, (left, right) in enumerate(pairs)
                for total in build.operation(
                    MMA, [*left, *right, *totals[4 * n : 4 * n + 4]], types, element=at.right.tensor.type
                ).results
            ]
        return totals

    def results(self, layouts: Sequence[Layout], lane: Size, totals: list[Value]) -> Results:
        share = self.columns // 2
        for number in range(self.rows // 16):
            yield from _in_pairs(16 * number, lane, totals[number * share : (number + 1) * share])


class Wgmma(Multiplier):
    """`wgmma` of 64 rows, by four warps. One step's products run while the next step's copies begin."""

    name = "wgmma"
    shapes = ((64, 64), (64, 128), (64, 256))
    depths = (64,)  # a swizzled panel
    threads = 128
    is_async = True

    def operand_registers(self) -> int:
        return 0

    def multiply(self, at: Work, totals: list[Value]) -> list[Value]:
        left, right, types = at.left, at.right, [total.type for total in totals]
        marks, depths = {"right_transposed": not right.layout.along_depth, "depth": at.depth}, range(0, at.depth, 16)
        # A held operand's registers must be written before the products begin.
        held = {depth: left.words(depth, at.depth, right.tensor.type)[0] for depth in depths if isinstance(left, Held)}
        build.operation(BEGIN_PRODUCTS)
        for depth in depths:
            rest = [*at.code.place(right.tensor, right.offset(0, depth)), *totals]
            if isinstance(left, Held):
                product = build.operation(HELD_WGMMA, [*held[depth], *rest], types, **marks)
            else:
                operands = [*at.code.place(left.tensor, left.offset(0, depth)), *rest]
                product = build.operation(WGMMA, operands, types, left_transposed=not left.layout.along_depth, **marks)
            totals = list(product.results)
        build.operation(COMMIT_PRODUCTS)
        return totals

    def settled(self, totals: list[Value]) -> list[Value]:
        return list(build.operation(AWAIT_PRODUCTS, totals, [total.type for total in totals], pending=0).results)

    def results(self, layouts: Sequence[Layout], lane: Size, totals: list[Value]) -> Results:
        return _in_pairs(lane // 32 * 16, lane % 32, totals)


class Mfma(Multiplier):
    """MFMA of 16 by 16 by 16. Of each operand a thread has four depths.

    The instruction gives a thread four rows of its result, so the operands are swapped to make those four columns.
    """

    name = "mfma"
    shapes = ((16, 16), (16, 32), (32, 32), (32, 64), (64, 32), (64, 64))
    depths = (16, 32)
    threads = 64
    row_sharers = (4, 16)

    def start(self, code: ThreadCode, type: str) -> list[Value]:
        return [pack([code.constant(0, type)] * 4)] * (self.totals // 4)

    def _fragment(self, at: Work, tile: Staged, own: int, depth: int) -> Value:
        offsets = [tile.offset(own + at.lane % 16, depth + at.lane // 16 * 4 + n) for n in range(4)]
        if tile.layout.along_depth:
            return at.code.read(tile.tensor, offsets[0], 4)
        return pack([at.code.read(tile.tensor, offset) for offset in offsets])

    def multiply(self, at: Work, totals: list[Value]) -> list[Value]:
        for depth in range(0, at.depth, 16):
            if isinstance(at.left, Held):
                lefts = at.left.fragments(depth, at.depth, 4, at.right.tensor.type)
            else:
                lefts = [self._fragment(at, at.left, row, depth) for row in range(0, self.rows, 16)]
            rights = [self._fragment(at, at.right, column, depth) for column in range(0, self.columns, 16)]
            pairs = ((right, left) for left in lefts for right in rights)
            totals = [build.value(MFMA, [*pair, total], total.type) for pair, total in zip(pairs, totals)]
        return totals

    def results(self, layouts: Sequence[Layout], lane: Size, totals: list[Value]) -> Results:
        for number, four in enumerate(totals):
            top, left = (16 * position for position in divmod(number, self.columns // 16))
            yield top + lane % 16, left + lane // 16 * 4, lanes_of(four)


_BY_NAME: dict[str, type[Multiplier]] = {kind.name: kind for kind in (Mma, Wgmma, Mfma)}


def multipliers_for(left: str, right: str, total: str, gpu: Gpu) -> list[tuple[type[Multiplier], int]]:
    """The multipliers for some types, each with its rate: a multiprocessor's multiply-adds in a cycle."""
    if gpu.matrix and left == right and left in ("f16", "bf16") and total == "f32":
        return [(_BY_NAME[name], rate) for name, rate in gpu.matrix]
    return [(Scalar, gpu.multiply_adds)]
