"""In a worker: lower a module, and note at each stage what a reader would ask about."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch_mlir import ir

from stepwell.diagnostics.explain.ancestry import Ancestry
from stepwell.diagnostics.explain.copies import Copy, host_copies, kernel_copies
from stepwell.diagnostics.explain.memory import Memory, memory_of
from stepwell.diagnostics.explain.reasons import why_alone, why_slow, why_together
from stepwell.diagnostics.explain.work import Work, work_of
from stepwell.driver.workers.job import parse_module
from stepwell.driver.workers.lowering import Lowering, Settings
from stepwell.driver.workers.step import Announce
from stepwell.ir.loops import poly
from stepwell.ir.loops.function import AS_WRITTEN, LAUNCH, WHILE, Function, Opaque, chosen_version
from stepwell.ir.loops.reader import is_kernel, read
from stepwell.ir.loops.rewriting import hosts
from stepwell.ir.mlir.context import (
    Origin,
    all_operations,
    building,
    functions,
    name_of,
    notes,
    origins_with_layers,
    to_bytecode,
)
from stepwell.ir.mlir.marks import STAGE
from stepwell.lowering.schedules.attribute import untiled_name
from stepwell.lowering.schedules.fields import Field

_TILES = "stepwell.tiles"  # the sizes that a target without editable schedules reports


@dataclass(frozen=True)
class KernelLaunch:
    kernel: str
    loops: str
    origins: list[Origin]
    together: str  # why its operations share a kernel
    alone: str  # why its result goes through memory
    device: str
    stays: str  # why an accelerator did not take it
    work: Work | None  # unknown for a kernel that is not in the loop form
    is_repeated: bool  # whether it is inside a loop
    before: dict[str, str]  # its operations at the stages before `kernels`


@dataclass
class Kernel:
    listings: dict[str, str] = field(default_factory=dict)  # by stage
    schedule: Mapping[str, Field] = field(default_factory=dict)
    tiles: dict[str, int] = field(default_factory=dict)
    slow: str = ""  # why it is not all vector code
    copies: list[Copy] = field(default_factory=list)


@dataclass(frozen=True)
class Survey:
    launches: list[KernelLaunch]
    kernels: dict[str, Kernel]
    memory: Memory
    copies: list[Copy]


@dataclass(frozen=True)
class SurveyJob:
    bytecode: bytes
    settings: Settings
    symbols: tuple[int, ...]

    def run(self, announce: Announce) -> Survey:
        with building():
            module = parse_module(self.bytecode, self.settings.target, announce)
            lowering, ancestries = Lowering(module, self.settings, announce, is_shown=False), {}
            for stage in lowering.stages_to("kernels"):
                lowering.run(stage)
                if stage.name != "kernels":
                    ancestries[stage.name] = Ancestry(stage.name, lowering.module)
            main = read(hosts(lowering.module)[0])
            sizes = dict(zip(main.symbols, self.symbols))
            funcs = {name_of(func): func for func in functions(module) if is_kernel(func)}
            loop_forms = {name: read(func) for name, func in funcs.items() if AS_WRITTEN not in func.attributes}
            launches = _launches(main, loop_forms, sizes, ancestries)
            memory, copies = memory_of(main, sizes), host_copies(main)
            names = dict.fromkeys(launch.kernel for launch in launches)
            kernels = {name: self._follow(funcs[name], lowering.module, announce) for name in names}
        copies += [copy for kernel in kernels.values() for copy in kernel.copies]
        return Survey(launches, kernels, memory, copies)

    def _follow(self, func: Any, whole: ir.Module, announce: Announce) -> Kernel:
        """Take one kernel through the later stages."""
        name, twin, module, kernel = name_of(func), untiled_name(func), ir.Module.create(), Kernel()
        module.operation.attributes[STAGE] = whole.operation.attributes[STAGE]
        module.body.append(func)
        # Its overrides are in its IR by now, and those of other kernels would be refused here.
        lowering = Lowering(module, replace(self.settings, schedules={}), announce, is_shown=False)
        for stage in lowering.stages:
            if stage.name == "buffers":
                kernel.copies = kernel_copies(name, ir.Module.parse(to_bytecode(module)))
            lowering.run(stage, describes=False)
            kernel.listings[stage.name] = _text_without(module, twin)
            kernel.tiles = kernel.tiles or _reported_tiles(module)
        kernel.listings |= {listing: lowering.listing(listing) for listing in lowering.target.listings}
        kernel.schedule = lowering.schedules.get(name, {})
        kernel.slow = why_slow(name, all_operations(module), self.settings.opt_level)
        return kernel


def _text_without(module: ir.Module, function: str) -> str:
    """The text of a module, leaving out one function if it has it."""
    if function in map(name_of, functions(module)):
        module = ir.Module.parse(to_bytecode(module))
        next(func for func in functions(module) if name_of(func) == function).erase()
    return str(module.operation.get_asm(assume_verified=True))


def _reported_tiles(module: ir.Module) -> dict[str, int]:
    reports = (op.attributes[_TILES] for op in module.body.operations if _TILES in op.attributes)
    return {entry.name: entry.attr.value for report in reports for entry in report}


def _launches(
    main: Function, kernels: Mapping[str, Function], sizes: poly.Binding, ancestries: Mapping[str, Ancestry]
) -> list[KernelLaunch]:
    nodes: Sequence[Opaque] = [node for node in main.walk() if isinstance(node, Opaque)]
    repeated = {inner for node in nodes if node.name == WHILE for region in node.regions for inner in region.walk()}
    versions = ((node, chosen_version(node, sizes)) for node in nodes)
    idle = {
        inner
        for node, chosen in versions
        if chosen
        for each in node.regions
        if each is not chosen
        for inner in each.nodes
    }
    readers, unread = defaultdict(list), set(main.inputs)
    for node in nodes:
        for view in node.operands:
            readers[view.tensor].append(node)

    def surveyed(launch: Opaque) -> KernelLaunch:
        name = launch.attributes["kernel"].value
        kernel = kernels.get(name)  # one that runs as written has no loop form
        work = work_of(launch, kernel, sizes, unread) if kernel else None
        unread.difference_update(() if launch in idle else launch.inputs)
        consumers = [reader for result in launch.results for reader in readers[result]]
        return KernelLaunch(
            name,
            getattr(launch.attributes.get("loops"), "value", ""),
            origins_with_layers(launch.location),
            why_together(launch, kernel) if kernel else "Nothing: it runs as it was written.",
            why_alone(launch, consumers, not main.returned().isdisjoint(launch.results)) if kernel else "",
            launch.attributes["device"].value,
            " ".join(notes(launch.location)) if work and work.operations else "",
            work,
            launch in repeated,
            {stage: ancestry.text_for(launch.location) for stage, ancestry in ancestries.items()},
        )

    return [surveyed(node) for node in nodes if node.name == LAUNCH]
