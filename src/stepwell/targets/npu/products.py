"""Cut a matrix product or a convolution into steps, each of which multiplies one tile of each operand."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from stepwell.sdk.schedules import poly
from stepwell.targets.npu.dialect import integers
from stepwell.targets.npu.tiles import Window


class Span(NamedTuple):
    start: poly.Size
    length: poly.Size


class Axis(NamedTuple):
    size: poly.Size
    tile: int

    @property
    def tiles(self) -> poly.Size:
        return poly.ceil_div(self.size, self.tile)

    def span(self, number: poly.Size) -> Span:
        """The start and the length of one tile along the axis. The last tile may be shorter."""
        if self.tiles == 1 or self.size % self.tile == 0:
            return Span(number * self.tile, poly.minimum(self.size, self.tile) if self.tiles == 1 else self.tile)
        return Span(number * self.tile, poly.minimum(self.size - number * self.tile, self.tile))


class Boxes(NamedTuple):
    """The part of each operand that a step works on."""

    left: Sequence[Span]
    right: Sequence[Span]
    total: Sequence[Span]
    margins: Sequence[poly.Size] = ()


class Product(Protocol):
    batch: Sequence[Axis]
    rows: Sequence[Axis]
    columns: Axis
    depth: Sequence[Axis]
    attributes: dict[str, Any]  # of the operation on tiles

    def boxes(self, batch: Sequence[Span], rows: Sequence[Span], columns: Span, depth: Sequence[Span]) -> Boxes: ...

    @property
    def largest(self) -> Sequence[Sequence[int]]:
        """The shapes of the three buffers that hold any step's boxes."""


@dataclass
class Matmul:
    batch: Sequence[Axis]
    rows: Sequence[Axis]
    columns: Axis
    depth: Sequence[Axis]
    attributes: dict[str, Any]

    def boxes(self, batch: Sequence[Span], rows: Sequence[Span], columns: Span, depth: Sequence[Span]) -> Boxes:
        return Boxes([*batch, *rows, *depth], [*batch, *depth, columns], [*batch, *rows, columns])

    @property
    def largest(self) -> Sequence[Sequence[int]]:
        m, n, k = self.rows[0].tile, self.columns.tile, self.depth[0].tile
        return (1, m, k), (1, k, n), (1, m, n)


@dataclass
class Conv2d:
    """A convolution, whose rows are images, heights and widths, and whose depth is channels and window rows."""

    batch: Sequence[Axis]
    rows: Sequence[Axis]
    columns: Axis
    depth: Sequence[Axis]
    attributes: dict[str, Any]
    window: Window
    padding: Sequence[int]
    image: poly.Shape

    def boxes(self, batch: Sequence[Span], rows: Sequence[Span], columns: Span, depth: Sequence[Span]) -> Boxes:
        """The part of each operand that one step works on.

        Only what lies inside the image is moved, and the margins say how much of the padding comes before it.
        """
        channels, taps = depth[0], (depth[1], Span(0, self.window.taps[1]))
        inside, margins = [], []
        for dim, (positions, tap, size) in enumerate(zip(rows[1:], taps, self.image[1:3])):
            first = positions.start * self.window.stride[dim] + tap.start * self.window.dilation[dim]
            first -= self.padding[dim]
            last = poly.minimum(first + self.window.reach(dim, positions.length, tap.length), size)
            start = poly.maximum(first, 0)
            inside.append(Span(start, poly.maximum(last - start, 0)))
            margins.append(start - first)
        return Boxes([rows[0], *inside, channels], [*taps, channels, columns], [*rows, columns], margins)

    @property
    def largest(self) -> Sequence[Sequence[int]]:
        (_, height, width), (channels, taps) = ([axis.tile for axis in axes] for axes in (self.rows, self.depth))
        across = self.window.taps[1]
        reach = map(poly.estimate, (self.window.reach(0, height, taps), self.window.reach(1, width, across)))
        return (1, *reach, channels), (taps, across, channels, self.columns.tile), (1, height, width, self.columns.tile)


def product_of(op: Any, left: poly.Shape, right: poly.Shape, total: poly.Shape) -> Product:
    attributes = {name: op.attributes[name] for name in op.attributes}
    if op.name == "npu.matmul":
        m, n, k = integers(attributes[f"tile_{name}"] for name in "mnk")
        return Matmul([Axis(left[0], 1)], [Axis(left[1], m)], Axis(right[2], n), [Axis(left[2], k)], attributes)
    height, width, columns, taps, channels = integers(attributes["tiles"])
    window = Window(
        [poly.estimate(size) for size in right[:2]], integers(attributes["stride"]), integers(attributes["dilation"])
    )
    return Conv2d(
        [],
        [Axis(total[0], 1), Axis(total[1], height), Axis(total[2], width)],
        Axis(total[3], columns),
        [Axis(right[2], channels), Axis(right[0], taps)],
        attributes | {"padding": [0, 0]},
        window,
        integers(attributes["padding"]),
        left,
    )
