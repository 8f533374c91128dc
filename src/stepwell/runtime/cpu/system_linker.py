"""Load object code as a shared library that the system's C compiler links, where llvmlite cannot load it."""

import ctypes
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from stepwell.errors import RunError

_COMPILERS = ("cc", "gcc", "clang")


def link_with_cc(objects: Sequence[bytes], exports: Sequence[str], imports: Mapping[str, int]) -> dict[str, int]:
    """Return the address of each export. The code stays loaded until the process ends."""
    compiler = next(filter(None, map(shutil.which, _COMPILERS)), None)
    if not compiler:
        raise RunError(f"there is no C compiler on the path ({', '.join(_COMPILERS)})")
    try:
        with tempfile.TemporaryDirectory(prefix="stepwell-") as folder:
            library = ctypes.CDLL(str(_shared_library(compiler, objects, exports, imports, Path(folder))))
        addresses = {name: ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in (*exports, *imports)}
    except (OSError, AttributeError) as error:
        raise RunError(str(error)) from None
    if moved := [name for name, address in imports.items() if addresses[name] != address]:
        raise RunError(f"the C library moved the absolute symbols {', '.join(moved)}, as glibc does before 2.28")
    return {name: addresses[name] for name in exports}


def _shared_library(
    compiler: str, objects: Sequence[bytes], exports: Sequence[str], imports: Mapping[str, int], folder: Path
) -> Path:
    """Link the objects in a folder, and return the library's path.

    Each import is an absolute symbol. It is left visible, so that the code reaches it through a table of whole
    addresses, however far away it is.
    """
    names = [f"{number}.o" for number in range(len(objects))]
    for name, code in zip(names, objects):
        (folder / name).write_bytes(code)
    visible = "".join(f"{name}; " for name in (*exports, *imports))
    (folder / "visible").write_text(f"{{ global: {visible}local: *; }};")
    options = ["--no-undefined", "--version-script=visible", "-z,noexecstack"]
    options += [f"--defsym={name}={address:#x}" for name, address in imports.items()]
    command = [compiler, "-shared", "-o", "code.so", *names, *(f"-Wl,{option}" for option in options), "-lm"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise RunError(done.stderr.strip())
    return folder / "code.so"
