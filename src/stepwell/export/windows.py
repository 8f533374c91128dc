"""Recognise a reduction's term as a window that slides over a tensor."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch_mlir import ir

from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Apply, Expr, Index, Load
from stepwell.ir.loops.function import Generic
from stepwell.ir.loops.poly import Shape, Size

_EXACT_WIDENINGS = ("arith.extf", "arith.extsi")


@dataclass(frozen=True)
class Slide:
    """An index `stride * loop + dilation * tap`, in which `loop` is a parallel loop and `tap` is one that reduces."""

    loop: int
    tap: int
    stride: int
    dilation: int


@dataclass(frozen=True)
class Window:
    slides: tuple[Slide, ...]
    image: Expr  # the value under the window, in which each slide's loop counts single positions
    sizes: Shape  # of the loops as the image counts them
    padding: dict[int, tuple[int, int]]  # by loop


def margins(padding: Sequence[tuple[int, int]]) -> Any:
    return ir.DenseElementsAttr.get(np.array(padding, np.int64).reshape(-1, 2))


def window_of(node: Generic, term: Expr, neutral: Expr) -> Window | None:
    """The window that a reduction's term reads, or None if no index slides.

    Padding whose value is `neutral` becomes the window's own. Any other padding stays in its image.
    """
    slides: list[Slide] = []
    sizes, padding = list(node.sizes), {}
    for index in [index for load in expr.loads([term]) for index in load.index]:
        slide = _slide(node, index)
        if not slide or any(slide.loop == other.loop or slide.tap == other.tap for other in slides):
            continue
        if (image := _without(term, slide)) is not None:
            slides.append(slide)
            term, sizes[slide.loop], padding[slide.loop] = _unpadded(node, image, slide, neutral)
    return Window(tuple(slides), term, tuple(sizes), padding) if slides else None


def _slide(node: Generic, index: Size) -> Slide | None:
    loops = sorted(poly.loops_in(index))
    if len(loops) != 2 or not loops[0].number < node.parallel <= loops[1].number:
        return None
    stride, dilation = (poly.coefficient(index, loop) for loop in loops)
    if not (isinstance(stride, int) and isinstance(dilation, int) and min(stride, dilation) > 0):
        return None
    return (
        Slide(loops[0].number, loops[1].number, stride, dilation)
        if isinstance(node.sizes[loops[1].number], int)
        else None
    )


def _without(term: Expr, slide: Slide) -> Expr | None:
    """The term as a function of the slide's position alone, or None if it uses the two loops in any other way."""
    loop, tap = poly.loop(slide.loop), poly.loop(slide.tap)
    position = loop.poly * slide.stride + tap.poly * slide.dilation
    moved = {}
    for index in (index for part in expr.walk([term]) for index in part.indices):
        if {loop, tap} & poly.loops_in(index - position) and {loop, tap} & poly.loops_in(index):
            return None
        moved[index] = index - position + loop.poly if loop in poly.loops_in(index) else index

    def rule(part: Expr) -> Expr:
        if isinstance(part, Load):
            return Load(part.tensor, part.shape, tuple(moved[i] for i in part.index), part.padding, part.args)
        return Index(moved[part.value]) if isinstance(part, Index) else part

    return expr.rewrite([term], rule)[0]


def _unpadded(node: Generic, image: Expr, slide: Slide, neutral: Expr) -> tuple[Expr, Size, tuple[int, int]]:
    """The image, its length along a slide, and the padding on either side that the window must then add."""
    loop, count = poly.loop(slide.loop), node.sizes[slide.loop]
    span = (node.sizes[slide.tap] - 1) * slide.dilation + 1
    load = image.args[0] if isinstance(image, Apply) and image.name in _EXACT_WIDENINGS else image
    if isinstance(load, Load) and (not load.padding or _value(load.padding.fill) == _value(neutral)):
        dims = [dim for dim, index in enumerate(load.index) if loop in poly.loops_in(index)]
        if len(dims) == 1 and isinstance(low := loop.poly - load.index[dims[0]], int) and low >= 0:
            length = load.shape[dims[0]]
            for high in (low, *range(poly.estimate(span) + slide.stride)):
                if (length + low + high - span) // slide.stride + 1 == count and length != 0:
                    return expr.substitute([image], {loop: loop.poly + low})[0], length, (low, high)
    return image, (count - 1) * slide.stride + span, (0, 0)


def _value(constant: Expr) -> expr.Number:
    assert isinstance(constant, expr.Const)
    return constant.value
