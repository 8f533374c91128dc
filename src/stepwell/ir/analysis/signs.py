"""Find the tensors of floats that are never negative, such as those that a ReLU makes."""

from collections.abc import Sequence

from stepwell.ir.loops import expr
from stepwell.ir.loops.expr import Apply, Const, Expr, Load, Tensor
from stepwell.ir.loops.function import Generic, Node

_IF_ALL_ARE = ("arith.addf", "arith.mulf", "arith.minimumf", "arith.extf", "arith.truncf")


def never_negative(nodes: Sequence[Node]) -> set[Tensor]:
    """The results of some operations whose elements are each at least 0, or a NaN."""
    tensors: set[Tensor] = set()
    for node in (node for node in nodes if isinstance(node, Generic) and not node.is_reduction):
        known: set[Expr] = set()
        for part in expr.walk(node.body):
            if _holds(part, known, tensors):
                known.add(part)
        tensors.update(result for result, value in zip(node.results, node.body) if value in known)
    return tensors


def _holds(part: Expr, known: set[Expr], tensors: set[Tensor]) -> bool:
    """Whether an expression is never negative, given those of its operands and the tensors that are not."""
    if isinstance(part, Const):
        return expr.is_float(part.type) and part.value >= 0
    if isinstance(part, Load):
        return part.tensor in tensors and (not part.padding or _holds(part.padding.fill, known, tensors))
    if expr.is_op(part, "arith.select") and expr.is_float(part.type):
        test, chosen, other = part.args  # as in `x < 0 ? 0 : x`, the test may show that the other value is no less
        return chosen in known and (other in known or test is expr.compare("lt", other, chosen))
    if expr.is_op(part, "arith.maximumf"):
        return not known.isdisjoint(part.args)
    return isinstance(part, Apply) and part.name in _IF_ALL_ARE and known.issuperset(part.args)
