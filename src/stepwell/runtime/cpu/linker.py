"""Load object code into this process, together with the runtime's own.

llvmlite does that. A program for a GPU needs nothing else of it, and so also runs where it is missing or too old: the
system's C compiler then links the code.
"""

import ctypes
import functools
import itertools
import os
import platform
from collections.abc import Sequence
from contextlib import suppress
from importlib import resources
from typing import Any

from stepwell.errors import InputError, RunError
from stepwell.locks import fork_safe_lock
from stepwell.runtime.cpu import abi
from stepwell.runtime.cpu.system_linker import link_with_cc

LINKER_VARIABLE = "STEPWELL_LINKER"  # names the one linker to use
_RELAX = {
    "x86_64": "call void @llvm.x86.sse2.pause()",
    "aarch64": "call void @llvm.aarch64.isb(i32 15)",  # `yield` does nothing on most cores
}
_PYTHON_FUNCTIONS = ("PyGILState_Ensure", "PyGILState_Release", "PyErr_CheckSignals", "PyErr_Fetch")
_EXPORTS = ("stepwell_run", "stepwell_serve", "stepwell_seat", "stepwell_dismiss", "stepwell_watching_test")
_serial = itertools.count()


def _llvm() -> Any:
    try:
        import llvmlite.binding
    except (ImportError, OSError) as error:
        raise RunError(f"llvmlite cannot be imported: {error}") from None
    return llvmlite.binding


# llvmlite holds this around every call. A child that was forked during one would also find LLVM's own locks taken.
with suppress(RunError, AttributeError):
    fork_safe_lock(patience=10, existing=_llvm().ffi.lib._lock._lock)


def architecture() -> str:
    return platform.machine()


def missing(requirements: Sequence[str]) -> list[str]:
    _llvm()  # which says what is wrong if the next import would fail
    from stepwell.runtime.cpu.features import host_features

    wanted, *features = requirements
    present = host_features()
    if present.get("sve"):
        bits = 8 * (ctypes.CDLL(None).prctl(abi.SVE_GET_LENGTH) & 0xFFFF)
        present |= {f"sve{least}": True for least in range(128, bits + 1, 128)}
    return [wanted] if wanted != architecture() else [name for name in features if not present.get(name)]


@functools.cache
def _jit() -> Any:
    llvm = _llvm()
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # ORC, since MCJIT accepts a missing symbol and crashes at the call. JITLink, since RuntimeDyld maps each section
    # apart, and aborts the process when code lands more than 2 GiB from its constants.
    return immortal(llvm.create_lljit_compiler(use_jit_link=True))


def immortal(resource: Any) -> Any:
    """Keep a resource even while the interpreter shuts down, when threads may still be running its code."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(resource))
    return resource


def _link_with_llvmlite(objects: Sequence[bytes], exports: Sequence[str], imports: dict[str, int]) -> Any:
    try:
        jit, builder = _jit(), _llvm().JITLibraryBuilder().add_current_process()
        for code in objects:
            builder.add_object_img(code)
        for name, address in imports.items():
            builder.import_symbol(name, address)
        for name in exports:
            builder.export_symbol(name)
        return builder.link(jit, f"stepwell{next(_serial)}")
    except (RuntimeError, AttributeError, TypeError) as error:  # the last two are from an old llvmlite
        raise RunError(str(error)) from None


LINKERS = {"llvmlite": _link_with_llvmlite, "cc": link_with_cc}  # in the order in which they are tried


def link(objects: Sequence[bytes], exports: Sequence[str], imports: dict[str, int], falls_back: bool = False) -> Any:
    """Return a mapping from exports to addresses, which keeps the code loaded.

    Only with `falls_back` is `cc` tried unasked. A CPU's program needs llvmlite anyway, and `cc` would hide that its
    code calls a helper which only a C compiler's library has.
    """
    chosen, failures = os.environ.get(LINKER_VARIABLE), []
    if chosen and chosen not in LINKERS:
        raise InputError(f"{LINKER_VARIABLE} must be {' or '.join(LINKERS)}, not {chosen!r}")
    for name in [chosen] if chosen else LINKERS if falls_back else ["llvmlite"]:
        try:
            return LINKERS[name](objects, exports, imports)
        except RunError as error:
            failures.append(f"with {name}, {error}")
    raise RunError(f"the program's code cannot be loaded: {'; '.join(failures)}")


def runtime_ir(architecture: str) -> str:
    text = resources.files(__package__).joinpath("threads.ll").read_text()
    return f"{text}\ndefine internal void @relax() {{\n{_RELAX.get(architecture, '')}\nret void\n}}"


@functools.cache
def runtime_library() -> Any:
    _jit()
    llvm = _llvm()
    text = runtime_ir(architecture()) + "\n" + resources.files(__package__).joinpath("python.ll").read_text()
    python = {name: ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value or 0 for name in _PYTHON_FUNCTIONS}
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(reloc="pic", codemodel="small")
    return immortal(link([machine.emit_object(llvm.parse_assembly(text))], [*abi.FUNCTIONS, *_EXPORTS], python))
