"""Open a saved program or generator."""

import os
from pathlib import Path
from typing import Any

from stepwell.runtime import container
from stepwell.runtime.footprint import release_unused_memory
from stepwell.runtime.program import Program, caller_of
from stepwell.runtime.saved import GENERATOR, Saved


def load(path: str | os.PathLike[str], threads: int | None = None) -> Any:
    """Open a saved `Program` or `Generator`. The file holds machine code, so trust it as you would a shared library."""
    contents, blocks = container.read(Path(path))
    is_generator = contents["kind"] == GENERATOR
    program = Program(
        Saved.of_step(contents, blocks) if is_generator else Saved.unpack(contents, blocks, str(path)), threads
    )
    caller_of(program)  # which fails if this machine cannot run it
    if not is_generator:
        return program
    from stepwell.generation.generator import unpack_generator

    release_unused_memory()
    return unpack_generator(program, contents, blocks)
