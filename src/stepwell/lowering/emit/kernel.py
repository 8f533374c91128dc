"""The form that a kernel has from the `vector` stage on.

@name(symbols..., first piece, last piece, inputs..., outputs...)
@name_tiles(symbols...) -> index      how many pieces there are; any thread may run any range of them
@name_fine(symbols...) -> index       if it exists, how many further pieces hold the same work again, cut smaller
@name_scratch(symbols...) -> index    the bytes that a thread needs, from the `buffers` stage on
"""

from collections.abc import Sequence
from typing import Any, Protocol

from torch_mlir import ir

from stepwell.ir.analysis import idioms
from stepwell.ir.loops import poly
from stepwell.ir.loops.expr import Tensor
from stepwell.ir.loops.function import Function, Generic, Node
from stepwell.ir.loops.nest import Nest
from stepwell.ir.loops.poly import Atom, Size
from stepwell.ir.loops.sizes import shape_attributes, symbol_attributes
from stepwell.ir.mlir import build
from stepwell.lowering.emit.accumulate import is_float_sum
from stepwell.lowering.emit.code import Code, flat_type

MULTIPLIES = "stepwell.multiplies"  # on a scheduled kernel that sums products of floats
HOT = "stepwell.hot"  # on one whose schedule `is_hot`
HOT_WORK = 1 << 24  # multiply-adds, which take a few hundred microseconds


class Schedule(Protocol):
    """What writes one kernel's loops."""

    @property
    def tiles(self) -> Size:
        """How many independent pieces of work there are for the threads."""

    @property
    def scratch(self) -> Sequence[Tensor]:
        """The tensors of which each thread needs a copy of its own."""

    def describe(self) -> dict[str, int]:
        """The tile sizes, for a reader of the IR."""

    def emit(self, code: Code, first: Size, last: Size) -> None:
        """Write the code for the pieces from `first` up to `last`."""


class CpuSchedule:
    """The base of the CPU's own schedules, with two facts that a `Schedule` need not have."""

    # The pieces for many threads, whose numbers follow the `tiles`. A launch runs those of one kind or of the other,
    # and both give the same results.
    fine_tiles: Size = 0
    is_hot = False  # whether it is worth all of the code generator's effort


def is_hot(nest: Nest) -> bool:
    """Whether a reduction is large and has nested loops, so that the cost of entering the innermost one shows."""
    work = poly.product(nest.sizes)
    return isinstance(work, int) and work >= HOT_WORK and len(nest.sizes) - nest.parallel > 1


def write_query(name: str, symbols: Sequence[Atom], answers: Sequence[Size]) -> None:
    """Write a function from the symbols to some sizes."""
    index = build.parse_type("index")
    func = build.function(name, [index] * len(symbols), [index] * len(answers))
    with build.block(func.regions[0], [index] * len(symbols)) as arguments:
        indices = build.Indices(lambda atom: arguments[atom.number])
        build.operation("func.return", [indices(answer) for answer in answers])


def replace_kernel(func: Any, kernel: Function, schedule: Schedule | None, attributes: dict[str, Any]) -> Any:
    """Replace a kernel's linalg by its schedule's loops, and return it. With no schedule it stays, as one piece."""
    with ir.InsertionPoint(func), func.location:
        if schedule is None:
            write_query(f"{kernel.name}_tiles", kernel.symbols, [1])
            for name, value in attributes.items():
                func.attributes[name] = build.attribute(value)
            return func
        written = write_scheduled(kernel, schedule, attributes)
    func.erase()
    return written


def write_scheduled(kernel: Function, schedule: Schedule, attributes: dict[str, Any]) -> Any:
    """Write a kernel that takes a range of pieces, with further `attributes`, and the query that counts the pieces."""
    unit, index, count = ir.UnitAttr.get(), build.parse_type("index"), len(kernel.symbols)
    outputs = [view.tensor for view in kernel.outputs]
    fine_tiles = schedule.fine_tiles if isinstance(schedule, CpuSchedule) else 0
    types = [index] * (count + 2) + [flat_type(tensor) for tensor in kernel.inputs + outputs]
    marks: list[dict[str, Any]] = [
        *map(symbol_attributes, kernel.symbols),
        {"stepwell.first": unit},
        {"stepwell.last": unit},
    ]
    marks += [shape_attributes((tensor.count,), count) for tensor in kernel.inputs]
    marks += [shape_attributes((tensor.count,), count) | {"stepwell.output": unit} for tensor in outputs]
    attributes = kernel.attributes | attributes | {"arg_attrs": marks}
    if any(map(_multiplies_floats, kernel.nodes)):
        attributes[MULTIPLIES] = unit
    if isinstance(schedule, CpuSchedule) and schedule.is_hot:
        attributes[HOT] = unit
    func = build.function(kernel.name, types, types[len(types) - len(outputs) :], **attributes)
    with build.block(func.regions[0], types) as arguments:
        first, last, *tensors = arguments[count:]
        code = Code(
            arguments[:count], dict(zip(kernel.inputs, tensors)), dict(zip(outputs, tensors[len(kernel.inputs) :]))
        )
        for tensor in schedule.scratch:
            code.add_scratch(tensor)
        if schedule.tiles == 1 and fine_tiles == 0:
            schedule.emit(code, 0, 1)
        elif schedule.tiles != 0:
            schedule.emit(code, code.variable(first), code.variable(last))
        build.operation("func.return", [code.written[tensor] for tensor in outputs])
    write_query(f"{kernel.name}_tiles", kernel.symbols, [schedule.tiles])
    if fine_tiles != 0:
        write_query(f"{kernel.name}_fine", kernel.symbols, [fine_tiles])
    return func


def _multiplies_floats(node: Node) -> bool:
    return isinstance(node, Generic) and bool(idioms.factors(node.body)) and is_float_sum(node.body)
