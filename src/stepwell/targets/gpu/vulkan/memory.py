"""Every buffer is an array of 32-bit words, which is all that a device must be able to store."""

from collections.abc import Sequence
from dataclasses import dataclass

from stepwell.ir.loops import expr
from stepwell.ir.loops.expr import Expr
from stepwell.ir.mlir import build
from stepwell.ir.mlir.build import Value
from stepwell.lowering.emit.math_functions import bits_of, shifted
from stepwell.targets.gpu.vulkan.instructions import Instructions
from stepwell.targets.gpu.vulkan.primitives import normalized, resized


@dataclass(frozen=True)
class Words:
    """A tensor that lies in one of a shader's variables, which is an array of words."""

    variable: Value
    is_shared: bool
    first: Expr  # the word of the variable at which the tensor starts
    type: str

    def _pointer(self, emit: Instructions, word: Expr) -> Value:
        path = [word + self.first] if self.is_shared else [word.like(0), word + self.first]
        space = "Workgroup" if self.is_shared else "StorageBuffer"
        return build.value("spirv.AccessChain", [self.variable, *map(emit, path)], f"!spirv.ptr<i32, {space}>")

    def _start(self, index: Expr) -> tuple[Expr, Expr]:
        """The word that an element is in, and its first bit there."""
        size = expr.byte_width(self.type)
        if size >= 4:
            return resized(index, "i32") * (size // 4), expr.const(0, "i32")
        word = resized(shifted("shrui", index, 2 // size), "i32")
        return word, (resized(index, "i32") & (4 // size - 1)) * (8 * size)

    def load(self, emit: Instructions, index: Expr, lanes: int) -> list[Expr]:
        """Read some neighbouring elements from `index` on. They must be aligned to their total size."""
        bits, (word, bit) = expr.bit_width(self.type), self._start(index)
        words = [
            emit.leaf(build.value("spirv.Load", [self._pointer(emit, word + n)], "i32"))
            for n in range(max(1, lanes * bits // 32))
        ]
        if bits < 32:
            places = (divmod(lane * bits, 32) for lane in range(lanes))
            return [normalized(shifted("shrui", words[n], bit + at), self.type) for n, at in places]
        if bits == 64:
            wide = [resized(word, "i64", is_signed=False) for word in words]
            words = [low | shifted("shli", high, 32) for low, high in zip(wide[::2], wide[1::2])]
        return [bits_of(word) if expr.is_float(self.type) else word for word in words]

    def store(self, emit: Instructions, index: Expr, lanes: Sequence[Expr]) -> None:
        bits, (word, bit) = expr.bit_width(self.type), self._start(index)
        words = [bits_of(lane) if expr.is_float(lane.type) else lane for lane in lanes]
        if bits == 64:
            words = [resized(half, "i32") for wide in words for half in (wide, shifted("shrui", wide, 32))]
        elif bits < 32:
            fields = [shifted("shli", lane & (2**bits - 1), n * bits % 32) for n, lane in enumerate(words)]
            words = [sum(fields[n + 1 : n + 32 // bits], fields[n]) for n in range(0, len(fields), 32 // bits)]
        if len(lanes) * bits >= 32:
            for number, value in enumerate(words):
                build.operation("spirv.Store", [self._pointer(emit, word + number), emit(value)])
            return
        # Other threads write the rest of this word.
        mask = shifted("shli", bit.like(2 ** (len(lanes) * bits) - 1), bit)
        scope = build.parse_attribute(f"#spirv.scope<{'Workgroup' if self.is_shared else 'Device'}>")
        relaxed = build.parse_attribute("#spirv.memory_semantics<None>")
        for name, value in (("spirv.AtomicAnd", ~mask), ("spirv.AtomicOr", shifted("shli", words[0], bit))):
            build.value(name, [self._pointer(emit, word), emit(value)], "i32", memory_scope=scope, semantics=relaxed)
