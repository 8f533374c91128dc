"""Find, in a weight's formula, the few bits for each element that it is made from.

float((bytes[n, k / 2] >> 4 * (k % 2)) & 15 - zero[n, k / 32]) * scale[n, k / 32]
      `---------------- the code ---------'  `- a parameter -'   `- another -----'
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from stepwell.graph.narrow.matrices import Matrices, formula_of
from stepwell.ir.analysis.ranges import integer_range
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Expr, Index, Load, Tensor
from stepwell.ir.loops.function import Generic
from stepwell.ir.loops.poly import Atom, Size

CODE_BITS = (2, 4, 8, 16)
LEAST_BLOCK = 16  # with fewer elements to share them, parameters take as much room as the codes
_USUAL_BLOCKS = tuple(2**power for power in range(4, 11))


@dataclass(frozen=True)
class Coded:
    """A weight whose `value` is a function of a `code` for each element, and of `parameters` that many share."""

    value: Expr
    code: Expr
    bits: int
    parameters: tuple[Expr, ...]
    block: int | None  # how many neighbours along the depth share the parameters, unless they all do
    is_even: bool  # whether nothing but the code changes within a block


def coded(matrices: Matrices, value: Expr) -> Coded | None:
    """Take a weight's formula apart at its narrowest value, or return None if none is narrower than the weight."""
    dense = {load for load in expr.loads([value]) if _is_dense(load, matrices)}
    cuts = [part for part in expr.walk([value]) if dense and dense.isdisjoint(_outside(value, part))]
    code = min(reversed(cuts), key=_bits_of, default=value)
    if _bits_of(code) >= expr.bit_width(value.type) or _bits_of(code) not in CODE_BITS:
        return None
    depth = matrices.sizes[-2]
    blocks = {part: _block_of(part, matrices.depth, depth) for part in _parameters(value, code, matrices)}
    shared = [block for part, block in blocks.items() if LEAST_BLOCK <= block < depth and matrices.column in part.loops]
    block = math.gcd(*shared) or None
    leaves = [part for part in _outside(value, code) if isinstance(part, Load | Index)]
    gathered = {poly.loop(dim) for dim, index in enumerate(matrices.index) if not poly.loops_in(index)}
    if any(isinstance(part, Index) and part.loops & gathered for part in _outside(value, code, *blocks)):
        return None  # it uses the number of the row that is looked up, which only a load can take from data
    lengths = {_block_of(leaf, matrices.depth, depth) for leaf in leaves}
    is_even = all(length >= depth or (block and length % block == 0) for length in lengths)
    return Coded(value, code, _bits_of(code), tuple(blocks), block, is_even)


def stored_bits(matrices: Matrices, producers: Mapping[Tensor, Generic]) -> int:
    """The bits for each element that `keep_narrow` would store a weight in, without its parameters."""
    codes = coded(matrices, formula_of(matrices, producers)) if matrices.load.tensor in producers else None
    return codes.bits if codes else expr.bit_width(matrices.load.type)


def _bits_of(value: Expr) -> int:
    if expr.is_float(value.type) or value.type == "index":
        return expr.bit_width(value.type)
    low, high = integer_range(value)
    return next((bits for bits in CODE_BITS if high - low < 2**bits and value.type != "i1"), 64)


def _is_dense(load: Load, matrices: Matrices) -> bool:
    """Whether a load has something of its own for each element, or for each few that share a word."""
    is_large = poly.estimate(load.tensor.count) * LEAST_BLOCK > matrices.count
    blocks = (_block_of(load, poly.loop(number), size) for number, size in enumerate(matrices.sizes))
    return is_large and max(blocks) < LEAST_BLOCK


def _outside(value: Expr, *inner: Expr) -> set[Expr]:
    """The parts of a value that are reached without passing through any of `inner`."""
    reached, waiting = set(), [value]
    while waiting:
        if (part := waiting.pop()) not in inner and part not in reached:
            reached.add(part)
            waiting += part.args
    return reached


def _parameters(value: Expr, code: Expr, matrices: Matrices) -> list[Expr]:
    """The largest parts of a value that read weights, and that are the same along a block or in all the columns."""
    parts = expr.walk([value])
    if value is code or not any(isinstance(part, Load) for part in parts):
        return []
    depth = matrices.sizes[-2]
    is_shared = _block_of(value, matrices.depth, depth) >= min(LEAST_BLOCK, depth) or matrices.column not in value.loops
    if is_shared and code not in parts and value.type != "index":
        return [value]
    return list(dict.fromkeys(part for arg in value.args for part in _parameters(arg, code, matrices)))


def _block_of(value: Expr, counter: Atom, size: int) -> int:
    """The longest blocks of a loop's iterations within which a value stays the same."""
    parts = [part for part in expr.walk([value]) if isinstance(part, Load | Index)]
    indices = [index for part in parts for index in part.indices if counter in poly.variables(index)]
    if not indices:
        return size
    for block in sorted({*_USUAL_BLOCKS, *(d for index in indices for d in _divisors(index))}, reverse=True):
        within = poly.bounded_variable(0, block - 1)
        binding = {counter: counter.poly * block + within.poly}
        if not any(within in poly.variables(poly.substitute(index, binding)) for index in indices):
            return block
    return 1


def _divisors(index: Size) -> list[int]:
    atoms = [atom for monomial in poly.terms(index) for atom in monomial if atom.args]
    own = [atom.args[1] for atom in atoms if atom.kind == "floordiv" and isinstance(atom.args[1], int)]
    return own + [divisor for atom in atoms for divisor in _divisors(atom.args[0])]
