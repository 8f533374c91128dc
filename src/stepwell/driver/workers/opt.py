"""Run named passes on an MLIR file, whatever it holds."""

import re
from dataclasses import dataclass

from torch_mlir.passmanager import PassManager

from stepwell.driver import pipeline
from stepwell.driver.released import RENAMED_PASSES, expand_vector_dots
from stepwell.driver.workers.step import Announce, Step
from stepwell.errors import InputError
from stepwell.frontends.mlir.parse import parse
from stepwell.frontends.mlir.source import Source
from stepwell.ir.editor import Editor
from stepwell.ir.loops.rewriting import hosts
from stepwell.ir.mlir.context import building, load_dialects, to_text
from stepwell.ir.stage import ModulePass, Pass, upstream, verify
from stepwell.targets import Abilities, find_target


@dataclass(frozen=True)
class OptJob:
    source: Source
    passes: tuple[str, ...]  # each a pass or a stage of ours, a list of those, or else one of MLIR's pipelines
    target: str
    opt_level: int
    locations: bool

    def run(self, announce: Announce) -> str:
        target = find_target(self.target)
        stages = pipeline.stages(target, self.opt_level)
        # The target's own list has `vector` as all that follows `kernels`, which serves a file of stage `tiles` too.
        stages = [*stages, *target.stages(self.opt_level)]
        ours = {step.name: [step] for stage in stages for step in stage.passes}
        ours |= {stage.name: list(stage.passes) for stage in stages}
        ours |= {old: ours[new] for old, new in RENAMED_PASSES.items() if new in ours}
        with building():
            load_dialects(Abilities.of(target).dialects)
            announce(Step(f"reading {self.source.name}"))
            editor = Editor(parse(self.source)[0])
            expand_vector_dots(editor.module())
            for step in [step for text in self.passes for step in _resolve(text, ours)]:
                announce(Step("opt", step.name))
                if not isinstance(step, ModulePass) and not hosts(editor.module()):
                    raise InputError(f"the pass `{step.name}` works on a function `main`, and the file has none")
                editor.apply(step)
                verify(editor.module(), f"after pass `{step.name}`")
            return to_text(editor.module()) if self.locations else str(editor.module())


def _resolve(text: str, ours: dict[str, list[Pass]]) -> list[Pass]:
    if "," in text and not re.search(r"[({]", text):
        return [step for name in text.split(",") for step in _resolve(name.strip(), ours)]
    if text in ours:
        return ours[text]
    inner = text[len("builtin.module(") : -1] if text.startswith("builtin.module(") and text.endswith(")") else text
    try:
        PassManager.parse(f"builtin.module({inner})")
    except ValueError as error:
        reason = str(error).strip().partition("\n")[0].rpartition("error: ")[2]
        raise InputError(f"{reason}. Besides MLIR's passes there are {', '.join(ours)}") from None
    return [upstream(inner)]
