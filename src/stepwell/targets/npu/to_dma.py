"""The `npu-dma` stage: make each of the NPU's kernels a loop that moves tiles and computes on them.

for turn in 0 .. steps + 2:
    wait for the last turn's transfers
    start step turn - 1 on its way from L2 to L1
    start step turn on its way from DRAM to L2, unless its tile is still there
    compute step turn - 2; after a tile's last step, finish it and start its store

Steps go through the batch, blocks of columns, rows, the columns of a block, and the depth. L2 keeps a block's tiles of
the right operand for all its rows, and a row's tiles of the left one for all its columns.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch_mlir import ir

from stepwell.sdk.patterns import Sizes, kernels, name_of
from stepwell.sdk.schedules import Code, build, poly
from stepwell.sdk.targets import CompileError
from stepwell.targets.npu.buffers import L1, L2, InDram, Slots
from stepwell.targets.npu.dialect import element_of
from stepwell.targets.npu.products import Axis, Boxes, Product, Span, product_of
from stepwell.targets.npu.runtime.chip import Chip

FETCH, LOAD, STORE = range(3)  # the tags of transfers: DRAM to L2, L2 to L1, and L1 to DRAM


def insert_dma(module: ir.Module, chip: Chip) -> None:
    for func in kernels(module, "npu"):
        with ir.InsertionPoint(func), func.location:
            _write(func, chip)
        func.erase()


def _write(func: Any, chip: Chip) -> None:
    """Write a function with the kernel's name that takes buffers, and that moves and multiplies their tiles."""
    sizes, old = Sizes(func), func.regions[0].blocks[0]
    tensors = list(old.arguments)[len(sizes.symbols) :]
    operations = [op.operation for op in old.operations if op.operation.name.startswith("npu.")]
    if not _is_chain(operations, tensors):
        raise CompileError(f"{name_of(func)} must clear, multiply two arguments, and apply steps in turn")
    types = [build.parse_type("index")] * len(sizes.symbols)
    types += [build.shaped_type("memref", sizes.of_argument(tensor), element_of(tensor)) for tensor in tensors]
    kept = {name: func.attributes[name] for name in func.attributes if name not in ("sym_name", "function_type")}
    new = build.function(name_of(func), types, [], **kept)
    with build.block(new.regions[0], types) as arguments:
        buffers = {t: InDram(value, sizes.of_argument(t)) for t, value in zip(tensors, arguments[len(sizes.symbols) :])}
        _Pipeline(Code(arguments, {}, {}), chip, operations[1:], buffers, buffers[tensors[-1]]).emit()
        build.operation("func.return")


def _is_chain(operations: Sequence[Any], arguments: Sequence[Any]) -> bool:
    if [op.name for op in operations[:2]] not in (["npu.clear", "npu.matmul"], ["npu.clear", "npu.conv2d"]):
        return False
    clear, product, *steps = operations
    read = [*product.operands[:2], *(operand for step in steps for operand in step.operands[1:-1])]
    links = [(clear, product.operands[2]), *zip(operations[1:], (step.operands[0] for step in steps))]
    return all(operand in arguments for operand in read) and all(op.result == operand for op, operand in links)


class _Step(NamedTuple):
    number: poly.Size
    row: poly.Size  # the number of its tile of rows
    column: poly.Size  # the number of its tile of columns, within its block
    depth: poly.Size
    boxes: Boxes


@dataclass(frozen=True)
class _Stream:
    """One operand's way from DRAM through L2 to L1: its buffers, and which tile each step needs."""

    source: InDram
    l2: Slots
    l1: Slots
    box: Callable[[_Step], Sequence[Span]]
    slot: Callable[[_Step], poly.Size] = lambda step: step.number  # in L2
    skips_fetch: Callable[[_Step], poly.Size] = lambda step: 0  # a step skips it where this is more than 0
    skips_load: Callable[[_Step], poly.Size] = lambda step: 0


class _Pipeline:
    def __init__(self, code: Code, chip: Chip, operations: Sequence[Any], dram: dict[Any, InDram], out: InDram) -> None:
        self._code, self._chip, self._output = code, chip, out
        self._multiply, *self._finish = operations
        left, right = (dram[operand] for operand in self._multiply.operands[:2])
        self._product: Product = product_of(self._multiply, left.shape, right.shape, out.shape)
        # An empty reduction still takes a step, which stores the zeros.
        self._depths = [poly.maximum(axis.tiles, 1) for axis in self._product.depth]
        self._depth, self._rows = poly.product(self._depths), poly.product(axis.tiles for axis in self._product.rows)
        vectors = [dram[step.operands[1]] for step in self._finish if step.name == "npu.columnwise"]
        self._block = self._choose_block(element_of(left.value), len(vectors))
        self._buffers: list[Slots] = []
        self._streams = [*self._operands(left, right), *map(self._vector, vectors)]
        sums, results = element_of(self._multiply.result), element_of(out.value)
        self._sums, self._results = (self._allocate(L1, 1, self._product.largest[2], type) for type in (sums, results))

    def _allocate(self, memory: int, count: poly.Size, tile: Sequence[int], element: str) -> Slots:
        self._buffers.append(Slots.allocate(memory, poly.estimate(count), tile, element))
        return self._buffers[-1]

    def _choose_block(self, element: str, vectors: int) -> int | None:
        """How many tiles of columns L2 holds at their whole depth beside one row of tiles, or None if not even one."""
        (left, right, _), tiles, depth = self._product.largest, self._product.columns.tiles, self._depth
        if not isinstance(depth, int):
            return None
        room = self._chip.l2_bytes - vectors * Slots.bytes(2, right[-1:], "f32") - Slots.bytes(2 * depth, left, element)
        max_tiles = room // Slots.bytes(2 * depth, right, element)
        counts = range(min(max_tiles, tiles if isinstance(tiles, int) else 1), 0, -1)
        return next((count for count in counts if tiles % count == 0), None)

    def _operands(self, left: InDram, right: InDram) -> list[_Stream]:
        block, depth, slots, element = self._block, self._depth, 1 + self._chip.double_buffering, element_of(left.value)
        l1 = [self._allocate(L1, slots, tile, element) for tile in self._product.largest[:2]]
        # There are two of whatever L2 keeps, so that the next can arrive while the last is still being read.
        counts = (2 * depth, 2 * block * depth) if block else (2, 2)
        l2 = [self._allocate(L2, count, tile, element) for count, tile in zip(counts, self._product.largest)]
        if not block:
            return [
                _Stream(left, l2[0], l1[0], lambda step: step.boxes.left),
                _Stream(right, l2[1], l1[1], lambda step: step.boxes.right),
            ]

        def left_slot(step: _Step) -> poly.Size:
            return step.number // (block * depth) * depth + step.depth

        def right_slot(step: _Step) -> poly.Size:
            return (step.number // (self._rows * block * depth) * block + step.column) * depth + step.depth

        return [
            _Stream(left, l2[0], l1[0], lambda step: step.boxes.left, left_slot, lambda step: step.column),
            _Stream(right, l2[1], l1[1], lambda step: step.boxes.right, right_slot, lambda step: step.row),
        ]

    def _vector(self, source: InDram) -> _Stream:
        """The stream of a bias or a scale, which only the last step of a tile needs."""
        tile, element = [self._product.columns.tile], element_of(source.value)
        l2, l1 = (
            self._allocate(L2, 2, tile, element),
            self._allocate(L1, 1 + self._chip.double_buffering, tile, element),
        )
        left = self._steps_left
        return _Stream(source, l2, l1, lambda step: step.boxes.total[-1:], skips_fetch=left, skips_load=left)

    def _steps_left(self, step: _Step) -> poly.Size:
        return self._depth - 1 - step.depth

    def _grid(self) -> list[poly.Size]:
        product, block = self._product, self._block or 1
        batch = poly.product(axis.tiles for axis in product.batch)
        return [batch, product.columns.tiles // block, self._rows, block, self._depth]

    def _step(self, number: poly.Size) -> _Step:
        code, product = self._code, self._product

        def split(counter: poly.Size, counts: Sequence[poly.Size]) -> list[poly.Size]:
            return [0 if n == 1 else code.name(i) for i, n in zip(poly.delinearize(counter, counts), counts)]

        def spans(counter: poly.Size, axes: Sequence[Axis], counts: Sequence[poly.Size] = ()) -> list[Span]:
            numbers = split(counter, counts or [axis.tiles for axis in axes])
            return [Span(*map(code.name, axis.span(n))) for axis, n in zip(axes, numbers)]

        number = code.variable(code.index(number))  # which is never negative where it is used
        batch, block, row, column, depth = split(number, self._grid())
        (columns,) = spans(block * (self._block or 1) + column, [product.columns])
        boxes = product.boxes(
            spans(batch, product.batch), spans(row, product.rows), columns, spans(depth, product.depth, self._depths)
        )
        return _Step(number, row, column, depth, boxes)

    def emit(self) -> None:
        code, steps = self._code, self._code.name(poly.product(self._grid()))

        def overlapped(turn: poly.Size) -> None:
            _wait(LOAD)
            _wait(FETCH)
            code.when(code.in_bounds(turn - 1, steps), lambda: self._load(self._step(turn - 1)))
            code.when_less(turn, steps, lambda: self._fetch(self._step(turn)))
            code.when_less(1, turn, lambda: self._compute(self._step(turn - 2)))

        def in_turn(number: poly.Size) -> None:
            self._fetch(step := self._step(number))
            _wait(FETCH)
            self._load(step)
            _wait(LOAD)
            self._compute(step)

        if self._chip.double_buffering:
            code.repeat(0, steps + 2, overlapped)
            _wait(STORE)
        else:
            code.repeat(0, steps, in_turn)
        for buffer in self._buffers:
            build.operation("npu.free", [buffer.value])

    def _fetch(self, step: _Step) -> None:
        code = self._code
        for stream in self._streams:
            box, slot = stream.box(step), stream.slot(step)
            code.when_less(
                stream.skips_fetch(step),
                1,
                lambda: _copy(stream.source.box(code, box), stream.l2.box(code, box, slot), FETCH),
            )

    def _load(self, step: _Step) -> None:
        code = self._code
        for stream in self._streams:
            box, slot = stream.box(step), stream.slot(step)
            code.when_less(
                stream.skips_load(step),
                1,
                lambda: _copy(stream.l2.box(code, box, slot), stream.l1.box(code, box, step.number), LOAD),
            )

    def _in_l1(self, stream: _Stream, step: _Step) -> Any:
        return stream.l1.box(self._code, stream.box(step), step.number)

    def _compute(self, step: _Step) -> None:
        code, sums = self._code, self._sums.box(self._code, step.boxes.total)
        code.when_less(step.depth, 1, lambda: build.operation("npu.clear", [sums]))
        operands = [
            *(self._in_l1(stream, step) for stream in self._streams[:2]),
            sums,
            *map(code.index, step.boxes.margins),
        ]
        with self._multiply.location:
            build.operation(self._multiply.name, operands, **self._product.attributes)
        code.when_less(self._steps_left(step), 1, lambda: self._store(step, sums))

    def _store(self, step: _Step, sums: Any) -> None:
        """Apply the operations that follow the product to a finished tile, and start its transfer to DRAM.

        Each operation works in place: in the sums until the type changes, and from then on in the results.
        """
        code, box = self._code, step.boxes.total
        if self._chip.double_buffering and math.prod(map(_upper_bound, self._grid()[:-1])) > 1:
            _wait(STORE)  # the last tile is on its way from the same buffer
        results, vectors, value = self._results.box(code, box), iter(self._streams[2:]), sums
        for op in self._finish:
            is_wide = element_of(op.result) == element_of(sums) and op is not self._finish[-1]
            operands = [value, *(self._in_l1(next(vectors), step) for _ in op.operands[1:-1])]
            value = sums if is_wide else results
            build.operation(op.name, [*operands, value], **{name: op.attributes[name] for name in op.attributes})
        if not self._finish:
            build.operation("npu.convert", [sums, results])
        _copy(results, self._output.box(code, box), STORE)
        if not self._chip.double_buffering:
            _wait(STORE)


def _upper_bound(size: poly.Size) -> float:
    return poly.interval(size)[1]


def _copy(source: Any, destination: Any, tag: int) -> None:
    build.operation("npu.memcpy", [source, destination], tag=tag)


def _wait(tag: int) -> None:
    build.operation("npu.wait", tag=tag)
