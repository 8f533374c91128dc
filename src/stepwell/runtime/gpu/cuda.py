"""NVIDIA's driver, through `cuda-bindings`. It has never run on a GPU."""

import functools
from typing import Any

from stepwell.errors import RunError
from stepwell.runtime.gpu.driver import DriverDevice, open_device
from stepwell.runtime.gpu.in_place import DriverExecutable, current_ordinal


class CudaDriver:
    def __init__(self) -> None:
        try:
            from cuda.bindings import driver
        except ImportError:
            raise RunError("`cuda-bindings` is not installed; Stepwell's extra `cuda` has it") from None
        self.api: Any = driver
        try:
            self("Init", 0)
        except RuntimeError as error:
            raise RunError(
                f"there is no NVIDIA GPU with a working driver here ({str(error).splitlines()[0]})"
            ) from None

    def __call__(self, name: str, *arguments: Any) -> Any:
        if name == "StreamBeginCapture":
            arguments = arguments[0], self.api.CUstreamCaptureMode(arguments[1])
        status, *results = getattr(self.api, f"cu{name}")(*arguments)
        if status:
            raise RunError(f"cu{name} failed with {status.name}")
        return results[0] if results else None

    def load(self, code: bytes) -> Any:
        return self("ModuleLoadData", code + b"\0")

    def allow_shared(self, function: Any, size: int) -> None:
        limit = self.api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        self("FuncSetAttribute", function, limit, size)

    def capability(self, ordinal: int) -> int:
        names = (f"CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_{part}" for part in ("MAJOR", "MINOR"))
        device = self("DeviceGet", ordinal)
        major, minor = (
            self("DeviceGetAttribute", getattr(self.api.CUdevice_attribute, name), device) for name in names
        )
        return int(10 * major + minor)


_driver = functools.cache(CudaDriver)


class CudaExecutable(DriverExecutable):
    @staticmethod
    def open(need: str) -> DriverDevice:
        """Open the current GPU, if it can run code for `need`. Code for `sm_90a` runs on 9.0 alone."""
        capability, wanted = _driver().capability(current_ordinal()), int(need.removeprefix("sm_").removesuffix("a"))
        if capability < wanted or (need.endswith("a") and capability != wanted):
            raise RunError(f"this machine's is sm_{capability}")
        return open_device(_driver(), current_ordinal())
