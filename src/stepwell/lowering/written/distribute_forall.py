"""Make each kernel that runs as written take a range of pieces, which are the iterations of its parallel loop.

scf.forall (%i, %j) in (4, 8) { ... }         scf.for %piece = %first to %last { %i = %piece / 8; %j = %piece % 8; ... }

That needs the loop to be all that the kernel does. Any other kernel is one piece, and its parallel loops run in order.
"""

import functools
from typing import Any

from torch_mlir import ir

from stepwell.ir.loops import poly
from stepwell.ir.loops.sizes import Sizes, output_arguments
from stepwell.ir.mlir import build
from stepwell.ir.mlir.build import Value
from stepwell.ir.mlir.context import all_operations, name_of
from stepwell.ir.written.indices import IndexAnalysis
from stepwell.ir.written.kernels import (
    PARALLEL_LOOPS,
    body_of,
    defined_by,
    is_memref,
    operations_in,
    run_on_function,
    written_kernels,
)
from stepwell.ir.written.operands import destination_of, segments
from stepwell.lowering.emit.kernel import write_query

# If the number of iterations depends on data, they are cut into this many runs: a few for each thread of a large host.
PIECES_OF_UNKNOWN_LOOP = 64
_WRITES = ("store", "scatter", "transfer_write")  # how the names of operations that write end


def distribute_forall(module: ir.Module) -> None:
    for func in written_kernels(module):
        sizes = Sizes(func)
        loop = _only_loop(func)
        counts = [values and values.count for values in IndexAnalysis(sizes.of_argument).ranges(loop)] if loop else []
        known = [count for count in counts if count is not None]
        pieces = poly.product(known) if len(known) == len(counts) else PIECES_OF_UNKNOWN_LOOP
        run_on_function(func, "affine-expand-index-ops", "lower-affine", "scf-forall-to-parallel")
        if loop is not None:
            first, last = list(body_of(func).arguments)[len(sizes.symbols) :][:2]
            _distribute(operations_in(body_of(func))[-2], first, last, is_exact=len(known) == len(counts))
        with ir.InsertionPoint(func), func.location:
            write_query(f"{name_of(func)}_tiles", sizes.symbols, [pieces])


def _only_loop(func: Any) -> Any:
    """The parallel loop that ends a kernel, if its iterations are independent and what is before it may be repeated.

    Each run of pieces repeats those operations, so they must write nothing, and read nothing that the loop writes.
    """
    *before, _ = operations_in(body_of(func))
    if not before or (loop := before.pop()).name not in PARALLEL_LOOPS or len(loop.results):
        return None
    if any(len(op.regions) or not len(op.results) or op.name.endswith((*_WRITES, "atomic_rmw")) for op in before):
        return None
    if _reads_output(func, before):
        return None
    return None if any(_writes_one_place(loop, counter) for counter in body_of(loop).arguments) else loop


def _reads_output(func: Any, operations: list[Any]) -> bool:
    """Whether any of some operations loads from one of a kernel's outputs, or from a view of one."""
    views = set(output_arguments(func))
    for op in operations:
        if not views.isdisjoint(op.operands):
            if not any(map(is_memref, op.results)) and op.name not in ("memref.dim", "memref.rank"):
                return True
            views.update(filter(is_memref, op.results))
    return False


def _writes_one_place(loop: Any, counter: Value) -> bool:
    """Whether iterations that differ in one counter write the same elements, other than in a thread's own scratch.

    Upstream only warns of this when a script gives the threads a loop that reduces.
    """
    private = [counter, body_of(loop.parent).arguments[-1]]  # and the indices and views that move with these
    known = set(private)
    for value in private:
        for use in value.uses:
            made = _moved_by(use.owner.operation, use.operand_number)
            private += [new for new in made if new not in known]
            known.update(made)
    for op in (op for op in all_operations(loop) if op.name.endswith(_WRITES)):
        first = next(number for number, operand in enumerate(op.operands) if is_memref(operand))
        place = list(op.operands)[first:][: None if op.name.startswith("affine.") else 1 + op.operands[first].type.rank]
        if known.isdisjoint(op.operands if op.name == "vector.scatter" else place):
            return True
    return False


def _moved_by(op: Any, operand: int) -> list[Value]:
    """The values that an operation defines which lie elsewhere when one of its operands does.

    A size moves nothing: loops and views that differ only in their lengths begin at the same element.
    """
    if op.name == "memref.dim" or (op.name == "memref.subview" and operand >= sum(map(len, segments(op)[:2]))):
        return []
    if op.name not in ("scf.for", "affine.for", *PARALLEL_LOOPS):
        return defined_by(op)
    if op.name == "affine.parallel":
        lower_bounds = op.attributes["lowerBoundsMap"].value.n_inputs
    else:
        lower_bounds = 1 if op.name == "scf.for" else len(segments(op)[0])
    if operand < lower_bounds:
        return list(body_of(op).arguments)
    return [value for value in defined_by(op) if destination_of(value) == (op, operand)]


def _distribute(loop: Any, first: Value, last: Value, is_exact: bool) -> None:
    """Replace an `scf.parallel`. With `is_exact` a piece is one iteration, and otherwise a run of them."""
    lows, highs, steps, _ = segments(loop)
    with ir.InsertionPoint(loop), loop.location:
        zero, one = _index(0), _index(1)
        counts = [
            _arith("maxsi", _arith("ceildivsi", _arith("subi", high, low), step), zero)
            for low, high, step in zip(lows, highs, steps)
        ]
        if not is_exact:
            total, runs = functools.reduce(functools.partial(_arith, "muli"), counts), _index(PIECES_OF_UNKNOWN_LOOP)
            first, last = (_arith("divui", _arith("muli", piece, total), runs) for piece in (first, last))
        divisors = [_arith("maxsi", count, one) for count in counts]
        *operations, _ = operations_in(body_of(loop))
        with build.block(build.operation("scf.for", [first, last, one], [], 1).regions[0], [one.type]) as (rest,):
            for dim, counter in reversed(list(enumerate(body_of(loop).arguments))):
                position = _arith("remui", rest, divisors[dim]) if dim else rest
                counter.replace_all_uses_with(_arith("addi", _arith("muli", position, steps[dim]), lows[dim]))
                rest = _arith("divui", rest, divisors[dim])
            end = build.operation("scf.yield")
    for op in operations:
        op.move_before(end)
    loop.erase()


def _index(number: int) -> Value:
    return build.constant(number, "index")


def _arith(name: str, a: Value, b: Value) -> Value:
    return build.value(f"arith.{name}", [a, b], "index")
