"""A GPU behind CUDA's driver interface, or HIP's, which mirrors it."""

import ctypes
import functools
import os
import struct
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, Protocol

from stepwell.errors import RunError
from stepwell.runtime.cores import available_cpus, unpinned
from stepwell.runtime.gpu.device import Block, Command, Copy, Recording, require_opener
from stepwell.runtime.gpu.kernel import Kernel

_NON_BLOCKING = 1  # a stream that does not wait for the default one
_CAPTURE_THREAD_LOCAL = 1
LEAST_RECORDED = 3  # fewer commands are launched sooner one by one than as a graph
MOST_RETIRED = 256  # handles that wait for a stream to be idle


class Driver(Protocol):
    def __call__(self, name: str, *arguments: Any) -> Any:
        """Call CUDA's function of that name, less `cu`. What it writes through a pointer is returned, not passed."""

    def current(self, ordinal: int) -> AbstractContextManager[Any]:
        """A context manager inside which this thread's calls go to a GPU, in the context that PyTorch uses."""

    def has_pools(self, ordinal: int) -> bool:
        """Whether memory may be allocated and freed in a stream's order."""

    def load(self, code: bytes) -> Any:
        """Load device code, and return the driver's handle of the module."""

    def allow_shared(self, function: Any, size: int) -> None: ...


class DriverDevice:
    def __init__(self, call: Driver, ordinal: int) -> None:
        self.call, self.ordinal = call, ordinal
        self.has_pools = call.has_pools(ordinal)
        self._lock, self._process = threading.RLock(), os.getpid()
        self._queues: dict[int | None, _Stream] = {}
        self._garbage: list[tuple[str, Any]] = []
        self._depth = 0

    @contextmanager
    def entered(self) -> Iterator[None]:
        require_opener(self._process)
        with self._lock, self.call.current(self.ordinal):
            self._depth += 1
            try:
                yield
                while self._garbage and self._depth == 1:
                    count = len(self._garbage)
                    self.call("CtxSynchronize")  # queued work may use it
                    for _ in range(count):
                        self.call(*self._garbage.pop(0))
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
        try:
            return self.owning(self.call("MemAlloc", max(size, 1)), size)
        except RunError:  # what the runtime's own stream has discarded may make the difference
            self.queue(None).finish()
            return self.owning(self.call("MemAlloc", max(size, 1)), size)

    def owning(self, address: Any, size: int) -> Block:
        """The block of memory that the driver has just allocated."""
        return Block(int(address), size, functools.partial(self.release, "MemFree"))

    def load(self, modules: Sequence[tuple[bytes, Sequence[Kernel]]]) -> dict[str, Any]:
        def load_one(code: bytes) -> Any:
            with self.call.current(self.ordinal):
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
        self.finalizer = weakref.finalize(self, device.release, release, value)
        self.finalizer.atexit = False


class _Graph(Handle):
    """An instantiated graph, which is launched on its stream when it is called."""

    def __init__(self, device: DriverDevice, graph: Any, stream: Any) -> None:
        super().__init__(device, "GraphExecDestroy", device.call("GraphInstantiate", graph, 0))
        self._call, self._stream = device.call, stream

    def __call__(self) -> None:
        self._call("GraphLaunch", self.value, self._stream)


class _Parameters(dict[int, tuple[Callable[..., None], int]]):
    """For each number of words, a function that stores a launch's, and the address of an array of pointers to them.

    A driver copies them during the launch, so one place serves all launches.
    """

    def __missing__(self, count: int) -> tuple[Callable[..., None], int]:
        memory = (ctypes.c_int64 * (2 * count))()
        start = ctypes.addressof(memory)
        memory[count:] = range(start, start + 8 * count, 8)  # type: ignore[call-overload]
        self[count] = functools.partial(struct.Struct(f"{count}q").pack_into, memory, 0), start + 8 * count
        return self[count]


class _Stream:
    def __init__(self, device: DriverDevice, stream: Any) -> None:
        self._device, self._call, self._stream = device, device.call, stream
        self._parameters = _Parameters()
        self._retired: list[tuple[str, Any]] = []  # what to release when the stream is next known to be idle

    def allocate(self, size: int) -> Block:
        def attempt() -> Block:
            if self._device.has_pools:
                return self._device.owning(self._call("MemAllocAsync", max(size, 1), self._stream), size)
            return self._device.allocate(size)

        try:
            return attempt()
        except RunError:  # what was discarded may make the difference
            self.finish()
            return attempt()

    def discard(self, things: Sequence[Block | Recording]) -> None:
        """Release blocks and graphs without waiting. A plain free would wait for the whole device, so it is put off."""
        for thing in things:
            if isinstance(thing, _Graph) and thing.finalizer.detach():
                self._retired.append(("GraphExecDestroy", thing.value))
            elif isinstance(thing, Block) and thing.finalizer.detach():
                if self._device.has_pools:
                    self._call("MemFreeAsync", thing.address, self._stream)
                else:
                    self._retired.append(("MemFree", thing.address))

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
        while self._retired:
            self._call(*self._retired.pop())

    def submit(self, commands: Sequence[Command]) -> None:
        call, stream, parameters = self._call, self._stream, self._parameters
        for command in commands:
            if isinstance(command, Copy):
                call("MemcpyDtoDAsync", *command, stream)
                continue
            kernel, (function, _), blocks, words, _, _ = command
            store, pointers = parameters[len(words)]
            store(*words)
            call("LaunchKernel", function, blocks, 1, 1, kernel.threads, 1, 1, kernel.shared_bytes, stream, pointers, 0)

    def record(self, commands: Sequence[Command]) -> Recording:
        if len(self._retired) > MOST_RETIRED:
            self.finish()
        if len(commands) >= LEAST_RECORDED:
            try:
                return self._capture(commands)
            except RunError as error:  # as when another thread waits for the whole device during the capture
                message = f"Stepwell launches a call's kernels one by one, since recording their graph failed: {error}"
                warnings.warn(message, RuntimeWarning, stacklevel=1)
        return lambda: self.submit(commands)

    def _capture(self, commands: Sequence[Command]) -> _Graph:
        own = self._device.queue(None)  # the default stream cannot be captured
        self._call("StreamBeginCapture", own._stream, _CAPTURE_THREAD_LOCAL)
        try:
            own.submit(commands)
        finally:
            graph = self._call("StreamEndCapture", own._stream)
        try:
            return _Graph(self._device, graph, self._stream)
        finally:
            self._call("GraphDestroy", graph)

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
