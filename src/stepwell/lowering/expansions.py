"""The shared expansions of the operations that linalg cannot express, as loops on tensors."""

from dataclasses import dataclass

from stepwell.errors import UnsupportedError
from stepwell.ir import build, poly
from stepwell.ir.function import SCAN, Opaque
from stepwell.ir.poly import Size
from stepwell.lowering.code import Code
from stepwell.lowering.kernel import Schedule


@dataclass(frozen=True)
class _Scan:
    node: Opaque
    scratch = ()

    @property
    def tiles(self) -> Size:
        return self.node.operands[0].shape[0]

    def describe(self) -> dict[str, int]:
        return {}

    def emit(self, code: Code, first: Size, last: Size) -> None:
        (source,), (result,) = self.node.operands, self.node.results
        _, length, inner = source.shape

        def element(outer: Size, position: Size, lane: Size) -> None:
            offset = poly.linearize((outer, position, lane), source.shape)
            value = code.read(source.tensor, offset)

            def combine() -> None:
                total = build.value(
                    self.node.attributes["combiner"].value, [code.read(result, offset - inner), value], result.type
                )
                code.write(result, offset, total)

            code.when_less(0, position, combine, lambda: code.write(result, offset, value))

        code.repeat(first, last, lambda outer: code.each((length, inner), lambda index: element(outer, *index)))


def expansion_of(node: Opaque) -> Schedule:
    if node.name != SCAN:
        raise UnsupportedError(f"`{node.name}` is not an operation that a kernel can hold")
    return _Scan(node)
