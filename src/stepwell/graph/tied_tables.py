"""Let an embedding that is tied to a product read the product's copy, so that the original need not be kept."""

from collections.abc import Sequence
from typing import NamedTuple

from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Expr, Index, Load
from stepwell.ir.loops.function import Generic, Node
from stepwell.ir.loops.poly import Shape
from stepwell.ir.loops.reindex import redirect


class Moved(NamedTuple):
    """A product's load of a whole weight, and an equal value over the same loops that reads only a copy."""

    original: Load
    copy: Expr


def is_whole(load: Load, sizes: Shape) -> bool:
    """Whether loops of the given sizes read all of a tensor, with one loop for each dimension."""
    loops = list(map(poly.as_atom, load.index))
    return load.shape == tuple(sizes[loop.number] if loop and loop.kind == "loop" else None for loop in loops)


def looking_up_in(node: Node, moves: Sequence[Moved]) -> Node:
    """Make an operation's lookups in moved weights read their copies."""
    for original, copy in moves:
        if isinstance(node, Generic) and any(load.args for load in node.loads if load.tensor is original.tensor):

            def change(load: Load) -> Expr | None:
                binding = {atom: index for old, index in zip(original.index, load.index) if (atom := poly.as_atom(old))}
                (value,) = expr.substitute([copy], binding)
                numbers = (part.value for part in expr.walk([value]) if isinstance(part, Index))
                if any(atom.kind == "operand" for number in numbers for atom in poly.variables(number)):
                    return None  # only a load can take an index from data
                gathers = {e: Load(e.tensor, e.shape, e.index, None, load.args) for e in expr.loads([value])}
                return None if load.padding else expr.replace([value], gathers)[0]

            node = redirect(node, original.tensor, original.shape, change) or node
    return node
