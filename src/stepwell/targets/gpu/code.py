"""Emit what one thread of a block does. Threads see each other's writes, so this works on buffers from the start."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from torch_mlir import ir

from stepwell.ir.loops import poly
from stepwell.ir.loops.expr import Tensor, byte_width
from stepwell.ir.loops.poly import Size
from stepwell.ir.mlir import build
from stepwell.ir.mlir.build import Value
from stepwell.ir.mlir.vectors import extract
from stepwell.lowering.emit.code import Code, stored_type, vector_type
from stepwell.lowering.schedules.fields import Field
from stepwell.targets.gpu.description import VECTOR_BYTES, Gpu

SHARED_SPACE = "#gpu.address_space<workgroup>"
# Each takes a buffer and an offset for every place in memory.
COPY_ASYNC = "stepwell.copy_async"  # (destination, source, whether to read and not write zeros) {bytes}
COMMIT_COPIES = "stepwell.commit_copies"  # makes a group of the copies that this thread has begun
AWAIT_COPIES = "stepwell.await_copies"  # {pending}: waits for all but the last groups
SHUFFLE = "stepwell.shuffle"  # (i32) {distance} -> the value of the thread whose number differs in that bit
EXP2 = "stepwell.exp2"  # (f32) -> 2 to that power, to a few units in the last place, and 0 in place of a denormal
MOST_PARTNERS = 16  # the most threads whose values one thread combines one by one


class ThreadSchedule(Protocol):
    @property
    def blocks(self) -> Size: ...

    @property
    def threads(self) -> int: ...

    def describe(self) -> Mapping[str, Field]:
        """The fields by which a user can ask for this schedule, and no other of the same kernel."""

    def emit(self, code: "ThreadCode") -> None: ...


class ThreadCode(Code):
    def __init__(
        self, gpu: Gpu, symbols: Sequence[Value], buffers: dict[Tensor, Value], blocks: Size, threads: int
    ) -> None:
        super().__init__(symbols, buffers, {})
        self.gpu, self.threads, self.shared_bytes = gpu, threads, 0
        self._reserved = 0  # the bytes of shared memory that `combine_across` must leave alone
        self._start = build.value("gpu.thread_id", [], "index", dimension=build.parse_attribute("#gpu<dim x>"))
        block = build.value("gpu.block_id", [], "index", dimension=build.parse_attribute("#gpu<dim x>"))
        self.thread = self.variable(self._start, 0, threads - 1)
        self.block = 0 if blocks == 1 else self.variable(block, 0, poly.interval(blocks)[1] - 1)

    def share(self, type: str, count: int, start: int = 0) -> Tensor:
        """A view of the block's shared memory, from the byte `start` on."""
        tensor = Tensor(type, (count,))
        self.shared_bytes = max(self.shared_bytes, start + count * byte_width(type))
        with ir.InsertionPoint(self._start.owner):
            memory = build.value("gpu.dynamic_shared_memory", [], f"memref<?xi8, {SHARED_SPACE}>")
            view = f"memref<{count}x{stored_type(tensor)}, {SHARED_SPACE}>"
            self._arguments[tensor] = build.value("memref.view", [memory, self.constant(start, "index")], view)
        return tensor

    def reserve(self, type: str, count: int) -> Tensor:
        """A part of shared memory that nothing else uses. It must hold whole vectors, so that the next is aligned."""
        start = self._reserved
        self._reserved += count * byte_width(type)
        return self.share(type, count, start)

    def place(self, tensor: Tensor, offset: Size) -> list[Value]:
        return [self._arguments[tensor], self.index(offset)]

    def barrier(self) -> None:
        build.operation("gpu.barrier")

    def _piece(self, tensor: Tensor, offset: Size, width: int) -> int:
        """The most elements to access at once: the hardware needs a vector to be aligned to its size."""
        piece = min(width, VECTOR_BYTES // byte_width(tensor.type))
        while poly.exact_quotient(offset, piece) is None:
            piece //= 2
        return piece

    def _load(self, tensor: Tensor, offset: Size, width: int, mask: Value | None) -> Value:
        element, piece = stored_type(tensor), self._piece(tensor, offset, width)
        name = "vector.load" if piece > 1 else "memref.load"
        pieces = [
            build.value(name, self.place(tensor, offset + first), vector_type(piece, element))
            for first in range(0, width, piece)
        ]
        return pieces[0] if piece == width else pack([lane for value in pieces for lane in lanes_of(value)])

    def _store(self, tensor: Tensor, offset: Size, value: Value, width: int, mask: Value | None) -> None:
        piece = self._piece(tensor, offset, width)
        lanes = lanes_of(value) if piece < width else []
        for first in range(0, width, piece):
            part = pack(lanes[first : first + piece]) if lanes else value
            build.operation(
                "vector.store" if piece > 1 else "memref.store", [part, *self.place(tensor, offset + first)]
            )

    def combine_across(
        self, value: Value, combine: Callable[[Value, Value], Value], count: int, stride: int = 1
    ) -> Value:
        """Combine the values of `count` threads that lie `stride` apart, and give each of them the result.

        Every thread of the block must come here.
        """
        while count > 1 and stride < self.gpu.subgroup:
            value = combine(value, pack([self._shuffled(lane, stride) for lane in lanes_of(value)]))
            count, stride = count // 2, stride * 2
        width, type = len(lanes_of(value)), str(lanes_of(value)[0].type)
        while count > 1:
            partners, board = min(count, MOST_PARTNERS), self.share(type, self.threads * width, self._reserved)
            self.write(board, self.thread * width, value, width)
            self.barrier()
            first = self.name(self.thread - self.thread // stride % partners * stride)
            others = (self.read(board, (first + number * stride) * width, width) for number in range(partners))
            value = functools.reduce(combine, others)
            self.barrier()
            count, stride = count // partners, stride * partners
        return value

    def _shuffled(self, value: Value, distance: int) -> Value:
        type = str(value.type)
        bits = 8 * byte_width(type) if type != "i1" else 1
        if bits == 64:
            words = lanes_of(
                build.value(
                    "vector.bitcast", [build.value("vector.broadcast", [value], f"vector<1x{type}>")], "vector<2xi32>"
                )
            )
            moved = pack([self._shuffled(word, distance) for word in words])
            return extract(build.value("vector.bitcast", [moved], f"vector<1x{type}>"), 0, type)
        steps = [("arith.bitcast", "arith.bitcast", f"i{bits}")] * (type[0] != "i")
        steps += [("arith.extui", "arith.trunci", "i32")] * (bits < 32)
        types = []
        for there, _, wider in steps:
            types.append(value.type)
            value = build.value(there, [value], wider)
        value = build.value(SHUFFLE, [value], "i32", distance=distance)
        for (_, back, _), narrower in zip(steps[::-1], types[::-1]):
            value = build.value(back, [value], narrower)
        return value


def lanes_of(value: Value) -> list[Value]:
    if not isinstance(value.type, ir.VectorType):
        return [value]
    return [extract(value, lane, value.type.element_type) for lane in range(value.type.shape[0])]


def pack(lanes: Sequence[Value]) -> Value:
    if len(lanes) == 1:
        return lanes[0]
    return build.value("vector.from_elements", lanes, vector_type(len(lanes), str(lanes[0].type)))
