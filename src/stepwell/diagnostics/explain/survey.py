"""In a worker: lower a module, and note at each stage what a reader would ask about."""

import io
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch_mlir import ir

from stepwell.diagnostics.explain.copies import Copy, host_copies, kernel_copies
from stepwell.diagnostics.explain.reasons import EXPANDED, family_of, why_alone, why_together
from stepwell.driver.workers.job import parse_module
from stepwell.driver.workers.lowering import Announce, Lowering, Settings
from stepwell.ir.analysis import idioms
from stepwell.ir.loops import poly
from stepwell.ir.loops.function import LAUNCH, Function, Generic, Opaque
from stepwell.ir.loops.reader import is_kernel, read
from stepwell.ir.loops.rewriting import hosts
from stepwell.ir.mlir.context import all_operations, building, functions, notes, origins, to_bytecode
from stepwell.ir.mlir.marks import STAGE
from stepwell.lowering.memory.arena import bytes_of, plan_arena
from stepwell.lowering.memory.lifetimes import Lifetimes

Origin = tuple[str, str]  # an operator's or a node's name, and its `file:line`


@dataclass
class KernelLaunch:
    kernel: str
    loops: str
    origins: list[Origin]
    together: str  # why its operations share a kernel
    alone: str  # why its result goes through memory
    device: str
    stays: str  # why an accelerator did not take it
    flops: int  # of its contractions
    bytes: int  # that it reads and writes
    before: dict[str, str] = field(default_factory=dict)  # its operations at the stages before `kernels`


@dataclass
class Block:
    """A piece of the arena."""

    offset: int
    bytes: int
    first: int
    last: int
    launch: int | None  # that writes it
    type: str


@dataclass
class Survey:
    launches: list[KernelLaunch] = field(default_factory=list)
    listings: dict[str, dict[str, str]] = field(default_factory=dict)  # by kernel, and then by stage
    slow: dict[str, str] = field(default_factory=dict)  # by kernel: why it is not all vector code
    arena: list[Block] = field(default_factory=list)
    steps: int = 0
    copies: list[Copy] = field(default_factory=list)


@dataclass(frozen=True)
class SurveyJob:
    bytecode: bytes
    settings: Settings
    symbols: tuple[int, ...]

    def run(self, announce: Announce) -> Survey:
        survey, early = Survey(), {}
        with building():
            module = parse_module(self.bytecode, self.settings.target, announce)
            lowering = Lowering(module, self.settings, announce, is_shown=False)
            for stage in lowering.stages_to("kernels"):
                lowering.run(stage)
                early[stage.name] = _by_origin(lowering.module) if stage.name != "kernels" else []
            main = read(hosts(lowering.module)[0])
            sizes = dict(zip(main.symbols, self.symbols))
            named = {func.attributes["sym_name"].value: func for func in functions(module) if is_kernel(func)}
            survey.launches = _launches(main, {name: read(func) for name, func in named.items()}, sizes)
            for launch in survey.launches:
                for name, operations in early.items():
                    launch.before[name] = "\n".join(text for its, text in operations if its <= set(launch.origins))
            survey.arena, survey.steps = _arena(main, sizes)
            survey.copies = host_copies(main)
            for name in dict.fromkeys(launch.kernel for launch in survey.launches):
                self._follow(survey, named[name], lowering.module, announce)
        return survey

    def _follow(self, survey: Survey, func: Any, whole: ir.Module, announce: Announce) -> None:
        """Take one kernel through the later stages."""
        name, module = func.attributes["sym_name"].value, ir.Module.create()
        module.operation.attributes[STAGE] = whole.operation.attributes[STAGE]
        module.body.append(func)
        lowering, texts = Lowering(module, self.settings, announce, is_shown=False), {}
        for stage in lowering.stages:
            if stage.name == "buffers":
                survey.copies += kernel_copies(name, ir.Module.parse(to_bytecode(module)))
            lowering.run(stage, describes=False)
            texts[stage.name] = str(module.operation.get_asm(assume_verified=True))
        survey.listings[name] = texts | {listing: lowering.listing(listing) for listing in lowering.target.listings}
        if reason := _why_slow(name, module, self.settings.opt_level):
            survey.slow[name] = reason


def _by_origin(module: ir.Module) -> list[tuple[set[Origin], str]]:
    found = []
    for func in functions(module):
        state = ir.AsmState(func, use_local_scope=True)
        for op in func.regions[0].blocks[0].operations if len(func.regions[0].blocks) else ():
            if (its := set(origins(op.location))) and "constant" not in op.operation.name:
                op.operation.print(state, file=(text := io.StringIO()))
                found.append((its, text.getvalue()))
    return found


def _launches(main: Function, defined: dict[str, Function], sizes: Any) -> list[KernelLaunch]:
    nodes, readers = [node for node in main.walk() if isinstance(node, Opaque)], defaultdict(list)
    for node in nodes:
        for view in node.operands:
            readers[view.tensor].append(node)
    found = []
    for node in (node for node in nodes if node.name == LAUNCH):
        name, tensors = node.attributes["kernel"].value, [*node.inputs, *node.results]
        kernel = defined[name]
        own = dict(zip(kernel.symbols, (poly.substitute(size, sizes) for size in node.sizes)))
        products = [n for n in kernel.nodes if isinstance(n, Generic) and n.is_reduction and idioms.factors(n.body)]
        moved = [_value(bytes_of(tensor), sizes) for tensor in tensors]
        if family_of(node) == "gather":  # it reads no more of a table than it writes
            moved = [min(size, moved[-1]) for size in moved]
        its_readers = [reader for result in node.results for reader in readers[result]]
        found.append(
            KernelLaunch(
                name,
                node.attributes["loops"].value,
                origins(node.location),
                why_together(node, kernel),
                why_alone(node, its_readers, not main.returned().isdisjoint(node.results)),
                node.attributes["device"].value,
                " ".join(notes(node.location)) if products else "",
                sum(2 * _value(poly.product(product.sizes), own) for product in products),
                sum(moved),
            )
        )
    return found


def _value(size: poly.Size, sizes: Any) -> int:
    return poly.estimate(poly.substitute(size, sizes))


def _arena(main: Function, sizes: Any) -> tuple[list[Block], int]:
    lifetimes = Lifetimes(main)
    offsets, _ = plan_arena(lifetimes).offsets(lambda size: _value(size, sizes))
    launches: Sequence[Any] = [node for node in main.walk() if isinstance(node, Opaque) and node.name == LAUNCH]
    writers = {lifetimes.home(result): number for number, node in enumerate(launches) for result in node.results}
    blocks = []
    for tensor, span in lifetimes.spans.items():
        type = f"{tensor.type}[{', '.join(str(_value(size, sizes)) for size in tensor.shape)}]"
        place = _value(offsets[tensor], sizes), _value(bytes_of(tensor), sizes)
        blocks.append(Block(*place, span.first, span.last, writers.get(tensor), type))
    return blocks, lifetimes.steps


_CALLED = {
    f"llvm.intr.{name}" for name in "sin cos tan asin acos atan atan2 sinh cosh tanh exp exp2 log log2 pow".split()
}


def _why_slow(name: str, module: ir.Module, opt_level: int) -> str:
    operations = all_operations(module)
    calls = {op.attributes["callee"].value for op in operations if op.name == "llvm.call"}
    calls |= {op.name.rpartition(".")[2] for op in operations if op.name in _CALLED}
    if not opt_level:
        return "At opt_level 0 every kernel is plain loops."
    if name.rpartition("_")[0].endswith("_contraction"):
        return ""  # an accelerator's, whose calls are commands
    if name.rpartition("_")[0] in EXPANDED:
        return "Linalg cannot express it, so it is a fixed expansion into loops, and is not tiled for the target."
    if calls:
        return f"It calls the C library for {', '.join(sorted(calls))}, one element at a time: there is no vector code."
    return ""
