"""Recognise sums, contractions and windows from indexing maps and bodies."""

import math
from collections.abc import Sequence

from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Accumulator, Apply, Expr, Load
from stepwell.ir.loops.function import DOT
from stepwell.ir.loops.poly import Atom

_IDENTITIES = {
    **dict.fromkeys(("arith.addf", "arith.addi", "arith.ori", "arith.xori", "arith.maxui"), 0),
    **dict.fromkeys(("arith.mulf", "arith.muli"), 1),
    **dict.fromkeys(("arith.andi", "arith.minui"), -1),
    "arith.maximumf": -math.inf,
    "arith.minimumf": math.inf,
}
_WIDENINGS = ("arith.extf", "arith.extsi", "arith.extui")


def identity(combiner: Apply) -> Expr | None:
    """The neutral element of an operation whose operands may be regrouped."""
    if combiner.name in ("arith.maxsi", "arith.minsi"):
        return expr.const(2 ** (expr.bit_width(combiner.type) - 1) - (combiner.name == "arith.minsi"), combiner.type)
    return expr.const(_IDENTITIES[combiner.name], combiner.type) if combiner.name in _IDENTITIES else None


def reduced_term(update: Sequence[Expr]) -> Expr | None:
    """What a reduction combines into its accumulator, if it may do so in any order."""
    if len(update) != 1 or not isinstance(update[0], Apply) or identity(update[0]) is None:
        return None
    terms = [arg for arg in update[0].args if not isinstance(arg, Accumulator)]
    return terms[0] if len(terms) == 1 and not terms[0].accumulates else None


def is_sum(update: Sequence[Expr]) -> bool:
    """Whether a reduction adds its terms, rather than taking their largest, say."""
    return reduced_term(update) is not None and getattr(update[0], "name", "") in ("arith.addf", "arith.addi")


def factors(update: Sequence[Expr]) -> tuple[Load, ...]:
    """The two operands of a reduction that sums products of elements, or an empty tuple for any other.

    A narrow weight that is unpacked in the product is given as the load of its codes.
    """
    term = reduced_term(update)
    if not isinstance(term, Apply) or term.name not in ("arith.mulf", "arith.muli", DOT) or not is_sum(update):
        return ()
    operands = [plain_factor(arg) or _codes_in(arg) for arg in term.args]
    loads = tuple(dict.fromkeys(operand for operand in operands if isinstance(operand, Load)))
    return loads if len(loads) == 2 else ()


def plain_factor(factor: Expr) -> Load | None:
    """The load that a factor is, perhaps widened, or None if the factor computes anything more."""
    inner = factor.args[0] if isinstance(factor, Apply) and factor.name in _WIDENINGS else factor
    return inner if isinstance(inner, Load) else None


def _codes_in(factor: Expr) -> Load | None:
    """The largest of the tensors in a factor that are packed in panels, as only weights are."""
    packed = [load for load in expr.loads([factor]) if any(panel_of(load, loop) for loop in load.loops)]
    return max(packed, key=lambda load: poly.estimate(load.tensor.count), default=None)


def sliding_loops(load: Load, parallel: int) -> set[Atom]:
    """The parallel loops along which a load slides a window."""
    sliding = set()
    for index in load.index:
        loops = poly.loops_in(index)
        if any(loop.number >= parallel for loop in loops):
            sliding |= {loop for loop in loops if loop.number < parallel}
    return sliding


def panel_of(load: Load, loop: Atom) -> int | None:
    """The width of the panels in which a load's tensor is packed along a loop."""
    atom = poly.as_atom(load.index[-1]) if load.index else None
    width = atom.args[1] if atom and atom.kind == "mod" and atom.args[0] == loop.poly else None
    return width if isinstance(width, int) else None


def spacing(load: Load, loop: Atom) -> int:
    """Roughly how far apart in memory a loop's iterations are: 0 if the load does not move with it."""
    stride = load.stride(loop)
    if stride is not None:
        return abs(poly.estimate(stride))
    moved = {poly.operand(n) for n, arg in enumerate(load.args) if loop in arg.loops} | {loop}
    steps = [step for step, index in zip(poly.strides(load.shape), load.index) if moved & poly.variables(index)]
    return min(map(poly.estimate, steps), default=0)
