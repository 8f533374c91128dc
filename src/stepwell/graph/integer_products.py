"""Multiply quantized tensors as signed bytes, and apply their zero points and scales to the sums.

contraction((%a - za) * sa, (%b - zb) * sb)        %s = contraction(%a, %b) : i8 x i8 -> i32
                                                   (%s - za * sum(%b) - zb * (sum(%a) - K * za)) * (sa * sb)
"""

from dataclasses import dataclass, replace

from stepwell.graph.accelerator import Accelerator, offer
from stepwell.graph.initial_value import add_initial_value
from stepwell.graph.inline import inline
from stepwell.graph.simplify import simplify
from stepwell.ir.analysis import idioms
from stepwell.ir.analysis.contraction import Contraction
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Accumulator, Apply, Const, Expr, Load, Tensor, apply, const, is_float
from stepwell.ir.loops.function import Function, Generic, Node, View, elementwise
from stepwell.ir.loops.nest import Nest
from stepwell.ir.loops.reindex import redirect

MOST_DEPTH = 2**31 // 255**2  # a longer sum may wrap in i32, which only a sum of that type or less does anyway
_MOST_PRODUCERS = 3  # widening, centring and scaling may each be an operation
_FROM_BYTES = {"arith.extsi": False, "arith.sitofp": False, "arith.extui": True, "arith.uitofp": True}


@dataclass(frozen=True)
class _Quantized:
    """An operand whose value is `(raw - zero) * scale`, where `raw` and `zero` are bytes."""

    raw: Load
    is_unsigned: bool
    zero: Expr
    scale: Expr | None = None

    @property
    def parameters(self) -> frozenset[poly.Atom]:
        return self.zero.loops | (self.scale.loops if self.scale else frozenset())

    def value(self, type: str) -> Expr:
        raw, zero = (_widened(byte, self.is_unsigned) for byte in (self.raw, self.zero))
        centred = _converted(raw - zero, type)
        return centred * self.scale if self.scale else centred


def integer_products(function: Function, left: str = "i8", accelerator: Accelerator | None = None) -> None:
    """Rewrite each contraction of quantized tensors as one of integers.

    `left` is the type that a dot product takes on the side that is not the weights: "i8", "u8" or "i16". A product
    that the accelerator takes has signed bytes on both sides instead.
    """
    if not any(tensor.type == "i8" for node in function.nodes for tensor in node.inputs):
        return
    producers: dict[Tensor, Generic] = {}
    weight_only = function.weight_only()
    nodes: list[Node] = []
    for node in function.nodes:
        if isinstance(node, Generic) and not node.is_reduction and len(node.results) == 1:
            producers[node.results[0]] = node
        if not isinstance(node, Generic):
            nodes.append(node)
        elif accelerator and _takes_any(accelerator, in_bytes := _rewritten(node, producers, weight_only, "i8")):
            nodes += in_bytes
        else:
            nodes += _rewritten(node, producers, weight_only, left) or [node]
    if nodes != function.nodes:
        function.nodes = nodes
        simplify(function)


def _takes_any(accelerator: Accelerator, nodes: list[Node]) -> bool:
    contractions = (Contraction.of(Nest.of(node)) for node in nodes if isinstance(node, Generic))
    return any(contraction and not isinstance(offer(contraction, accelerator), str) for contraction in contractions)


def _widened(byte: Expr, is_unsigned: bool = False) -> Expr:
    if isinstance(byte, Const):
        return const(int(byte.value) & 255 if is_unsigned else byte.value, "i32")
    return apply("arith.extui" if is_unsigned else "arith.extsi", byte, type="i32")


def _converted(value: Expr, type: str) -> Expr:
    name = "sitofp" if is_float(type) else "extsi" if type == "i64" else "trunci"
    return value if type == "i32" else apply(f"arith.{name}", value, type=type)


def _as_byte(value: Expr, is_unsigned: bool) -> Expr | None:
    if isinstance(value, Const):
        return const(value.value, "i8") if value.value + 128 * (not is_unsigned) in range(256) else None
    is_widened = isinstance(value, Apply) and _FROM_BYTES.get(value.name) == is_unsigned
    return value.args[0] if is_widened and value.args[0].type == "i8" else None


def _quantized(value: Expr) -> _Quantized | None:
    if isinstance(value, Load):
        return _Quantized(value, False, const(0, "i8")) if value.type == "i8" and not value.args else None
    if not isinstance(value, Apply) or value.type in ("f16", "bf16", "i8"):
        return None
    first, last = value.args[0], value.args[-1]
    operand = _quantized(first)
    if value.name in _FROM_BYTES and operand and (first.type == "i8" or not _FROM_BYTES[value.name]):
        return replace(operand, is_unsigned=_FROM_BYTES[value.name]) if first.type == "i8" else operand
    if value.name in ("arith.subi", "arith.subf") and operand and not operand.scale and operand.zero is const(0, "i8"):
        zero = _as_byte(last, operand.is_unsigned)
        return replace(operand, zero=zero) if zero else None
    if value.name == "arith.mulf":
        operand, scale = (operand, last) if operand else (_quantized(last), first)
        return operand and replace(operand, scale=operand.scale * scale if operand.scale else scale)
    return None


def _factors(node: Generic) -> tuple[Expr, ...]:
    term = idioms.reduced_term(node.body) if node.is_reduction else None
    if not isinstance(term, Apply) or not isinstance(node.body[0], Apply):
        return ()
    is_product = (node.body[0].name, term.name) in (("arith.addf", "arith.mulf"), ("arith.addi", "arith.muli"))
    return term.args if is_product else ()


def _rewritten(node: Generic, producers: dict[Tensor, Generic], weight_only: set[Tensor], left: str) -> list[Node]:
    """The operations that replace a contraction of quantized tensors, or an empty list for any other operation."""
    before: list[Node] = []
    for side in range(len(_factors(node))):
        factor = _factors(node)[side]
        if isinstance(factor, Load) and not _quantized(factor) and factor.tensor in producers:
            node = _with_producer(node, producers[factor.tensor], producers, before) or node
    operands = [quantized for factor in _factors(node) if (quantized := _quantized(factor))]
    if len(operands) != 2 or any(loop.number >= node.parallel for operand in operands for loop in operand.parameters):
        return []
    type, depth = node.results[0].type, poly.product(node.sizes[node.parallel :])
    if (is_float(type) or type == "i64") and not poly.at_most(depth, MOST_DEPTH):
        return []
    last, fixed = poly.loop(max(node.parallel - 1, 0)), weight_only | _made_from(weight_only, before)
    operands.sort(
        key=lambda operand: (
            operand.raw.tensor in fixed,
            not idioms.sliding_loops(operand.raw, node.parallel),
            last in operand.raw.loops,
        )
    )
    has_columns = any(loop.number < node.parallel for loop in operands[1].raw.loops - operands[0].raw.loops)
    a, b = _stored(operands[0], left if has_columns else "i8", node, before), _stored(operands[1], "i8", node, before)

    def total(term: Expr) -> Expr:
        kept = [number for number in range(node.parallel) if poly.loop(number) in term.loops]
        summed = replace(node, body=(Accumulator(0, "i32") + term,), init=(const(0, "i32"),))
        summed = summed.with_order([*kept, *range(node.parallel, len(node.sizes))])
        before.append(replace(summed, results=(result := Tensor("i32", summed.shape),)))
        return View(result, result.shape).at([poly.loop(number).poly for number in kept])

    raw, zero = (_widened(byte, a.is_unsigned) for byte in (a.raw, a.zero))
    value = total(raw * _widened(b.raw))
    if zero is not zero.like(0):
        value -= zero * total(_widened(b.raw))
    if b.zero is not b.zero.like(0):
        value -= _widened(b.zero) * (total(raw) - apply("arith.index_cast", expr.Index(depth), type="i32") * zero)
    value = _converted(value, type)
    if scale := a.scale * b.scale if a.scale and b.scale else a.scale or b.scale:
        value *= scale
    return [*before, add_initial_value(node, value)]


def _made_from(tensors: set[Tensor], nodes: list[Node]) -> set[Tensor]:
    return {result for node in nodes if node.inputs and tensors.issuperset(node.inputs) for result in node.results}


def _with_producer(
    node: Generic, producer: Generic, producers: dict[Tensor, Generic], before: list[Node]
) -> Generic | None:
    """Dequantize an operand inside the contraction, where its padding becomes the zero point."""
    for _ in range(_MOST_PRODUCERS):
        for load in producer.loads:
            if load.type != "i8" and load.tensor in producers and len(load.loops) == producer.parallel:
                producer = inline(producers[load.tensor], producer) or producer
    if not (operand := _quantized(producer.body[0])):
        return None
    raw = elementwise(producer.shape, operand.raw, producer.location)
    before.append(raw)

    def change(load: Load) -> Expr | None:
        if load.args or operand.parameters & {poly.loop(dim) for dim in load.padded_dims}:
            return None
        if load.padding and (load.padding.fill is not load.like(0) or operand.zero.loops):
            return None
        zero, *scale = expr.substitute([operand.zero, *filter(None, [operand.scale])], poly.bind_loops(load.index))
        moved = expr.load(raw.results[0], load.shape, load.index).with_padding(load.padded_dims, zero)
        return _Quantized(moved, operand.is_unsigned, zero, *scale).value(load.type)

    return redirect(node, producer.results[0], producer.shape, change)


def _stored(operand: _Quantized, type: str, node: Generic, before: list[Node]) -> _Quantized:
    """An equal operand that is stored as `type`, which is "i8", "u8" or "i16".

    The copy is appended to `before`. Any padding that is not a constant is written out in it.
    """

    def flipped(byte: Expr) -> Expr:
        if operand.is_unsigned != (type == "u8"):
            byte = const(int(byte.value) ^ 128, "i8") if isinstance(byte, Const) else byte ^ 128
        if type != "i16":
            return byte
        return const(byte.value, type) if isinstance(byte, Const) else apply("arith.extsi", byte, type=type)

    load = operand.raw
    fill = load.padding.fill if load.padding else const(0, "i8")
    shape, index, source = list(load.shape), list(load.index), list(poly.counters(len(load.shape)))
    written, inside = () if isinstance(fill, Const) else load.padded_dims, const(1, "i1")
    for dim in written:
        bounds = poly.extent(index[dim], node.sizes)
        assert bounds, "a padded index is linear"
        shape[dim], index[dim], source[dim] = bounds[1] - bounds[0] + 1, index[dim] - bounds[0], source[dim] + bounds[0]
        inside &= expr.in_bounds(source[dim], load.shape[dim])
    value = expr.select(inside, expr.load(load.tensor, load.shape, source).with_padding(written), fill)
    before.append(copy := elementwise(shape, flipped(value), node.location))
    moved = View(copy.results[0], copy.shape).at(index).with_padding({*load.padded_dims} - {*written}, flipped(fill))
    return _Quantized(moved, type == "u8", flipped(operand.zero), operand.scale)
