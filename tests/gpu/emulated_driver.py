"""The calls of CUDA's and HIP's drivers, on the host's memory. It is test equipment only.

Allocations end at an unreadable page, so an overrun stops the test.
"""

import ctypes
import mmap
from collections import Counter
from contextlib import nullcontext


class HostDriver:
    """A subclass gives `load`, which makes a module of device code, and `run_kernel`.

    `moved` counts the bytes that go "in", "out" and "within", `held` those allocated, and `peak` the most of that.
    """

    def __init__(self):
        self.calls, self._memory, self._captured = [], {}, None
        self.moved, self.held, self.peak = Counter(), 0, 0

    def __call__(self, name, *arguments):
        self.calls.append(name)
        if self._captured is not None and name != "StreamEndCapture":
            assert name in ("LaunchKernel", "MemcpyDtoDAsync"), f"{name} in a capture"
        return getattr(self, name, lambda *_: 0)(*arguments)

    def current(self, ordinal):
        return nullcontext()

    def has_pools(self, ordinal):
        return True

    def allow_shared(self, function, size):
        pass

    def ModuleGetFunction(self, module, name):
        library, counts = module
        return library[f"run_{name.decode()}"], counts[f"run_{name.decode()}"]

    def MemAlloc(self, size):
        size += -size % 16
        pages = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        memory = mmap.mmap(-1, pages + mmap.PAGESIZE)
        end = ctypes.addressof(ctypes.c_char.from_buffer(memory)) + pages
        ctypes.memset(end - pages, 0xFF, pages)
        assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(end), mmap.PAGESIZE, 0)
        self._memory[end - size] = memory, size
        self.held += size
        self.peak = max(self.peak, self.held)
        return end - size

    def MemFree(self, address):
        self.held -= self._memory.pop(address)[1]

    def MemAllocAsync(self, size, stream):
        return self.MemAlloc(size)

    def MemFreeAsync(self, address, stream):
        self.MemFree(address)

    def _enqueue(self, work):
        work() if self._captured is None else self._captured.append(work)

    def _copy(self, way, destination, source, size):
        def run():
            self.moved[way] += size
            ctypes.memmove(destination, source, size)

        self._enqueue(run)

    def MemcpyDtoDAsync(self, destination, source, size, stream):
        self._copy("within", destination, source, size)

    def MemcpyHtoDAsync(self, destination, source, size, stream):
        self._copy("in", destination, source, size)

    def MemcpyDtoHAsync(self, destination, source, size, stream):
        self._copy("out", destination, source, size)

    def LaunchKernel(self, function, blocks, _y, _z, threads, _ty, _tz, shared_bytes, stream, parameters, extra):
        address, count = function
        values = [
            ctypes.c_int64(ctypes.c_int64.from_address(p).value)
            for p in (ctypes.c_void_p * count).from_address(parameters)
        ]

        def run():
            pointers = (ctypes.c_void_p * count)(*map(ctypes.addressof, values))
            self.run_kernel(address, blocks, threads, shared_bytes, pointers)

        self._enqueue(run)

    def StreamBeginCapture(self, stream, mode):
        self._captured = []

    def StreamEndCapture(self, stream):
        graph, self._captured = self._captured, None
        return graph

    def GraphInstantiate(self, graph, flags):
        return graph

    def GraphLaunch(self, graph, stream):
        for work in graph:
            work()

    def EventElapsedTime(self, start, stop):
        return 0.001
