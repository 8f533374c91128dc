"""A shared library that passes for the oldest driver of NVIDIA's or AMD's that we support, and runs the emulated one.

With it, the runtime's calls go through `cuda-bindings` or `ctypes` as they would on a GPU. It is test equipment only.
A process can load only one such library, so this is for a process of its own.
"""

import ctypes
import subprocess
import traceback
from pathlib import Path

from gpu.emulation import EmulatedDriver
from system_tools import require_compiler

from stepwell.runtime.gpu import rocm

CUDA_VERSION = 12000
_WORDS = 11  # the most arguments of any call
_NOT_FOUND, _UNKNOWN_ERROR = 500, 999
_ATTRIBUTES = {75: 8, 76: 0, 115: 1}  # compute capability 8.0, with memory pools
# CUDA's calls have the parameters of HIP's, and these besides.
_CUDA_FORMS = {name: form for name, (_, form) in rocm.CALLS.items()} | {
    "GetProcAddress_v2": "pPizp",
    "DeviceGet": "Ii",
    "DeviceGetAttribute": "Iii",
    "DevicePrimaryCtxRetain": "Pi",
    "CtxPushCurrent": "p",
    "CtxPopCurrent": "P",
    "FuncSetAttribute": "pii",
    "MemAllocAsync": "Pzp",
    "MemFreeAsync": "pp",
}
_CUDA = {f"cu{name}{'WithFlags' * (name == 'GraphInstantiate')}": (name, form) for name, form in _CUDA_FORMS.items()}
_HIP = {own: (name, form) for name, (own, form) in rocm.CALLS.items()}
_HIP |= {"hipGetErrorName": ("GetErrorName", "i"), "hipGetLastError": ("GetLastError", "")}
_RESULTS = {"P": ctypes.c_uint64, "I": ctypes.c_int, "F": ctypes.c_float}
_Handler = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint64))


class NativeDriver(EmulatedDriver):
    """`path` names the library to build: `libcuda.so.1`, or one of HIP's. `device` is the thread's current one."""

    def __init__(self, path):
        super().__init__()
        self._calls, self._objects, self.device = _CUDA if "cuda" in path.name else _HIP, [None], 0
        self._native, self._handler = ctypes.CDLL(_build(path, self._calls)), _Handler(self._handle)
        ctypes.c_void_p.in_dll(self._native, "handler").value = ctypes.cast(self._handler, ctypes.c_void_p).value

    def _handle(self, symbol, words):
        name, form = self._calls[symbol.decode()]
        given = [words[n] % 2 ** (32 if kind in "iu" else 64) for n, kind in enumerate(form) if kind.islower()]
        # A handle is the number of an object. No address is so small.
        kinds = (kind for kind in form if kind.islower())
        given = [self._objects[w] if kind == "p" and w < len(self._objects) else w for kind, w in zip(kinds, given)]
        try:
            result = self._find(*given) if name == "GetProcAddress_v2" else self(name, *given)
        except Exception:
            traceback.print_exc()
            return _UNKNOWN_ERROR
        for place, kind in enumerate(form):
            if kind == "P" and not isinstance(result, int | None):
                self._objects.append(result)
                result = len(self._objects) - 1
            if kind.isupper():
                _RESULTS[kind].from_address(words[place]).value = result or 0
        return _NOT_FOUND if name == "GetProcAddress_v2" and not result else 0

    def _find(self, symbol, version, flags, status):
        """A driver gives no function in a version that is later than its own."""
        name = ctypes.string_at(symbol).decode().replace("GetProcAddress", "GetProcAddress_v2")
        is_known = name in self._calls and version <= CUDA_VERSION
        return ctypes.cast(self._native[name], ctypes.c_void_p).value if is_known else None

    def _new_handle(self, *arguments):
        return object()

    StreamCreate = EventCreate = DevicePrimaryCtxRetain = _new_handle

    def DeviceGetAttribute(self, attribute, device):
        return _ATTRIBUTES[attribute]

    def DeviceGetProperties(self, properties, device):
        ctypes.memmove(properties + rocm.ARCHITECTURE_OFFSET, b"gfx942:sramecc+:xnack-", 22)

    def GetDevice(self):
        return self.device

    def SetDevice(self, device):
        self.device = device

    def ModuleLoadData(self, code):
        return self.load(ctypes.string_at(code))

    def ModuleGetFunction(self, module, name):
        return super().ModuleGetFunction(module, ctypes.string_at(name))


def _build(path, names):
    parameters, words = (", ".join(f"{type}a{n}" for n in range(_WORDS)) for type in ("long ", ""))
    functions = (f'int {n}({parameters}) {{ long w[] = {{{words}}}; return handler("{n}", w); }}' for n in names)
    source = Path(path).with_name("driver.c")
    source.write_text("\n".join(["int (*handler)(const char *, long *);", *functions]))
    subprocess.run(
        [*require_compiler(), "-shared", "-fPIC", f"-Wl,-soname,{path.name}", source, "-o", path], check=True
    )
    return path
