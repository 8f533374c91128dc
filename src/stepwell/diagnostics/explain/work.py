"""Count the products that one launch computes, and the bytes that it touches."""

import math
import operator
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass

from stepwell.ir.analysis import idioms
from stepwell.ir.analysis.attention import PEAK, Attention
from stepwell.ir.analysis.dots import dot_types
from stepwell.ir.analysis.masks import NEVER, is_hidden
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Apply, Const, Expr, Index, Tensor, bytes_of
from stepwell.ir.loops.function import DOT, IN_PLACE, Function, Generic, Opaque
from stepwell.lowering.schedules.attention import MOST_DEFAULT_KEYS

_SAMPLES = 500
_GOLDEN = (math.sqrt(5) - 1) / 2  # its multiples spread evenly over the keys
_INTEGER_OPERATIONS: dict[str, Callable[..., int]] = {
    "arith.index_cast": int,
    "arith.addi": operator.add,
    "arith.subi": operator.sub,
    "arith.muli": operator.mul,
    "arith.xori": operator.xor,
    "math.absi": abs,
}


@dataclass(frozen=True)
class Work:
    bytes: int  # that it reads and writes, each counted once
    cold_bytes: int = 0  # the part of those that is weights or inputs which no earlier launch has read
    operations: int = 0  # a multiplication and an addition for each term of its contractions
    terms_per_step: int = 1  # more for a dot product of packed words
    total_width: int = 4  # the bytes in each sum
    is_integer: bool = False
    may_skip: bool = False  # whether a mask that is data may let an attention skip some of those operations


def value_of(size: poly.Size, sizes: poly.Binding) -> int:
    """A size as a number, given the values of the symbols."""
    return max(0, poly.estimate(poly.substitute(size, sizes)))


def work_of(launch: Opaque, kernel: Function, sizes: poly.Binding, unread: Collection[Tensor]) -> Work:
    """The work of the kernel as it is after the graph passes, so a Winograd convolution counts its fewer products.

    `unread` has the weights and inputs of the program that no earlier launch has read.
    """
    local = dict(zip(kernel.symbols, (poly.substitute(size, sizes) for size in launch.sizes)))
    touched = _bytes_read(kernel, local)
    read = [min(touched[tensor], value_of(bytes_of(tensor), local)) for tensor in kernel.inputs]
    written = sum(value_of(bytes_of(tensor), sizes) for tensor in launch.results)
    if IN_PLACE in launch.attributes:  # a scatter then writes only its new rows, and reads none of the old ones
        read[0], written = 0, min(written, max(read[1:], default=0))
    cold_bytes = sum(size for size, view in zip(read, launch.operands) if view.tensor in unread)
    products = [node for node in kernel.nodes if isinstance(node, Generic) and idioms.factors(node.body)]
    if not products:
        return Work(sum(read) + written, cold_bytes)
    attention, total = Attention.in_kernel(kernel), products[0].body[0].type
    operations = sum(2 * _terms_per_step(node) * value_of(poly.product(node.sizes), local) for node in products)
    visible = _visible_share(attention, local) if attention else 1
    return Work(
        sum(read) + written,
        cold_bytes,
        operations=operations if visible is None else round(operations * visible),
        terms_per_step=_terms_per_step(products[0]),
        total_width=expr.byte_width(total),
        is_integer=not expr.is_float(total),
        may_skip=visible is None,
    )


def _visible_share(attention: Attention, sizes: poly.Binding) -> float | None:
    """The share of an attention's scores that it must compute, from a sample. It is None if that depends on data."""
    counts = [value_of(size, sizes) for size in attention.nest.sizes]
    query, key, hidden = attention.query_loop, len(counts) - 1, 0
    is_one_block = query is not None and counts[-1] <= MOST_DEFAULT_KEYS  # which is never skipped
    if is_one_block or is_hidden(attention.score, PEAK) is NEVER:
        return 1
    for sample in range(_SAMPLES):
        point = [int(count * (sample * math.sqrt(2) % 1)) for count in counts]
        point[key] = int(counts[key] * (sample * _GOLDEN % 1))
        if query is not None:
            point[query] = counts[query] * sample // _SAMPLES
        (score,) = expr.rewrite(expr.substitute([attention.score], {**sizes, **poly.bind_loops(point)}), _folded)
        if not isinstance(answer := is_hidden(score, expr.const(0, "f32")), Const):
            return None
        hidden += answer is not NEVER
    return 1 - hidden / _SAMPLES


def _folded(part: Expr) -> Expr:
    """The value of one of the integer operations that masks are made of, if its operands are known."""
    if not isinstance(part, Apply) or not all(isinstance(arg, Const | Index) for arg in part.args):
        return part
    operands = [getattr(arg, "value", None) for arg in part.args]
    relation, is_unsigned = expr.relation_of(part) if part.name == "arith.cmpi" else ("", False)
    compute = getattr(operator, relation) if relation and not is_unsigned else _INTEGER_OPERATIONS.get(part.name)
    if not compute or not all(isinstance(operand, int) for operand in operands):
        return part
    return expr.const(int(compute(*operands)), part.type)


def _terms_per_step(product: Generic) -> int:
    term = idioms.reduced_term(product.body)
    if not isinstance(term, Apply) or term.name != DOT:
        return 1
    return dot_types(term).depth


def _bytes_read(kernel: Function, sizes: poly.Binding) -> Counter[Tensor]:
    """How much of each tensor a kernel's loads can reach, which for a slice or a strided view is less than all.

    An index that comes from data may be the same every time, so a gather counts one row of its table.
    """
    touched: Counter[Tensor] = Counter()
    for node in kernel.nodes:
        if isinstance(node, Opaque):
            touched.update({tensor: value_of(bytes_of(tensor), sizes) for tensor in node.inputs})
            continue
        for load in node.loads:
            loops = frozenset().union(*map(poly.loops_in, load.index))
            count = value_of(poly.product(node.sizes[loop.number] for loop in loops), sizes)
            touched[load.tensor] += count * expr.byte_width(load.type)
    return touched
