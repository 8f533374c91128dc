"""Say what each prepared weight holds, for `program.memory` and for the warning about weights that stay wide."""

from collections.abc import Mapping, Sequence

from stepwell.ir.analysis.dots import parts_in
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Load, Tensor
from stepwell.ir.loops.function import Generic


def content_type(tensor: Tensor, producers: Mapping[Tensor, Generic]) -> str:
    """The type of a tensor's elements or, if they are words, of their parts. That may be "i4" or "i2"."""
    if tensor not in producers or producers[tensor].is_reduction:
        return tensor.type
    node = producers[tensor]
    value = node.body[node.results.index(tensor)]
    if isinstance(value, Load):
        return content_type(value.tensor, producers)
    parts = parts_in(value)
    return parts[0].type if expr.is_float(parts[0].type) else f"i{expr.bit_width(value.type) // len(parts)}"


def source_numbers(weights: Sequence[Tensor], nodes: Sequence[Generic]) -> dict[Tensor, int]:
    """For each weight, and each tensor that the operations make of them, the number of its largest source."""
    numbers = {tensor: number for number, tensor in enumerate(weights)}
    for node in nodes:
        if sources := [numbers[tensor] for tensor in node.inputs if tensor in numbers]:
            largest = max(sources, key=lambda number: poly.estimate(weights[number].count))
            numbers.update(dict.fromkeys(node.results, largest))
    return numbers
