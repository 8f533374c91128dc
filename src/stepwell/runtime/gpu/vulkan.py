"""A Vulkan device, through `wgpu`. An address is the number of a buffer, and an offset in it."""

import ctypes
import functools
import itertools
import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from stepwell.errors import RunError
from stepwell.runtime.gpu import shaders
from stepwell.runtime.gpu.device import Block, Command, Recording, require_opener
from stepwell.runtime.gpu.executable import GpuExecutable
from stepwell.runtime.gpu.kernel import Kernel
from stepwell.runtime.gpu.vulkan_batch import Batch, Range, whole_words

_OFFSET_BITS = 40
_FEATURES = {"i64": "shader-int64", "f64": "shader-f64"}
_KINDS = ("DiscreteGPU", "IntegratedGPU", "VirtualGPU", "CPU")  # the best first
_MOST_GROUPS = 4096  # bind groups that are kept for later launches


class VulkanDevice:
    """A Vulkan device, which also serves as its only queue."""

    def __init__(self) -> None:
        try:
            import wgpu
            from wgpu.backends.wgpu_native.extras import set_instance_extras
        except ImportError:
            raise RunError("`wgpu` is not installed; Stepwell's extra `vulkan` has it") from None
        # Mesa's OpenGL would make its LLVM's symbols global, and importing Triton would then crash.
        with suppress(RuntimeError):  # the application has set wgpu up already
            set_instance_extras(backends=["Vulkan"])
        adapters = [
            adapter for adapter in wgpu.gpu.enumerate_adapters_sync() if adapter.info["backend_type"] == "Vulkan"
        ]
        if not adapters:
            raise RunError("there is no Vulkan driver here")
        adapter = min(adapters, key=lambda a: (*_KINDS, a.info["adapter_type"]).index(a.info["adapter_type"]))
        self.name, self.limits = adapter.info["device"], dict(adapter.limits)
        self.features = [name for name in _FEATURES.values() if name in adapter.features]
        self._wgpu: Any = wgpu
        self._device: Any = adapter.request_device_sync(required_features=self.features, required_limits=self.limits)
        self._lock, self._process, self._numbers = threading.RLock(), os.getpid(), itertools.count(1)
        self._buffers: dict[int, Any] = {}
        self.status, self._may_have_cut = self.buffer(4), False
        self.operand_buffers = min(shaders.BUFFERS, self.limits["max-storage-buffers-per-shader-stage"] - 1)
        self._uniform: Any = None
        self._groups: dict[tuple[Range, ...], Any] = {}

    @contextmanager
    def entered(self) -> Iterator[None]:
        require_opener(self._process)
        with self._lock:
            try:
                yield
            except self._wgpu.GPUError as error:
                raise RunError(f"the Vulkan device {self.name} failed: {error}") from None

    def within(self, limit: str, size: int, what: str) -> None:
        if size > self.limits[limit]:
            raise RunError(f"{what}: that is {size}, and the {limit} of the device {self.name} is {self.limits[limit]}")

    def buffer(self, size: int) -> Any:
        self.within("max-buffer-size", size, "a tensor, or the arena of intermediates, has too many bytes")
        usage = self._wgpu.BufferUsage
        return self._device.create_buffer(
            size=max(4, whole_words(size)), usage=usage.STORAGE | usage.COPY_SRC | usage.COPY_DST
        )

    def allocate(self, size: int) -> Block:
        number = next(self._numbers)
        with self.entered():  # so that running out of memory is a `RunError` here already
            self._buffers[number] = self.buffer(size)
        return Block(number << _OFFSET_BITS, size, self._free)

    def _free(self, address: int) -> None:
        del self._buffers[address >> _OFFSET_BITS]
        self._groups.clear()  # which would keep the buffer alive

    def discard(self, things: Sequence[Block | Recording]) -> None:
        """Give up some buffers. wgpu itself keeps each until the commands that use it have run."""
        for thing in things:
            if isinstance(thing, Block):
                thing.finalizer()

    def place(self, address: int) -> tuple[Any, int]:
        number, offset = divmod(address, 1 << _OFFSET_BITS)
        return self._buffers[number], offset

    @functools.cache  # noqa: B019  (there is one device, for good)
    def _layout(self, buffers: int) -> Any:
        kinds = [{"type": "uniform", "has_dynamic_offset": True}, *[{"type": "storage"}] * (1 + buffers)]
        stage = self._wgpu.ShaderStage.COMPUTE
        entries = [{"binding": n, "visibility": stage, "buffer": kind} for n, kind in enumerate(kinds)]
        return self._device.create_bind_group_layout(entries=entries)

    def load(self, modules: Sequence[tuple[bytes, Sequence[Kernel]]]) -> dict[str, Any]:
        pipelines = {}
        for code, kernels in modules:
            for kernel in kernels:
                self._require(kernel)
            if self.operand_buffers < shaders.BUFFERS:
                code = shaders.with_buffers(code, self.operand_buffers)
            module = self._device.create_shader_module(code=code)
            for kernel in kernels:
                group = self._layout(min(1 + max(kernel.bindings), self.operand_buffers))
                layout = self._device.create_pipeline_layout(bind_group_layouts=[group])
                stage = {"module": module, "entry_point": kernel.name}
                pipelines[kernel.name] = self._device.create_compute_pipeline(layout=layout, compute=stage)
        return pipelines

    def _require(self, kernel: Kernel) -> None:
        for type in kernel.wide_types:
            if _FEATURES[type] not in self.features:
                raise RunError(f"kernel {kernel.name} computes in {type}, which the device {self.name} lacks")
        for limit, size in (
            ("max-compute-invocations-per-workgroup", kernel.threads),
            ("max-compute-workgroup-size-x", kernel.threads),
            ("max-compute-workgroup-storage-size", kernel.shared_bytes),
        ):
            self.within(limit, size, f"kernel {kernel.name} asks too much")

    def queue(self, stream: int | None) -> "VulkanDevice":
        return self

    def upload(self, address: int, host_address: int, size: int) -> None:
        if size:
            data = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(host_address))
            self._device.queue.write_buffer(*self.place(address), np.pad(data, (0, -size % 4)) if size % 4 else data)

    def download(self, host_address: int, address: int, size: int) -> None:
        if self._may_have_cut:
            self.finish()  # first, since the host's memory may be an input that a failed call must leave alone
        if size:
            data = self._device.queue.read_buffer(*self.place(address), whole_words(size))
            ctypes.memmove(host_address, np.frombuffer(data, np.uint8).ctypes.data, size)

    def finish(self) -> None:
        self._may_have_cut = False
        if any(self._device.queue.read_buffer(self.status)):
            self._device.queue.write_buffer(self.status, 0, bytes(4))
            raise RunError(f"the device {self.name} cut short a kernel's long loop, as Mesa's does after 65,535 turns")

    def submit(self, commands: Sequence[Command]) -> None:
        self.record(commands)()

    def nanoseconds(self, command: Command) -> int:
        """Run a command alone and time it, including the time to submit it and to wait."""
        submit = self.record([command])
        self.finish()
        start = time.perf_counter_ns()
        submit()
        self.finish()
        return time.perf_counter_ns() - start

    def record(self, commands: Sequence[Command]) -> Recording:
        return Batch(self, commands)

    def uniform(self, size: int) -> Any:
        """The buffer that holds the parameters of a batch's launches, with room for at least `size` bytes."""
        if self._uniform is None or self._uniform.size < size:
            usage = self._wgpu.BufferUsage
            self._uniform = self._device.create_buffer(size=2 * size, usage=usage.UNIFORM | usage.COPY_DST)
            self._groups.clear()
        return self._uniform

    def bind_group(self, ranges: tuple[Range, ...], is_lasting: bool) -> Any:
        """The bindings of a launch on some ranges, and on the latest `uniform`. Those of lasting buffers are kept."""
        if (group := self._groups.get(ranges)) is None:
            bound = [(self._uniform, 0, 4 * shaders.PARAMETER_WORDS), (self.status, 0, 4), *ranges]
            entries = [
                {"binding": number, "resource": {"buffer": buffer, "offset": offset, "size": size}}
                for number, (buffer, offset, size) in enumerate(bound)
            ]
            group = self._device.create_bind_group(layout=self._layout(len(ranges)), entries=entries)
            if len(self._groups) >= _MOST_GROUPS:
                self._groups.clear()
            if is_lasting:
                self._groups[ranges] = group
        return group

    def encoder(self) -> Any:
        return self._device.create_command_encoder()

    def run(self, encoder: Any, uniform: Any, parameters: bytearray) -> None:
        """Submit what an encoder holds, after writing its parameters. Earlier batches still see their own."""
        if parameters:
            self._device.queue.write_buffer(uniform, 0, parameters)
        self._device.queue.submit([encoder.finish()])
        self._may_have_cut = True


the_device = functools.cache(VulkanDevice)


class VulkanExecutable(GpuExecutable):
    @staticmethod
    def open(need: str) -> VulkanDevice:
        return the_device()
