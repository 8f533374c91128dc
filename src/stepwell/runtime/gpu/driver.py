"""A GPU behind CUDA's driver interface, or HIP's, which mirrors it."""

import ctypes
import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, Protocol

from stepwell.errors import RunError
from stepwell.runtime.cores import available_cpus, unpinned
from stepwell.runtime.gpu.device import Block, Command, Copy, require_opener
from stepwell.runtime.gpu.kernel import Kernel

_NON_BLOCKING = 1  # a stream that does not wait for the default one
_CAPTURE_THREAD_LOCAL = 1
LEAST_RECORDED = 3  # fewer commands are launched sooner one by one than as a graph


class Driver(Protocol):
    def __call__(self, name: str, *arguments: Any) -> Any:
        """Call CUDA's function of that name, less `cu`. What it writes through a pointer is returned, not passed."""

    def load(self, code: bytes) -> Any:
        """Load device code, and return the driver's handle of the module."""

    def allow_shared(self, function: Any, size: int) -> None: ...


class DriverDevice:
    def __init__(self, call: Driver, ordinal: int) -> None:
        self.call, self.ordinal = call, ordinal
        self._context = call("DevicePrimaryCtxRetain", call("DeviceGet", ordinal))  # the one that PyTorch uses
        self._lock, self._process = threading.RLock(), os.getpid()
        self._queues: dict[int | None, _Stream] = {}
        self._garbage: list[tuple[str, Any]] = []
        self._depth = 0

    @contextmanager
    def _current(self) -> Iterator[None]:
        self.call("CtxPushCurrent", self._context)
        try:
            yield
        finally:
            self.call("CtxPopCurrent")

    @contextmanager
    def entered(self) -> Iterator[None]:
        require_opener(self._process)
        with self._lock, self._current():
            self._depth += 1
            try:
                yield
                while self._garbage and self._depth == 1:
                    self.call("CtxSynchronize")  # queued work may use it
                    self.call(*self._garbage.pop())
            finally:
                self._depth -= 1

    def release(self, function: str, handle: Any) -> None:
        """Release a handle from a finalizer, which may run in any thread at any time.

        If the device is in use, its user releases the handle instead.
        """
        self._garbage.append((function, handle))
        if self._lock.acquire(blocking=False):
            try:
                with suppress(RunError), self.entered():  # a context that is lost has released everything
                    pass
            finally:
                self._lock.release()

    def allocate(self, size: int) -> Block:
        return Block(int(self.call("MemAlloc", max(size, 1))), size, lambda address: self.release("MemFree", address))

    def load(self, modules: Sequence[tuple[bytes, Sequence[Kernel]]]) -> dict[str, Any]:
        def load_one(code: bytes) -> Any:
            with self._current():
                return self.call.load(code)

        with unpinned(), ThreadPoolExecutor(available_cpus()) as pool:  # the driver assembles or links each
            loaded = list(pool.map(load_one, [code for code, _ in modules]))
        functions = {}
        for module, (_, kernels) in zip(loaded, modules):
            owner = Handle(self, "ModuleUnload", module)
            for kernel in kernels:
                function = self.call("ModuleGetFunction", module, kernel.name.encode())
                self.call.allow_shared(function, kernel.shared_bytes)
                functions[kernel.name] = function, owner
        return functions

    def queue(self, stream: int | None) -> "_Stream":
        if stream not in self._queues:
            self._queues[stream] = _Stream(self, self.call("StreamCreate", _NON_BLOCKING) if stream is None else stream)
        if stream and self.call("StreamIsCapturing", stream):
            raise RunError("a program cannot run while its stream is being captured: it records graphs of its own")
        return self._queues[stream]


@functools.cache
def open_device(driver: Driver, ordinal: int) -> DriverDevice:
    """The one `DriverDevice` of a GPU, which all programs in the process share."""
    return DriverDevice(driver, ordinal)


class Handle:
    """One of the driver's handles, which is released when this object is collected."""

    def __init__(self, device: DriverDevice, release: str, value: Any) -> None:
        self.value = value
        weakref.finalize(self, device.release, release, value).atexit = False


class _Stream:
    def __init__(self, device: DriverDevice, stream: Any) -> None:
        self._device, self._call, self._stream = device, device.call, stream

    def upload(self, address: int, host_address: int, size: int) -> None:
        if size:
            self._call("MemcpyHtoDAsync", address, host_address, size, self._stream)
            self.finish()  # pinned memory would be read later

    def download(self, host_address: int, address: int, size: int) -> None:
        if size:
            self._call("MemcpyDtoHAsync", host_address, address, size, self._stream)
        self.finish()

    def finish(self) -> None:
        self._call("StreamSynchronize", self._stream)

    def submit(self, commands: Sequence[Command]) -> None:
        for command in commands:
            if isinstance(command, Copy):
                self._call("MemcpyDtoDAsync", *command, self._stream)
                continue
            kernel, count = command.kernel, len(command.words)
            values = (ctypes.c_int64 * (2 * count))(*command.words)  # and then a pointer to each
            start = ctypes.addressof(values)
            values[count:] = range(start, start + 8 * count, 8)  # type: ignore[call-overload]
            shape = command.blocks, 1, 1, kernel.threads, 1, 1, kernel.shared_bytes
            self._call("LaunchKernel", command.function[0], *shape, self._stream, start + 8 * count, 0)

    def record(self, commands: Sequence[Command]) -> Callable[[], None]:
        if len(commands) < LEAST_RECORDED:
            return lambda: self.submit(commands)
        own = self._device.queue(None)  # the default stream cannot be captured
        self._call("StreamBeginCapture", own._stream, _CAPTURE_THREAD_LOCAL)
        try:
            own.submit(commands)
        finally:
            graph = self._call("StreamEndCapture", own._stream)
        ready = Handle(self._device, "GraphExecDestroy", self._call("GraphInstantiate", graph, 0))
        self._call("GraphDestroy", graph)
        return lambda: self._call("GraphLaunch", ready.value, self._stream)

    def nanoseconds(self, command: Command) -> int:
        start, stop = events = [self._call("EventCreate", 0) for _ in range(2)]
        self._call("EventRecord", start, self._stream)
        self.submit([command])
        self._call("EventRecord", stop, self._stream)
        self.finish()
        milliseconds = self._call("EventElapsedTime", start, stop)
        for event in events:
            self._call("EventDestroy", event)
        return int(milliseconds * 1e6)
