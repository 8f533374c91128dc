"""See a contraction as a batch of matrix products, whose rows, columns and depth are each some loops, flattened."""

from dataclasses import dataclass, replace

from stepwell.ir.analysis import idioms
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Load
from stepwell.ir.loops.nest import MIN_REUSE, Nest
from stepwell.ir.loops.poly import Atom, Size
from stepwell.targets.gpu.description import Gpu
from stepwell.targets.gpu.units import Units


@dataclass(frozen=True)
class Operand:
    """One operand of a product.

    It is copied in vectors along whichever of `own` and `depth` is contiguous in memory.
    """

    load: Load
    own: Units  # the rows or the columns
    depth: Units
    along_depth: bool

    @property
    def width(self) -> int:
        return max(self.own.width, self.depth.width)

    @property
    def bytes(self) -> int:
        return expr.byte_width(self.load.type)

    def is_async(self, gpu: Gpu) -> bool:
        """Whether the operand can be copied asynchronously.

        Such a copy moves at least four bytes, and pads with zeros.
        """
        pads_with_zeros = not self.load.padding or self.load.padding.fill is expr.const(0, self.load.type)
        return gpu.async_copies and self.width * self.bytes >= 4 and pads_with_zeros


@dataclass(frozen=True)
class Product:
    nest: Nest
    batch: Units
    rows: Units
    columns: Units
    depth: Units
    left: Operand
    right: Operand

    @property
    def type(self) -> str:
        return self.nest.update[0].type


def product_of(nest: Nest, gpu: Gpu) -> Product | None:
    """A nest as a product, or None unless it is a contraction that uses each element often enough for a tile to pay."""
    if not (loads := idioms.factors(nest.update)):
        return None
    if any(load.args or load.type == "i1" for load in loads) or nest.parallel == len(nest.sizes):
        return None
    last, parallel = poly.loop(nest.parallel - 1), range(nest.parallel)
    left, right = sorted(loads, key=lambda load: last in load.loops)
    if last in left.loops or last not in right.loops:
        return None
    batch = Units.of(nest, [n for n in parallel if poly.loop(n) in left.loops & right.loops])
    rows = Units.of(nest, [n for n in parallel if poly.loop(n) not in right.loops])
    columns = Units.of(nest, [n for n in parallel if poly.loop(n) in right.loops - left.loops])
    depth = Units.of(nest, range(nest.parallel, len(nest.sizes)))
    if min(poly.estimate(units.count) for units in (rows, columns, depth)) < MIN_REUSE:
        return None
    return Product(
        nest, batch, rows, columns, depth, _operand(left, rows, depth, gpu), _operand(right, columns, depth, gpu)
    )


def _operand(load: Load, own: Units, depth: Units, gpu: Gpu) -> Operand:
    # A panel is filled out beyond the last column, so a vector may overrun that.
    panel = load.shape[-1] if len(own.loops) == 1 and idioms.panel_of(load, own.loops[0]) == load.shape[-1] else None
    across, deep = _width(load, own, panel or own.sizes[-1], gpu), _width(load, depth, depth.sizes[-1], gpu)
    nearest = [idioms.spacing(load, units.loops[-1]) or 1 << 62 for units in (own, depth)]
    if (deep, -nearest[1]) >= (across, -nearest[0]):
        return Operand(load, own, replace(depth, width=deep), True)
    return Operand(load, replace(own, width=across), depth, False)


def _width(load: Load, units: Units, length: Size, gpu: Gpu) -> int:
    loop, width = units.loops[-1], gpu.width(length, load.type, max_width=16)
    while width > 1 and not _is_aligned_run(load, loop, width):
        width //= 2
    return width


def _is_aligned_run(load: Load, loop: Atom, width: int) -> bool:
    if any(loop in poly.variables(load.index[dim]) for dim in load.padded_dims):
        return False
    first, *others = (poly.substitute(load.offset, {loop: loop.poly * width + lane}) for lane in range(width))
    is_run = all(offset - first == lane for lane, offset in enumerate(others, 1))
    return is_run and poly.exact_quotient(first, width) is not None
