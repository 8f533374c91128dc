"""Find HIP's library and a linker, and link a program's kernels. PyTorch's wheels may bring their own ROCm."""

import ctypes.util
import importlib.util
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from stepwell.errors import RunError

_HIP = "libamdhip64.so"
_MAPS = Path("/proc/self/maps")
_PACKAGES = ("torch", "_rocm_sdk_core")  # PyTorch's wheel has the library itself, or depends on AMD's
_LINKERS = ("ld.lld-22", "ld.lld")


def root() -> Path:
    return Path(os.environ.get("ROCM_PATH", "/opt/rocm"))


def _package_libraries() -> Iterator[Path]:
    """The folders `lib` of those packages that are installed, found without importing them."""
    for name in _PACKAGES:
        with suppress(ImportError, ValueError):
            spec = importlib.util.find_spec(name)
            yield from (Path(folder, "lib") for folder in (spec and spec.submodule_search_locations) or ())


def find_hip() -> str:
    """The copy of HIP that this process has loaded, or else the one that PyTorch would load, or else the system's.

    A second copy would know nothing of PyTorch's streams and memory.
    """
    with suppress(OSError):
        mapped = os.fsdecode(_MAPS.read_bytes())
        if loaded := re.search(rf" (/.*/{re.escape(_HIP)}[.\d]*)$", mapped, re.M):
            return loaded[1]
    for folder in (*_package_libraries(), root() / "lib"):
        if copies := sorted(folder.glob(f"{_HIP}*")):
            return str(copies[0])
    return ctypes.util.find_library("amdhip64") or _HIP


def find_linker() -> str | None:
    own = (str(folder / "llvm/bin/ld.lld") for folder in (root(), *_package_libraries()))
    return next(filter(None, map(shutil.which, (*own, *_LINKERS))), None)


def link(code: bytes) -> bytes:
    """Link an object file into the shared object that HIP loads."""
    if not (linker := find_linker()):
        raise RunError(f"a program for ROCm is linked as it is loaded, but there is no ld.lld in {root()} or on PATH")
    try:
        scratch = tempfile.TemporaryDirectory()
    except OSError as error:
        raise RunError(f"linking a program for ROCm needs a temporary folder, which TMPDIR can name: {error}") from None
    with scratch as folder:
        source, result = Path(folder, "kernels.o"), Path(folder, "kernels.hsaco")
        source.write_bytes(code)
        done = subprocess.run(
            [linker, "-shared", "--no-undefined", source, "-o", result], capture_output=True, text=True
        )
        if done.returncode:
            raise RunError(f"{linker} cannot link the program's kernels: {done.stderr.strip()}")
        return result.read_bytes()
