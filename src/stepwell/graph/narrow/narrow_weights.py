"""Round each large weight that is still wide to what `precision` asks: bf16, or blocks of 8 or 4 bits."""

from collections import Counter
from collections.abc import Sequence

from stepwell.graph.narrow.codes import LEAST_BLOCK, stored_bits
from stepwell.graph.narrow.lookups import least_bits
from stepwell.graph.narrow.matrices import Matrices, elementwise_producers, output_heads, weights_read
from stepwell.graph.narrow.quantize_weights import quantized_weight
from stepwell.graph.shared_nodes import SharedNodes
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Expr, Load, as_float
from stepwell.ir.loops.function import Function, Generic, View
from stepwell.options import PRECISION_BITS

WIDER_SHARE = 1 / 12  # of a model's weights, the most that keep 8 bits for being small


def narrow_weights(function: Function, precision: str) -> None:
    weight_only, bits = function.weight_only(with_sine_tables=False), PRECISION_BITS[precision]
    producers = elementwise_producers(function, weight_only)
    readings = {node: weights_read(node, weight_only) for node in function.nodes if isinstance(node, Generic)}
    sensitive = _sensitive([matrices for each in readings.values() for matrices in each])
    new, users = SharedNodes(), function.users()
    for node in function.nodes:
        new.location = node.location
        if isinstance(node, Generic):
            narrowed: dict[Load, Expr] = {}
            for matrices in readings[node]:
                wanted = 16 if not takes_blocks(matrices) else max(bits, 8) if matrices in sensitive else bits
                wanted = max(wanted, least_bits(node, users)) if matrices.is_table else wanted
                if wanted < stored_bits(matrices, producers) <= 32:
                    load = in_bf16(matrices.load, new) if wanted == 16 else quantized_weight(matrices, wanted, new)
                    narrowed[matrices.load] = as_float(load, matrices.load.type)
            node = node.with_expressions(lambda roots: expr.replace(roots, narrowed)) if narrowed else node
        new.nodes.append(node)
    function.nodes = new.nodes
    function.drop_dead_nodes()


def takes_blocks(matrices: Matrices) -> bool:
    return matrices.sizes[-2] >= LEAST_BLOCK


def in_bf16(load: Load, new: SharedNodes) -> Load:
    whole = View(load.tensor, load.shape).at(poly.counters(len(load.shape)))
    return Load(new.map(load.shape, as_float(whole, "bf16")), load.shape, load.index, None, load.args)


def _sensitive(weights: Sequence[Matrices]) -> set[Matrices]:
    """The weights that 4 bits would harm most for what they save.

    One is a language model's output head, whose errors no later layer averages out. The others are the smallest
    matrices: rounding adds as much error to a small layer's results as to a large one's.
    """
    heads = output_heads(weights)
    totals: Counter[int] = Counter()
    for count in {matrices.load.tensor: matrices.count for matrices in weights}.values():
        totals[count] += count

    def is_small(count: int) -> bool:
        return sum(total for other, total in totals.items() if other <= count) <= WIDER_SHARE * totals.total()

    return {matrices for matrices in weights if matrices.load.tensor in heads or is_small(matrices.count)}
