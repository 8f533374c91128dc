"""Join a program's LLVM IR, the runtime's and the glue into one object file."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import llvmlite.binding as binding

from stepwell.codegen import llvm
from stepwell.runtime.cpu.linker import runtime_ir
from stepwell.targets.cpu.standalone.glue import glue
from stepwell.targets.cpu.standalone.guard import guard
from stepwell.targets.cpu.standalone.interface import Interface


@dataclass(frozen=True)
class LinkJob:
    program: str
    processor: llvm.Processor
    interface: Interface

    def run(self, announce: Callable[[Any], None]) -> bytes:
        """Link the program with the runtime.

        Only the header's functions are visible, so several programs can coexist.
        """
        module, (text, exports) = binding.parse_assembly(self.program), glue(self.interface)
        opening = guard(f"{self.interface.prefix}_open", self.processor)
        for part in map(binding.parse_assembly, (runtime_ir(self.processor.architecture), text, opening)):
            part.triple, part.data_layout = module.triple, module.data_layout
            module.link_in(part)
        for value in (*module.functions, *module.global_variables):
            if not value.is_declaration and value.name not in exports and not value.name.startswith("llvm."):
                value.linkage = "internal"
        module.verify()
        return llvm.object_code(module, self.processor)
