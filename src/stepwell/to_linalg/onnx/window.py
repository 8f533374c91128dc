"""Where the windows of a convolution or a pooling lie, from the attributes that those operators share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from stepwell.ir.loops import poly
from stepwell.ir.loops.expr import Expr, Number
from stepwell.ir.loops.poly import Shape, Size
from stepwell.to_linalg.builder.op import Array
from stepwell.to_linalg.onnx.lowering import Node

Ints = Sequence[int] | None


@dataclass(frozen=True)
class Window:
    """The windows of a convolution or a pooling. Each field has one item for each spatial dimension."""

    space: Shape
    size: Shape
    strides: Shape
    dilations: Shape
    before: Shape
    after: Shape
    ceil_mode: bool = False

    @staticmethod
    def of(
        op: Node,
        space: Shape,
        size: Sequence[Size] | None,
        strides: Ints = None,
        dilations: Ints = None,
        pads: Ints = None,
        auto_pad: str = "NOTSET",
        ceil_mode: int = 0,
    ) -> Window:
        rank = len(space)
        if not rank:
            raise op.invalid("takes an input with no spatial dimension")
        if auto_pad not in ("", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
            raise op.invalid(f"has an unknown auto_pad {auto_pad!r}")
        is_explicit = auto_pad in ("", "NOTSET")
        margins = per_axis(op, "pads", pads if is_explicit else None, 2 * rank, 0)
        window = Window(
            space,
            per_axis(op, "kernel_shape", size or (), rank, 1),
            per_axis(op, "strides", strides or None, rank, 1),
            per_axis(op, "dilations", dilations or None, rank, 1),
            margins[:rank],
            margins[rank:],
            bool(ceil_mode) and is_explicit,
        )
        if not auto_pad.startswith("SAME"):
            return window
        reaches = [(poly.ceil_div(n, s) - 1) * s + span for n, s, span in zip(space, window.strides, window.spans)]
        return window.with_padding([poly.maximum(reach - n, 0) for reach, n in zip(reaches, space)], auto_pad)

    def with_padding(self, totals: Sequence[Size], auto_pad: str) -> Window:
        """Share each dimension's padding between its two ends."""
        less, more = tuple(total // 2 for total in totals), tuple(total - total // 2 for total in totals)
        before, after = (less, more) if auto_pad == "SAME_UPPER" else (more, less)
        return replace(self, before=before, after=after)

    @property
    def spans(self) -> Shape:
        return tuple((size - 1) * dilation + 1 for size, dilation in zip(self.size, self.dilations))

    def counts(self, op: Node) -> Shape:
        """How many windows there are along each dimension. None of them starts in the padding at the end."""

        def count(n: Size, span: Size, stride: Size, before: Size, after: Size) -> Size:
            if not self.ceil_mode:
                return (n + before + after - span) // stride + 1
            return poly.minimum(poly.ceil_div(n + before + after - span, stride) + 1, poly.ceil_div(n + before, stride))

        counts = tuple(map(count, self.space, self.spans, self.strides, self.before, self.after))
        if any(poly.at_most(count, -1) for count in counts):
            raise op.invalid(f"has a window of {list(self.spans)}, which does not fit in {list(self.space)}")
        return counts

    def position(self, at: Sequence[Size], taps: Sequence[Size]) -> list[Size]:
        parts = zip(at, taps, self.strides, self.dilations, self.before)
        return [i * stride + tap * dilation - before for i, tap, stride, dilation, before in parts]

    def read(self, x: Array, index: Shape, taps: Shape, fill: Number, dtype: str) -> Expr:
        return x.padded([*index[:2], *self.position(index[2:], taps)], range(2, x.rank), fill, dtype)


def per_axis(op: Node, name: str, values: Sequence[Size] | None, count: int, least: int) -> Shape:
    """Check an attribute that has `count` items, and return it. Its default, `least`, is also their lower bound."""
    values = (least,) * count if values is None or (not values and not least) else tuple(values)
    if len(values) != count or any(poly.at_most(value, least - 1) for value in values):
        raise op.invalid(f"has {name} {list(values)}, where it needs {count} numbers of at least {least}")
    return values
