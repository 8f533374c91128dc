"""Make a program round far more than it does, but only where tuning may round in another way.

Those places are the terms of float sums and products, and the functions that have vector code of their own. How far an
element of a result then moves shows how much of the inputs that it depends on is at stake there.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from stepwell.driver.workers.job import parse_module
from stepwell.driver.workers.lowering import Lowering, Settings
from stepwell.driver.workers.step import Announce
from stepwell.ir.analysis import idioms
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Accumulator, Apply, Expr, Load, Tensor, apply, is_float
from stepwell.ir.loops.function import LAUNCH, WHILE, Function, Generic, Node, Opaque, View
from stepwell.ir.loops.reader import read
from stepwell.ir.loops.rewriting import hosts, kernels, replace_function
from stepwell.ir.mlir.context import building, to_bytecode
from stepwell.lowering.emit import vector_math


@dataclass(frozen=True)
class JitterJob:
    bytecode: bytes
    settings: Settings
    shares: Mapping[str, float]  # for each float type, the most by which a value moves, as a share of itself
    trial: int  # picks the movements; an odd trial makes the opposite ones of the trial before

    def run(self, announce: Announce) -> bytes | None:
        """Return the `kernels` stage with coarser rounding, or None if that could keep a loop from ever ending."""
        with building():
            module = parse_module(self.bytecode, self.settings.target, announce)
            lowering = Lowering(module, self.settings, announce, is_shown=False)
            for stage in lowering.stages_to("kernels"):
                lowering.run(stage)
            steering = {name for func in hosts(module) for name in _steering_kernels(read(func))}
            for func in kernels(module):
                kernel = read(func)
                nodes = [part for node in kernel.nodes for part in self._jittered(node)]
                if nodes != kernel.nodes:
                    if kernel.name in steering:
                        return None
                    replace_function(func, [replace(kernel, nodes=nodes)])
            return to_bytecode(module)

    def _jittered(self, node: Node) -> list[Node]:
        """The operations that take one's place, or itself alone if every path computes it alike."""
        if not isinstance(node, Generic):
            return [node]
        before: list[Node] = []
        position = poly.linearize(poly.counters(len(node.sizes)), node.sizes)
        loaded = [self.shares[load.type] for load in node.loads if is_float(load.type)]

        def moved(value: Expr, size: Expr) -> Expr:
            share = max([self.shares[value.type], *loaded]) * (-1 if self.trial % 2 else 1)
            return value + size * _converted(_noise(position, self.trial // 2), value.type) * share

        def rule(part: Expr) -> Expr:
            if isinstance(part, Apply) and part.name in vector_math.FUNCTIONS:
                return moved(part, part)
            if isinstance(part, Apply) and part.name in ("arith.addf", "arith.mulf"):
                for total, term in (part.args, part.args[::-1]):
                    if isinstance(total, Accumulator):
                        size = _size_in_window(node, term, before)
                        return apply(part.name, total, moved(term, term if size is None else size))
            return part

        body = expr.rewrite(node.body, rule)
        return [node] if body == node.body else [*before, replace(node, body=body)]


def _noise(position: poly.Size, seed: int) -> Expr:
    """An f32 between -1 and 1 that looks random from one position to the next."""
    bits = (apply("arith.index_cast", expr.Index(position), type="i32") + 7919 * (seed + 1)) * 0x9E3779B1
    bits = (bits ^ apply("arith.shrui", bits, bits.like(15))) * 0x85EBCA6B
    return apply("arith.sitofp", bits, type="f32") * 2.0**-31


def _converted(value: Expr, type: str) -> Expr:
    if value.type == type:
        return value
    return apply(
        "arith.extf" if expr.bit_width(value.type) < expr.bit_width(type) else "arith.truncf", value, type=type
    )


def _size_in_window(node: Generic, term: Expr, before: list[Node]) -> Expr | None:
    """In a convolution, a term with its filter's largest tap in place of its own, as Winograd's method rounds it.

    The operation that finds that tap is appended to `before`. The result is None for any other sum.
    """
    loads = sorted(expr.loads([term]), key=lambda load: bool(idioms.sliding_loops(load, node.parallel)))
    if len(loads) != 2 or not is_float(loads[0].type) or not (taps := _taps(loads[1], node.parallel) & loads[0].loops):
        return None
    kept = sorted(loads[0].loops - taps)
    loops = [*kept, *sorted(taps)]
    (weight,) = expr.substitute([loads[0]], dict(zip(loops, poly.counters(len(loops)))))
    sizes = tuple(node.sizes[loop.number] for loop in loops)
    largest, update = Tensor(weight.type, sizes[: len(kept)]), Accumulator(0, weight.type)
    body = apply("arith.maximumf", update, abs(weight))
    before.append(Generic(sizes, len(kept), (largest,), (body,), (weight.like(0),), node.location))
    return expr.replace([term], {loads[0]: View(largest, largest.shape).at([loop.poly for loop in kept])})[0]


def _taps(window: Load, parallel: int) -> set[poly.Atom]:
    sliding = idioms.sliding_loops(window, parallel)
    return {loop for index in window.index if sliding & poly.loops_in(index) for loop in poly.loops_in(index)} - sliding


def _steering_kernels(host: Function) -> Iterator[str]:
    """The names of the kernels that the condition of any loop depends on."""
    sources: dict[Tensor, Sequence[Tensor]] = {}
    makers: dict[Tensor, str] = {}
    pending: list[Tensor] = []
    for node in host.walk():
        if isinstance(node, Opaque) and node.name == WHILE:
            test, body = node.regions
            pending.append(test.outputs[0].tensor)
            for first, following, *carried in zip(node.operands, body.outputs, test.inputs, body.inputs, node.results):
                sources.update(dict.fromkeys(carried, (first.tensor, following.tensor)))
        elif isinstance(node, Opaque):
            yielded = [view.tensor for region in node.regions for view in region.outputs]
            sources.update(dict.fromkeys(node.results, node.inputs + yielded))
            makers.update(dict.fromkeys(node.results, node.attributes["kernel"].value) if node.name == LAUNCH else {})
    seen = set(pending)
    while pending:
        if (tensor := pending.pop()) in makers:
            yield makers[tensor]
        pending += (new := set(sources.get(tensor, ())) - seen)
        seen |= new
