"""NVIDIA's driver, through `cuda-bindings`. It has never run on a GPU."""

import ctypes
import functools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from stepwell.errors import RunError
from stepwell.runtime.gpu.device import require_opener
from stepwell.runtime.gpu.driver import DriverDevice, open_device
from stepwell.runtime.gpu.in_place import DriverExecutable, current_ordinal


class CudaDriver:
    def __init__(self) -> None:
        try:
            from cuda.bindings import driver
        except ImportError:
            raise RunError("`cuda-bindings` is not installed; Stepwell's extra `cuda` has it") from None
        self.api: Any = driver
        self._process = os.getpid()
        self._contexts: dict[int, Any] = {}
        self._functions: dict[str, Callable[..., Any]] = {
            "StreamBeginCapture": self._begin_capture,
            "EventElapsedTime": self._elapsed_time,
        }
        try:
            self("Init", 0)
        except RuntimeError as error:
            raise RunError(
                f"there is no NVIDIA GPU with a working driver here ({str(error).splitlines()[0]})"
            ) from None

    def __call__(self, name: str, *arguments: Any) -> Any:
        if (function := self._functions.get(name)) is None:
            function = self._functions[name] = getattr(self.api, f"cu{name}")
        results = function(*arguments)
        if results[0]:
            raise RunError(f"cu{name} failed with {results[0].name}")
        return results[1] if len(results) > 1 else None

    def _begin_capture(self, stream: Any, mode: int) -> Any:
        return self.api.cuStreamBeginCapture(stream, self.api.CUstreamCaptureMode(mode))

    def _elapsed_time(self, start: Any, stop: Any) -> tuple[Any, float]:
        """Call the first `cuEventElapsedTime`, which every driver exports. The bindings' one came with CUDA 12.8."""
        milliseconds, events = ctypes.c_float(), (ctypes.c_void_p(int(event)) for event in (start, stop))
        status = _library().cuEventElapsedTime(ctypes.byref(milliseconds), *events)
        return self.api.CUresult(status), milliseconds.value

    @contextmanager
    def current(self, ordinal: int) -> Iterator[None]:
        if ordinal not in self._contexts:
            self._contexts[ordinal] = self("DevicePrimaryCtxRetain", self("DeviceGet", ordinal))
        self("CtxPushCurrent", self._contexts[ordinal])
        try:
            yield
        finally:
            self("CtxPopCurrent")

    def has_pools(self, ordinal: int) -> bool:
        return bool(self._attribute("MEMORY_POOLS_SUPPORTED", ordinal))

    def load(self, code: bytes) -> Any:
        return self("ModuleLoadData", code + b"\0")

    def allow_shared(self, function: Any, size: int) -> None:
        limit = self.api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        self("FuncSetAttribute", function, limit, size)

    def capability(self, ordinal: int) -> int:
        require_opener(self._process)
        major, minor = (self._attribute(f"COMPUTE_CAPABILITY_{part}", ordinal) for part in ("MAJOR", "MINOR"))
        return 10 * major + minor

    def _attribute(self, name: str, ordinal: int) -> int:
        attribute = getattr(self.api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(self("DeviceGetAttribute", attribute, self("DeviceGet", ordinal)))


@functools.cache
def _library() -> ctypes.CDLL:
    """The driver's library, which the bindings have loaded under this name."""
    return ctypes.CDLL("libcuda.so.1")


_driver = functools.cache(CudaDriver)


class CudaExecutable(DriverExecutable):
    @staticmethod
    def open(need: str) -> DriverDevice:
        """Open the current GPU, if it can run code for `need`. Code for `sm_90a` runs on 9.0 alone."""
        capability, wanted = _driver().capability(current_ordinal()), int(need.removeprefix("sm_").removesuffix("a"))
        if capability < wanted or (need.endswith("a") and capability != wanted):
            raise RunError(f"this machine's is sm_{capability}")
        return open_device(_driver(), current_ordinal())
