"""The `npu` dialect.

An operation that computes takes its destination last. At stage `npu` its operands are whole tensors, and it returns
the destination's new value. At stage `npu-dma` they are tiles in L1, and it returns nothing.
"""

# mypy: disable-error-code="call-arg, name-defined, misc"
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from torch_mlir import ir
from torch_mlir.dialects.ext import Dialect, Operand, Result

from stepwell.targets.npu.runtime.abi import KINDS, MEMORIES, TYPES

SUMS = {"f16": "f32", "i8": "i32"}  # what the matrix unit multiplies, and what it accumulates in
ACTIVATIONS, COLUMNWISE = KINDS[:4], KINDS[4:]
Shaped = ir.RankedTensorType | ir.MemRefType


class Npu(Dialect, name="npu"):
    pass


def memory_of(value: Any) -> int:
    space = value.type.memory_space
    return 0 if space is None else int(getattr(space, "value", -1))


def element_of(value: Any) -> str:
    return str(value.type.element_type)


def integers(attribute: Any) -> list[int]:
    return [int(item.value) for item in attribute]


def _effects(*reads_and_writes: Any) -> Any:
    """The trait of an operation with effects on those of its operands that are buffers: one tuple for each operand."""

    class Effects(ir.MemoryEffectsOpInterface):
        @staticmethod
        def get_effects(op: Any, effects: Any) -> None:
            for operand, operand_effects in zip(op.operands, reads_and_writes):
                for effect in operand_effects if isinstance(operand.type, ir.MemRefType) else ():
                    effects.append(effect, operand)

    return Effects


def _global_effects(*kinds: Any) -> Any:
    """The trait of an operation that has effects on memory which it does not name."""

    class Effects(ir.MemoryEffectsOpInterface):
        @staticmethod
        def get_effects(op: Any, effects: Any) -> None:
            for effect in kinds:
                effects.append(effect)

    return Effects


_READ, _WRITE, _FREE = (ir.MemoryEffect.Read,), (ir.MemoryEffect.Write,), (ir.MemoryEffect.Free,)


def _agree(*sizes: int) -> bool:
    return len({size for size in sizes if size >= 0}) <= 1


class _Checked(Npu.Operation):
    def faults(self) -> Iterator[str]:
        yield from ()

    def verify_invariants(self) -> bool:
        shaped = [value for value in (*self.operands, *self.results) if isinstance(value.type, Shaped)]
        fault = next((f"has no {element_of(v)}" for v in shaped if element_of(v) not in TYPES), None)
        # This runs before the declared operands and attributes are checked, and that check says what is missing.
        with suppress(AttributeError, LookupError, TypeError, ValueError):
            fault = fault or next(self.faults(), None)
        if fault:
            self.location.emit_error(f"'{self.operation.name}' op {fault}")
        return not fault

    def computing(self, *operands: Any, rank: int | None = None) -> Iterator[str]:
        tensors = [isinstance(operand.type, ir.RankedTensorType) for operand in operands]
        if not all(tensors) and (any(tensors) or {memory_of(operand) for operand in operands} != {1}):
            yield "takes either tensors, or buffers in L1, which is memory space 1"
        if [result.type for result in self.results] != [operands[-1].type] * all(tensors):
            yield "must return its destination if that is a tensor, and otherwise nothing"
        if rank and any(operand.type.rank != rank for operand in operands):
            yield f"needs operands of rank {rank}"

    def multiplying(self, left: Any, right: Any, total: Any) -> Iterator[str]:
        if element_of(left) != element_of(right) or SUMS.get(element_of(left)) != element_of(total):
            yield "multiplies f16 into f32 or i8 into i32, and nothing else"

    def mapping(self, source: Any, output: Any) -> Iterator[str]:
        if source.type.rank != output.type.rank or not all(map(_agree, source.type.shape, output.type.shape)):
            yield "needs a source and a destination of one shape"
        if element_of(source)[0] != element_of(output)[0]:
            yield "cannot convert between integers and floats"


class Matmul(_Checked, name="matmul", traits=[_effects(_READ, _READ, _READ + _WRITE)]):
    """Adds `[batch, M, K] x [batch, K, N]` to its destination."""

    left: Operand[Shaped]
    right: Operand[Shaped]
    total: Operand[Shaped]
    tile_m: ir.IntegerAttr
    tile_n: ir.IntegerAttr
    tile_k: ir.IntegerAttr
    value: Result[ir.RankedTensorType] | None

    def faults(self) -> Iterator[str]:
        yield from self.computing(self.left, self.right, self.total, rank=3)
        yield from self.multiplying(self.left, self.right, self.total)
        a, b, c = (operand.type.shape for operand in self.operands)
        if not (_agree(a[0], b[0], c[0]) and _agree(a[1], c[1]) and _agree(b[2], c[2]) and _agree(a[2], b[1])):
            yield "needs operands of shapes [batch, M, K], [batch, K, N] and [batch, M, N]"
        if min(integers([self.tile_m, self.tile_n, self.tile_k])) < 1:
            yield "needs tiles of at least 1"


class Conv2d(_Checked, name="conv2d", traits=[_effects(_READ, _READ, _READ + _WRITE)]):
    """Adds `[image, height, width, channel]` convolved with `[row, column, channel, N]` to its destination.

    The first window starts `padding` above and to the left of the image, and `margins` further if there are any.
    Wherever a window leaves the image it reads `fill`. `tiles` are the output's height, width and N, the rows of the
    window, and the channels.
    """

    image: Operand[Shaped]
    filters: Operand[Shaped]
    total: Operand[Shaped]
    margins: Sequence[Operand[ir.IndexType]]
    stride: ir.ArrayAttr
    padding: ir.ArrayAttr
    dilation: ir.ArrayAttr
    fill: ir.IntegerAttr
    tiles: ir.ArrayAttr
    value: Result[ir.RankedTensorType] | None

    def faults(self) -> Iterator[str]:
        image, filters, total, *margins = self.operands
        yield from self.computing(image, filters, total, rank=4)
        yield from self.multiplying(image, filters, total)
        a, b, c = (operand.type.shape for operand in (image, filters, total))
        if not (_agree(a[0], c[0]) and _agree(a[3], b[2]) and _agree(b[3], c[3])):
            yield "needs operands that agree in their images, channels and filters"
        if self.results and min(b[:2]) < 0:
            yield "needs a window of fixed size"
        for name, count, least in (("stride", 2, 1), ("padding", 2, 0), ("dilation", 2, 1), ("tiles", 5, 1)):
            items = list(self.attributes[name])
            if len(items) != count or not all(isinstance(i, ir.IntegerAttr) and i.value >= least for i in items):
                yield f"needs {count} numbers of at least {least} in `{name}`"
        if len(margins) not in (0, 2):
            yield "needs two margins, or none"


class Activation(_Checked, name="activation", traits=[_effects(_READ, _WRITE)]):
    source: Operand[Shaped]
    output: Operand[Shaped]
    kind: ir.StringAttr
    value: Result[ir.RankedTensorType] | None

    def faults(self) -> Iterator[str]:
        yield from self.computing(self.source, self.output)
        yield from self.mapping(self.source, self.output)
        if self.kind.value not in (known := ACTIVATIONS if element_of(self.source)[0] == "f" else ["relu"]):
            yield f"has the kind '{self.kind.value}', which for {element_of(self.source)} must be {' or '.join(known)}"


class Columnwise(_Checked, name="columnwise", traits=[_effects(_READ, _READ, _WRITE)]):
    """Adds a vector to every row, or multiplies every row by one."""

    source: Operand[Shaped]
    columns: Operand[Shaped]
    output: Operand[Shaped]
    kind: ir.StringAttr
    value: Result[ir.RankedTensorType] | None

    def faults(self) -> Iterator[str]:
        yield from self.computing(self.source, self.columns, self.output)
        yield from self.mapping(self.source, self.output)
        if self.columns.type.rank != 1 or not _agree(*self.columns.type.shape, *self.source.type.shape[-1:]):
            yield "needs a vector with an element for each column"
        if element_of(self.columns) != f"{element_of(self.source)[0]}32":
            yield "needs a vector of the type that it computes in, f32 or i32"
        if self.kind.value not in COLUMNWISE:
            yield f"has the kind '{self.kind.value}', which must be {' or '.join(COLUMNWISE)}"


class Convert(_Checked, name="convert", traits=[_effects(_READ, _WRITE)]):
    source: Operand[Shaped]
    output: Operand[Shaped]
    value: Result[ir.RankedTensorType] | None

    def faults(self) -> Iterator[str]:
        yield from self.computing(self.source, self.output)
        yield from self.mapping(self.source, self.output)


class Clear(_Checked, name="clear", traits=[_effects(_WRITE)]):
    total: Operand[Shaped]
    value: Result[ir.RankedTensorType] | None

    def faults(self) -> Iterator[str]:
        yield from self.computing(self.total)


class Alloc(_Checked, name="alloc", traits=[_global_effects(ir.MemoryEffect.Allocate)]):
    buffer: Result[ir.MemRefType]

    def faults(self) -> Iterator[str]:
        type = self.buffer.type
        is_dense = isinstance(type.layout, ir.AffineMapAttr) and type.rank > 0 and type.has_static_shape
        if memory_of(self.buffer) not in (1, 2) or not is_dense:
            yield "gives a dense buffer of fixed size in L1 or L2, which are memory spaces 1 and 2"


class Free(_Checked, name="free", traits=[_effects(_FREE)]):
    buffer: Operand[ir.MemRefType]

    def faults(self) -> Iterator[str]:
        if memory_of(self.buffer) not in (1, 2):
            yield "takes a buffer in L1 or L2"


class Memcpy(_Checked, name="memcpy", traits=[_effects(_READ, _WRITE)]):
    """Starts a transfer. Until a wait for its tag, nothing may touch the destination or write the source."""

    source: Operand[ir.MemRefType]
    destination: Operand[ir.MemRefType]
    tag: ir.IntegerAttr

    def faults(self) -> Iterator[str]:
        yield from self.mapping(self.source, self.destination)
        if element_of(self.source) != element_of(self.destination):
            yield "cannot change the type of its elements"
        if len({memory_of(operand) for operand in self.operands} & set(range(len(MEMORIES)))) != 2:
            yield "moves data between two of DRAM, L1 and L2, which are memory spaces 0, 1 and 2"


class Wait(_Checked, name="wait", traits=[_global_effects(*_READ, *_WRITE)]):
    """Waits for every transfer that has its tag."""

    tag: ir.IntegerAttr
