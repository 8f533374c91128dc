"""AMD's HIP, under the names of CUDA's driver. It has been checked against HIP's header, but has never run on a GPU."""

import ctypes
import ctypes.util
import functools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from stepwell.errors import RunError
from stepwell.runtime.gpu.driver import DriverDevice, open_device
from stepwell.runtime.gpu.in_place import DriverExecutable, current_ordinal

# HIP's name for each call, and its parameters: p a pointer or a handle, i an int, u an unsigned int, z a size, f a
# float, and a capital for a pointer through which one of those is returned.
CALLS = {
    "Init": ("hipInit", "u"),
    "DeviceGet": ("hipDeviceGet", "Ii"),
    "DevicePrimaryCtxRetain": ("hipDevicePrimaryCtxRetain", "Pi"),
    "CtxPushCurrent": ("hipCtxPushCurrent", "p"),
    "CtxPopCurrent": ("hipCtxPopCurrent", "P"),
    "CtxSynchronize": ("hipDeviceSynchronize", ""),
    "MemAlloc": ("hipMalloc", "Pz"),
    "MemFree": ("hipFree", "p"),
    "MemcpyHtoDAsync": ("hipMemcpyHtoDAsync", "ppzp"),
    "MemcpyDtoHAsync": ("hipMemcpyDtoHAsync", "ppzp"),
    "MemcpyDtoDAsync": ("hipMemcpyDtoDAsync", "ppzp"),
    "ModuleLoadData": ("hipModuleLoadData", "Pp"),
    "ModuleUnload": ("hipModuleUnload", "p"),
    "ModuleGetFunction": ("hipModuleGetFunction", "Ppp"),
    "LaunchKernel": ("hipModuleLaunchKernel", "puuuuuuuppp"),
    "StreamCreate": ("hipStreamCreateWithFlags", "Pu"),
    "StreamSynchronize": ("hipStreamSynchronize", "p"),
    "StreamIsCapturing": ("hipStreamIsCapturing", "pI"),
    "StreamBeginCapture": ("hipStreamBeginCapture", "pi"),
    "StreamEndCapture": ("hipStreamEndCapture", "pP"),
    "GraphInstantiate": ("hipGraphInstantiateWithFlags", "Ppz"),
    "GraphLaunch": ("hipGraphLaunch", "pp"),
    "GraphDestroy": ("hipGraphDestroy", "p"),
    "GraphExecDestroy": ("hipGraphExecDestroy", "p"),
    "EventCreate": ("hipEventCreateWithFlags", "Pu"),
    "EventRecord": ("hipEventRecord", "pp"),
    "EventElapsedTime": ("hipEventElapsedTime", "Fpp"),
    "EventDestroy": ("hipEventDestroy", "p"),
    "DeviceGetProperties": ("hipGetDevicePropertiesR0600", "pi"),
}
_TYPES: dict[str, Any] = dict(
    zip("piuzf", (ctypes.c_void_p, ctypes.c_int, ctypes.c_uint, ctypes.c_size_t, ctypes.c_float))
)
PROPERTIES_BYTES, ARCHITECTURE_OFFSET = 1472, 1160  # of `hipDeviceProp_tR0600`, and of its `gcnArchName`
_LINKERS = ("ld.lld-22", "ld.lld")  # an old one does not know the object's version


def _root() -> Path:
    return Path(os.environ.get("ROCM_PATH", "/opt/rocm"))


def link(code: bytes) -> bytes:
    """Link an object file into the shared object that HIP loads."""
    linker = next(filter(None, map(shutil.which, (str(_root() / "llvm/bin/ld.lld"), *_LINKERS))), None)
    if not linker:
        raise RunError(f"a program for ROCm is linked as it is loaded, but there is no ld.lld in {_root()} or on PATH")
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


class HipDriver:
    def __init__(self) -> None:
        try:
            self._library = ctypes.CDLL(ctypes.util.find_library("amdhip64") or str(_root() / "lib/libamdhip64.so"))
            self._library.hipGetErrorName.restype = ctypes.c_char_p
            self("Init", 0)
        except (OSError, RunError) as error:
            raise RunError(f"there is no AMD GPU with ROCm here ({error})") from None

    def __call__(self, name: str, *arguments: Any) -> Any:
        own, form = CALLS[name]
        if not hasattr(self._library, own):
            raise RunError(f"this HIP has no {own}; Stepwell needs ROCm 6 or later")
        given, results = iter(arguments), [_TYPES[kind.lower()]() for kind in form if kind.isupper()]
        values = (ctypes.byref(results[0]) if kind.isupper() else _argument(kind, next(given)) for kind in form)
        if status := getattr(self._library, own)(*values):
            raise RunError(f"{own} failed with {self._library.hipGetErrorName(status).decode()}")
        return results[0].value if results else None

    def load(self, code: bytes) -> Any:
        return self("ModuleLoadData", link(code))

    def allow_shared(self, function: Any, size: int) -> None:
        """Do nothing, since under HIP a kernel may use all the shared memory without asking."""

    def architecture(self, ordinal: int) -> str:
        properties = ctypes.create_string_buffer(PROPERTIES_BYTES)
        self("DeviceGetProperties", ctypes.addressof(properties), ordinal)
        return ctypes.string_at(ctypes.addressof(properties) + ARCHITECTURE_OFFSET).decode().partition(":")[0]


def _argument(kind: str, value: Any) -> Any:
    return value if isinstance(value, bytes) else _TYPES[kind](value)


_driver = functools.cache(HipDriver)


class RocmExecutable(DriverExecutable):
    @staticmethod
    def open(need: str) -> DriverDevice:
        if (architecture := _driver().architecture(current_ordinal())) != need:
            raise RunError(f"this machine's is {architecture}")
        return open_device(_driver(), current_ordinal())
