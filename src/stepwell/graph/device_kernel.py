"""The form in which an accelerator gets a contraction: dense operands in fixed layouts, and an operation for each step.

matrix product    [batch, M, K] x [batch, K, N] -> [batch, M, N]
convolution       [image, height, width, channel] x [row, column, channel, N] -> [image, height, width, N]
a step's operand  [N]
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from stepwell.ir.analysis.contraction import Contraction
from stepwell.ir.analysis.epilogue import Step
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Accumulator, Expr, Load, Tensor, apply, is_float
from stepwell.ir.loops.function import Generic, View, elementwise
from stepwell.ir.loops.poly import Shape, Size


def device_kernel(
    contraction: Contraction, steps: Sequence[Step], location: Any
) -> tuple[list[Generic], list[Generic], Generic]:
    """Return the copies of the operands, the kernel's operations, and a view of its result in the original order."""
    operands, wide = _Operands(contraction, location), contraction.type
    sizes, order, left, right = operands.convolution() if contraction.slides else operands.matrix_product()
    shape = sizes[: 4 if contraction.slides else 3]
    a, b = (
        load if load.type == wide else apply("arith.extf" if is_float(wide) else "arith.extsi", load, type=wide)
        for load in (left, right)
    )
    update, start = Accumulator(0, wide) + a * b, expr.const(0, wide)
    kernel = [Generic(sizes, len(shape), (Tensor(wide, shape),), (update,), (start,), location)]
    index = poly.counters(len(shape))
    for step in steps:
        if step.operand:
            step = replace(step, operand=operands.copy(step.operand, [contraction.columns]).at(index[-1:]))
        kernel.append(elementwise(shape, step.applied(View(kernel[-1].results[0], shape).at(index), wide), location))
    result = View(kernel[-1].results[0], tuple(contraction.sizes[number] for number in order))
    view = result.at([poly.loop(number).poly for number in order])
    return operands.copies, kernel, elementwise(contraction.sizes[: contraction.parallel], view, location)


class _Operands:
    """Copies a contraction's operands into the layouts of a matrix product or of a convolution.

    The method for each form returns the kernel's loops, the old parallel loops in their new order, and the two
    operands.
    """

    def __init__(self, contraction: Contraction, location: Any) -> None:
        self._contraction, self._location = contraction, location
        self.copies: list[Generic] = []

    def copy(self, value: Expr, dims: Sequence[Sequence[int]], sizes: Sequence[Size] = ()) -> View:
        """Copy a value into a new tensor. Each item of `dims` lists the loops that are merged into one dimension."""
        sizes, loops = sizes or self._contraction.sizes, [number for dim in dims for number in dim]
        (moved,) = expr.substitute([value], dict(zip(map(poly.loop, loops), poly.counters(len(loops)))))
        tensor = Tensor(value.type, tuple(poly.product(sizes[number] for number in dim) for dim in dims))
        self.copies.append(elementwise([sizes[number] for number in loops], moved, self._location, tensor))
        return View(tensor, tensor.shape)

    def matrix_product(self) -> tuple[Shape, list[int], Load, Load]:
        product, (batch, row, column, k) = self._contraction, poly.counters(4)
        left = self.copy(product.left, [product.batch, product.rows, product.depth]).at([batch, row, k])
        right = self.copy(product.right, [product.batch, product.depth, product.columns]).at([batch, k, column])
        return (
            (product.count(product.batch), *product.extents),
            product.batch + product.rows + product.columns,
            left,
            right,
        )

    def convolution(self) -> tuple[Shape, list[int], Load, Load]:
        product, (image, *at, column, tap_row, tap_column, channel) = self._contraction, poly.counters(7)
        sizes, index, padded = list(product.sizes), list(product.left.index), set(product.left.padded_dims)
        missing = 2 - len(product.slides)  # a convolution in one dimension is one row high
        window, outside = [at[0] + tap_row] * missing, []
        for dim, slide in enumerate(product.slides, missing):
            start, size = slide.start, product.left.shape[slide.dim]
            moving = at[dim] * slide.stride + (tap_row, tap_column)[dim] * slide.dilation
            if isinstance(start, int) and start <= 0:
                outside += [1 + dim] * (slide.dim in padded)
                padded.discard(slide.dim)
                moving, start = moving + start, 0
            else:  # the copy then holds all that the windows cover
                size = (sizes[slide.position] - 1) * slide.stride + (sizes[slide.tap] - 1) * slide.dilation + 1
            sizes[slide.position], index[slide.dim] = size, poly.loop(slide.position).poly + start
            window.append(moving)
        none: list[list[int]] = [[]] * missing
        positions, taps = none + [[s.position] for s in product.slides], none + [[s.tap] for s in product.slides]
        images, channels = (
            [n for n in product.rows if [n] not in positions],
            [n for n in product.depth if [n] not in taps],
        )
        source = Load(product.left.tensor, product.left.shape, tuple(index), product.left.padding, ()).with_padding(
            padded
        )
        left = self.copy(source, [images, *positions, channels], sizes).at([image, *window, channel])
        right = self.copy(product.right, [*taps, channels, product.columns]).at([tap_row, tap_column, channel, column])
        parallel = [images, *positions, product.columns]
        loops = tuple(map(product.count, [*parallel, *taps, channels]))
        fill = product.left.padding.fill if product.left.padding else None
        return loops, [number for dim in parallel for number in dim], left.with_padding(outside, fill), right
