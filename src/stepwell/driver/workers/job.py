"""What a worker is asked to do: take a module to a later stage."""

from dataclasses import dataclass, field, replace

from torch_mlir import ir

from stepwell.driver.workers.entries import constants_of, signature_of
from stepwell.driver.workers.lowering import Lowering, Settings
from stepwell.driver.workers.parts import Part, split
from stepwell.driver.workers.step import Announce, Step
from stepwell.driver.written import refuse_written
from stepwell.errors import InputError
from stepwell.export.module import STABLEHLO, Interface, stablehlo_text
from stepwell.export.own import is_stablehlo_alone
from stepwell.frontends.mlir.load import load_module
from stepwell.frontends.mlir.script import add_script, split_script
from stepwell.frontends.mlir.source import Source
from stepwell.ir.mlir import marks
from stepwell.ir.mlir.context import building, load_dialects, to_bytecode, to_text
from stepwell.ir.mlir.marks import mark
from stepwell.ir.written.scripts import script_operations
from stepwell.lowering.schedules.attribute import refuse_stray_schedules
from stepwell.runtime.arrays import Bytes
from stepwell.runtime.artifact import Schedules
from stepwell.runtime.description import Description
from stepwell.runtime.signature import Signature
from stepwell.targets import Abilities, find_target

PROGRAM = "program"  # as a goal: the description, and the code or else the parts to make it from
PART = "part"  # as a goal: the code of one of those parts
DESCRIBED = "described"  # as a goal: the `linalg` stage with its signature and constants; nothing for StableHLO
UNTUNED = "untuned"  # as a goal: nothing, but a dump that can be compiled in only one way is refused


@dataclass
class Outcome:
    text: str = ""
    bytecode: bytes = b""
    code: bytes = b""
    parts: list[Part] = field(default_factory=list)
    description: Description | None = None
    signature: Signature = field(default_factory=Signature.flat)
    constants: list[Bytes] = field(default_factory=list)
    schedules: Schedules = field(default_factory=dict)
    offered: dict[str, list[int]] = field(default_factory=dict)  # the graph's choices, as `Choices` has them
    seconds: dict[Step, float] = field(default_factory=dict)


def parse_module(bytecode: bytes, target: str, announce: Announce) -> ir.Module:
    """Parse bytecode or a packed `Source`, with the target's own dialects loaded, and add its script if it has one."""
    load_dialects(Abilities.of(find_target(target)).dialects)
    script, bytecode = split_script(bytecode)
    if source := Source.unpack(bytecode):
        announce(Step(f"reading {source.name}"))
    module = load_module(source) if source else ir.Module.parse(bytecode)
    if source:
        refuse_stray_schedules(module)
    if script:
        announce(Step(f"reading {script.name}"))
        add_script(module, script)
    return module


@dataclass(frozen=True)
class Job:
    bytecode: bytes
    settings: Settings
    goal: str  # a stage, whose text is wanted, or one of those above
    interface: Interface | None = None  # with this, the goal is the module's text as StableHLO

    def run(self, announce: Announce) -> Outcome:
        """Take the module to the job's goal. `announce` is told of each step as it starts."""
        with building():
            module = parse_module(self.bytecode, self.settings.target, announce)
            lowering = Lowering(module, self.settings, announce, is_shown=self.goal not in (PROGRAM, PART, DESCRIBED))
            first, names = lowering.stages[0].name, lowering.names
            if self.goal in names[: names.index(first)]:
                raise InputError(f"a dump of stage `{first}` cannot go back to stage `{self.goal}`")
            if self.goal == UNTUNED:
                if names.index(first) > names.index("linalg") or mark(module, marks.PASS):
                    raise InputError(
                        "this file is past the choices that would be compared: "
                        "give the model, or a dump of the whole stage `input` or `linalg`"
                    )
                return Outcome()
            if self.interface:
                announce(Step(STABLEHLO))
                return Outcome(stablehlo_text(module, self.interface))
            if self.goal == DESCRIBED and names.index(first) > names.index("linalg"):
                raise InputError(f"a dump of stage `{first}` cannot be exported as StableHLO")
            if self.goal == DESCRIBED and script_operations(module):
                raise InputError("a script schedules code for the CPU, so it does not go with an export to StableHLO")
            if self.goal == DESCRIBED and is_stablehlo_alone(module):
                return Outcome()
            outcome = self._lower(lowering)
            outcome.description, outcome.schedules = lowering.description, lowering.schedules
            return replace(outcome, offered=lowering.choices.offered, seconds=lowering.seconds)

    def _lower(self, lowering: Lowering) -> Outcome:
        module, dumps = lowering.module, self.settings.dump_dir
        for stage in lowering.stages:
            lowering.run(stage, describes=self.goal != PART)
            if stage.name == self.goal:
                return Outcome(to_text(module))
            if stage.name == "linalg" and self.goal == DESCRIBED:
                refuse_written(module, "cannot be exported as StableHLO")
                return Outcome("", to_bytecode(module), signature=signature_of(module), constants=constants_of(module))
            # A dump shows each stage whole, so then the module is not cut into parts.
            if stage.name == "kernels" and self.goal == PROGRAM and not dumps:
                return Outcome(constants=constants_of(module), parts=split(module))
            lowering.record_description()
        for name in lowering.target.listings:
            if dumps or name == self.goal:
                text = lowering.listing(name)
            if name == self.goal:
                return Outcome(text, constants=constants_of(module))
        return Outcome(constants=constants_of(module), code=lowering.emit())
