"""AMD's HIP, under the names of CUDA's driver. It has been checked against HIP's header, but has never run on a GPU."""

import ctypes
import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from stepwell.errors import RunError
from stepwell.runtime.gpu.device import require_opener
from stepwell.runtime.gpu.driver import DriverDevice, open_device
from stepwell.runtime.gpu.in_place import DriverExecutable, current_ordinal
from stepwell.runtime.gpu.rocm_files import find_hip, link

# HIP's name for each call, and its parameters: p a pointer or a handle, i an int, u an unsigned int, z a size, f a
# float, and a capital for a pointer through which one of those is returned.
CALLS = {
    "Init": ("hipInit", "u"),
    "GetDevice": ("hipGetDevice", "I"),
    "SetDevice": ("hipSetDevice", "i"),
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


class HipDriver:
    def __init__(self) -> None:
        self._process = os.getpid()
        self._functions: dict[str, tuple[Any, int, Any]] = {}
        try:
            self._library = ctypes.CDLL(find_hip())
            self._library.hipGetErrorName.restype = ctypes.c_char_p
            self("Init", 0)
        except (OSError, RunError) as error:
            raise RunError(f"there is no AMD GPU with ROCm here ({error})") from None

    def __call__(self, name: str, *arguments: Any) -> Any:
        function, place, result_type = self._functions.get(name) or self._bind(name)
        if result_type:
            result = result_type()
            arguments = (*arguments[:place], ctypes.byref(result), *arguments[place:])
        if status := function(*arguments):
            self._library.hipGetLastError()  # or PyTorch, which shares the library, would take the error for its own
            raise RunError(f"{CALLS[name][0]} failed with {self._library.hipGetErrorName(status).decode()}")
        return result.value if result_type else None

    def _bind(self, name: str) -> tuple[Any, int, Any]:
        """HIP's function for a call, with the place and the type of the parameter that it returns through, if any."""
        own, form = CALLS[name]
        if not hasattr(self._library, own):
            raise RunError(f"this HIP has no {own}; Stepwell needs ROCm 6 or later")
        function = self._library[own]
        function.argtypes = [ctypes.c_void_p if kind.isupper() else _TYPES[kind] for kind in form]
        results = [(place, _TYPES[kind.lower()]) for place, kind in enumerate(form) if kind.isupper()]
        self._functions[name] = (function, *results[0]) if results else (function, 0, None)
        return self._functions[name]

    @contextmanager
    def current(self, ordinal: int) -> Iterator[None]:
        """Choose a GPU, and then the earlier one again. HIP's contexts are deprecated, and a pop restores nothing."""
        earlier = self("GetDevice")
        self("SetDevice", ordinal)
        try:
            yield
        finally:
            self("SetDevice", earlier)

    def has_pools(self, ordinal: int) -> bool:
        """Return False, since HIP's header marks `hipMallocAsync` as a beta that may have faults."""
        return False

    def load(self, code: bytes) -> Any:
        return self("ModuleLoadData", link(code))

    def allow_shared(self, function: Any, size: int) -> None:
        """Do nothing, since under HIP a kernel may use all the shared memory without asking."""

    def architecture(self, ordinal: int) -> str:
        require_opener(self._process)
        properties = ctypes.create_string_buffer(PROPERTIES_BYTES)
        self("DeviceGetProperties", ctypes.addressof(properties), ordinal)
        return ctypes.string_at(ctypes.addressof(properties) + ARCHITECTURE_OFFSET).decode().partition(":")[0]


_driver = functools.cache(HipDriver)


class RocmExecutable(DriverExecutable):
    @staticmethod
    def open(need: str) -> DriverDevice:
        if (architecture := _driver().architecture(current_ordinal())) != need:
            raise RunError(f"this machine's is {architecture}")
        return open_device(_driver(), current_ordinal())
