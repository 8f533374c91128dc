"""See a contraction as a batch of matrix products, whose rows, columns and depth are each some loops, flattened."""

from dataclasses import dataclass, replace

from stepwell.ir.analysis import idioms
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Expr, Load, is_op
from stepwell.ir.loops.nest import MIN_REUSE, Nest
from stepwell.ir.loops.poly import Atom, Size
from stepwell.targets.gpu.description import Gpu
from stepwell.targets.gpu.units import Units


@dataclass(frozen=True)
class Operand:
    """One operand of a product.

    It is copied in vectors along whichever of `own` and `depth` is contiguous in memory.
    """

    value: Expr  # what shared memory holds: a load, or a formula such as a narrow weight's
    own: Units  # the rows or the columns
    depth: Units
    along_depth: bool

    @property
    def width(self) -> int:
        return max(self.own.width, self.depth.width)

    @property
    def type(self) -> str:
        return self.value.type

    @property
    def bytes(self) -> int:
        return expr.byte_width(self.type)

    @property
    def copied(self) -> Load | None:
        """The operand's load if its elements are merely copied, or None if they are computed or gathered."""
        return _copied(self.value)

    @property
    def tests(self) -> int:
        """About how many further values a thread works out for each vector: for its padding, or for its formula."""
        return len(self.copied.padded_dims) if self.copied else 2 * len(expr.loads([self.value]))

    def is_async(self, gpu: Gpu) -> bool:
        """Whether the operand can be copied asynchronously.

        Such a copy moves at least four bytes, and pads with zeros.
        """
        load = self.copied
        pads_with_zeros = load is not None and (not load.padding or load.padding.fill is expr.const(0, load.type))
        return gpu.async_copies and self.width * self.bytes >= 4 and pads_with_zeros

    def registers(self, gpu: Gpu) -> int:
        """How many registers a thread needs for each vector that it copies in a step."""
        return 2 + self.tests + (0 if self.is_async(gpu) else max(1, self.width * self.bytes // 4))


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
    term = idioms.reduced_term(nest.update)
    if not term or not idioms.factors(nest.update) or nest.parallel == len(nest.sizes):
        return None
    last, parallel = poly.loop(nest.parallel - 1), range(nest.parallel)
    left, right = sorted(map(narrowest, term.args), key=lambda factor: last in factor.loops)
    if "i1" in (left.type, right.type):
        return None
    if last in left.loops or last not in right.loops:
        return None
    batch = Units.of(nest, [n for n in parallel if poly.loop(n) in left.loops & right.loops])
    rows = Units.of(nest, [n for n in parallel if poly.loop(n) not in right.loops])
    columns = Units.of(nest, [n for n in parallel if poly.loop(n) in right.loops - left.loops])
    depth = Units.of(nest, range(nest.parallel, len(nest.sizes)))
    if min(poly.estimate(units.count) for units in (rows, columns, depth)) < MIN_REUSE:
        return None
    return Product(
        nest, batch, rows, columns, depth, operand_of(left, rows, depth, gpu), operand_of(right, columns, depth, gpu)
    )


def narrowest(factor: Expr) -> Expr:
    """A factor before it is widened for the product."""
    return idioms.plain_factor(factor) or (factor.args[0] if is_op(factor, "arith.extf") else factor)


def _copied(value: Expr) -> Load | None:
    return value if isinstance(value, Load) and not value.args else None


def operand_of(value: Expr, own: Units, depth: Units, gpu: Gpu, along_depth: bool | None = None) -> Operand:
    """An operand whose vectors lie as its largest load's do in memory, unless `along_depth` says which way."""
    moving = (load for load in expr.loads([value]) if load.loops)
    load = max(moving, key=lambda load: (len(load.loops), poly.estimate(load.tensor.count)))
    # A panel is filled out beyond the last column, so a vector may overrun that.
    is_panel = _copied(value) and len(own.loops) == 1 and idioms.panel_of(load, own.loops[0]) == load.shape[-1]
    across = _width(load, value.type, own, load.shape[-1] if is_panel else own.sizes[-1], gpu)
    deep = _width(load, value.type, depth, depth.sizes[-1], gpu)
    if along_depth is None:
        nearest = [idioms.spacing(load, units.loops[-1]) or 1 << 62 for units in (own, depth)]
        along_depth = (deep, -nearest[1]) >= (across, -nearest[0])
    if along_depth:
        return Operand(value, own, replace(depth, width=deep), True)
    return Operand(value, replace(own, width=across), depth, False)


def _width(load: Load, type: str, units: Units, length: Size, gpu: Gpu) -> int:
    loop, width = units.loops[-1], gpu.width(length, type, max_width=16)
    while width > 1 and not _is_aligned_run(load, loop, width):
        width //= 2
    return width


def _is_aligned_run(load: Load, loop: Atom, width: int) -> bool:
    if any(loop in poly.variables(load.index[dim]) for dim in load.padded_dims):
        return False
    if any(loop in arg.loops for arg in load.args):
        return False
    first, *others = (poly.substitute(load.offset, {loop: loop.poly * width + lane}) for lane in range(width))
    is_run = all(offset - first == lane for lane, offset in enumerate(others, 1))
    return is_run and poly.exact_quotient(first, width) is not None
