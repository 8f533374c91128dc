"""Tell an embedding from the other tables of floats that a model looks rows up in, by what becomes of the rows."""

from collections.abc import Mapping, Sequence

from stepwell.ir.analysis import idioms
from stepwell.ir.loops import expr
from stepwell.ir.loops.expr import Tensor, is_op
from stepwell.ir.loops.function import Generic, Node

MOST_STEPS = 2  # elementwise operations after the lookup


def least_bits(lookup: Generic, users: Mapping[Tensor, Sequence[Node]], steps: int = MOST_STEPS) -> int:
    """The fewest bits that the table of a lookup can do with.

    Numbers that become integers need all of theirs. So does a mask, which a softmax reads, and whose infinities would
    spoil their blocks. Factors that are spread over another tensor, as a rotation's are over the heads, need 16.
    """
    is_softmax = lookup.is_reduction and is_op(lookup.body[0], "arith.maximumf")
    if is_softmax or any(is_op(part, "arith.fptosi", "arith.fptoui") for part in expr.walk(lookup.body)):
        return 32
    if lookup.is_reduction or not steps:
        return 0
    bits = 0
    for user in (user for result in lookup.results for user in users.get(result, ()) if isinstance(user, Generic)):
        if not idioms.factors(user.body):
            bits = max(bits, least_bits(user, users, steps - 1), 16 * _is_spread_factor(lookup.results[0], user))
    return bits


def _is_spread_factor(tensor: Tensor, user: Generic) -> bool:
    spread = [load for load in user.loads if load.tensor is tensor and len(load.loops) < len(user.sizes)]
    products = (part for part in expr.walk(user.body) if is_op(part, "arith.mulf"))
    return any(idioms.plain_factor(factor) in spread for product in products for factor in product.args)
