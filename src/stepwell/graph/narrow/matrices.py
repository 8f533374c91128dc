"""See a weight, as one product or one lookup reads it, as a batch of matrices whose elements have a formula.

The formula is that of the elementwise operations which make the weight, so it shows a dequantization whole.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from stepwell.ir.analysis import idioms
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Expr, Load, Tensor
from stepwell.ir.loops.function import Function, Generic
from stepwell.ir.loops.poly import Atom, Shape, Size

LEAST_ELEMENTS = 1024  # unpacking a smaller weight in every call would cost more than its memory is worth
LEAST_PACKED_DEPTH = 8  # a shorter loop holds no whole word of 4-bit codes
MOST_OPERATIONS = 150  # in a formula


@dataclass(frozen=True)
class Matrices:
    """The dimensions are those of the batch, then the depth, and then the columns. A table's rows are its columns."""

    load: Load
    sizes: tuple[int, ...]
    index: Shape  # at which the reader has each dimension: by a loop, or by an operand of the load
    element: Load  # the same load, over counters for these dimensions

    @property
    def depth(self) -> Atom:
        return poly.loop(len(self.sizes) - 2)

    @property
    def column(self) -> Atom:
        return poly.loop(len(self.sizes) - 1)

    @property
    def count(self) -> int:
        return poly.estimate(poly.product(self.sizes))

    @property
    def is_table(self) -> bool:
        """Whether the reader looks columns up by indices, as an embedding does, and does not multiply by them."""
        return not poly.loops_in(self.index[-1])

    @property
    def depth_loop(self) -> Atom:
        """The reader's loop along the depth."""
        (loop,) = poly.loops_in(self.index[-2])
        return loop


def weights_read(node: Generic, weight_only: set[Tensor]) -> list[Matrices]:
    """The large weights of floats that an operation multiplies by, or looks rows up in."""
    if not weight_only.isdisjoint(node.results):
        return []
    factors = idioms.factors(node.body)
    loads = [load for load in node.loads if load.tensor in weight_only and expr.is_float(load.type)]
    found = (_multiplied(node, load, factors) if load in factors else _looked_up(node, load) for load in loads)
    return [matrices for matrices in found if matrices and matrices.count >= LEAST_ELEMENTS]


def output_heads(weights: Sequence[Matrices]) -> set[Tensor]:
    """The weights of products that have the shape of an embedding, as a language model's last one has."""
    vocabularies = {matrices.sizes for matrices in weights if matrices.is_table}
    return {matrices.load.tensor for matrices in weights if matrices.sizes in vocabularies and not matrices.is_table}


def _multiplied(node: Generic, load: Load, factors: Sequence[Load]) -> Matrices | None:
    (other,) = (factor for factor in factors if factor is not load)
    own = [loop for loop in _loops_of_index(load) if loop.number < node.parallel]
    depths = [loop for loop in _loops_of_index(load) if loop.number >= node.parallel]
    if not own or not depths or idioms.sliding_loops(load, node.parallel) or len(other.loops) == len(node.sizes):
        return None

    def merit(loop: Atom) -> tuple[bool, int]:
        """The other operand should lie along the depth, which must not be a window's."""
        is_window = any(loop in poly.variables(index) and len(poly.loops_in(index)) > 1 for index in other.index)
        is_long = poly.estimate(node.sizes[loop.number]) >= LEAST_PACKED_DEPTH
        return is_long and not is_window, -idioms.spacing(other, loop)

    column = max(own, key=lambda loop: (loop not in other.loops, loop))
    return _over(node, load, max(depths, key=merit), column) if column not in other.loops else None


def _looked_up(node: Generic, load: Load) -> Matrices | None:
    loops = _loops_of_index(load)
    if len(load.args) != 1 or not loops:
        return None
    return _over(node, load, min(loops, key=lambda loop: idioms.spacing(load, loop)), poly.operand(0))


def _loops_of_index(load: Load) -> list[Atom]:
    """The loops in a load's index, without those that only its operands depend on."""
    return sorted(frozenset().union(*map(poly.loops_in, load.index)))


def _over(node: Generic, load: Load, depth: Atom, column: Atom) -> Matrices | None:
    """An index that is computed from data must have a dimension to itself, all of which then counts."""
    size_of: dict[Atom, Size] = {}
    for index, size in zip(load.index, load.shape):
        if any(atom.kind == "operand" for atom in poly.variables(index)):
            if not (operand := poly.as_atom(index)) or operand.args or operand in size_of:
                return None
            size_of[operand] = size
    size_of |= {loop: node.sizes[loop.number] for loop in _loops_of_index(load)}
    order = [*(atom for atom in size_of if atom not in (depth, column)), depth, column]
    sizes = tuple(size for atom in order if isinstance(size := size_of[atom], int))
    is_fixed = all(isinstance(size, int) for size in (*load.shape, poly.split_constant(load.offset)[0]))
    if load.padding or len(sizes) < len(order) or not is_fixed:
        return None
    binding = dict(zip(order, poly.counters(len(order))))
    element = expr.load(load.tensor, load.shape, [poly.substitute(index, binding) for index in load.index])
    return Matrices(load, sizes, tuple(atom.poly for atom in order), element)


def elementwise_producers(function: Function, weight_only: set[Tensor]) -> dict[Tensor, Generic]:
    """The operation that makes each tensor which is computed from weights, element by element."""
    nodes = (node for node in function.nodes if isinstance(node, Generic) and not node.is_reduction)
    return {node.results[0]: node for node in nodes if len(node.results) == 1 and node.results[0] in weight_only}


def formula_of(matrices: Matrices, producers: Mapping[Tensor, Generic]) -> Expr:
    """The element, with each load of a tensor that `producers` make replaced by what makes it."""
    # With bounds, the quotients that come of reshaping fold away.
    variables = [poly.bounded_variable(0, size - 1) for size in matrices.sizes]

    def expanded(part: Expr) -> Expr:
        if not isinstance(part, Load) or part.padding or part.args or part.tensor not in producers:
            return part
        producer = producers[part.tensor]
        if any(load.padding for load in producer.loads):
            return part
        index = poly.delinearize(part.offset, producer.shape)
        (value,) = expr.rewrite(expr.substitute(producer.body, poly.bind_loops(index)), expanded)
        return value if len(expr.walk([value])) <= MOST_OPERATIONS else part

    bounded = expr.substitute([matrices.element], poly.bind_loops(variable.poly for variable in variables))
    return expr.substitute(expr.rewrite(bounded, expanded), dict(zip(variables, poly.counters(len(variables)))))[0]
