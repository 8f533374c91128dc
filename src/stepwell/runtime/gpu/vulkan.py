"""A Vulkan device, through `wgpu`. An address is the number of a buffer, and an offset in it."""

import ctypes
import functools
import itertools
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from stepwell.errors import RunError
from stepwell.runtime.gpu import shaders
from stepwell.runtime.gpu.device import Block, Command, Copy, Dispatch, require_opener
from stepwell.runtime.gpu.executable import GpuExecutable
from stepwell.runtime.gpu.kernel import Kernel

_OFFSET_BITS = 40
_FEATURES = {"i64": "shader-int64", "f64": "shader-f64"}
_KINDS = ("DiscreteGPU", "IntegratedGPU", "VirtualGPU", "CPU")  # the best first
_Step = Callable[[Any], None]  # encodes a command


def _whole_words(size: int) -> int:
    return size + -size % 4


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
        self._status, self._may_have_cut = self._buffer(4), False

    @contextmanager
    def entered(self) -> Iterator[None]:
        require_opener(self._process)
        with self._lock:
            try:
                yield
            except self._wgpu.GPUError as error:
                raise RunError(f"the Vulkan device {self.name} failed: {error}") from None

    def _within(self, limit: str, size: int, what: str) -> None:
        if size > self.limits[limit]:
            raise RunError(f"{what}: that is {size}, and the {limit} of the device {self.name} is {self.limits[limit]}")

    def _buffer(self, size: int) -> Any:
        self._within("max-buffer-size", size, "a tensor, or the arena of intermediates, has too many bytes")
        usage = self._wgpu.BufferUsage
        return self._device.create_buffer(
            size=max(4, _whole_words(size)), usage=usage.STORAGE | usage.COPY_SRC | usage.COPY_DST
        )

    def allocate(self, size: int) -> Block:
        number = next(self._numbers)
        self._buffers[number] = self._buffer(size)
        return Block(number << _OFFSET_BITS, size, lambda _: self._buffers.pop(number))

    def _place(self, address: int) -> tuple[Any, int]:
        number, offset = divmod(address, 1 << _OFFSET_BITS)
        return self._buffers[number], offset

    @functools.cache  # noqa: B019  (there is one device, for good)
    def _layout(self, buffers: int) -> Any:
        kinds = ["uniform", *["storage"] * (1 + buffers)]
        stage = self._wgpu.ShaderStage.COMPUTE
        entries = [{"binding": n, "visibility": stage, "buffer": {"type": kind}} for n, kind in enumerate(kinds)]
        return self._device.create_bind_group_layout(entries=entries)

    def load(self, modules: Sequence[tuple[bytes, Sequence[Kernel]]]) -> dict[str, Any]:
        pipelines = {}
        for code, kernels in modules:
            for kernel in kernels:
                self._require(kernel)
            module = self._device.create_shader_module(code=code)
            for kernel in kernels:
                layout = self._device.create_pipeline_layout(
                    bind_group_layouts=[self._layout(1 + max(kernel.bindings))]
                )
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
            ("max-storage-buffers-per-shader-stage", 2 + max(kernel.bindings)),
        ):
            self._within(limit, size, f"kernel {kernel.name} asks too much")

    def queue(self, stream: int | None) -> "VulkanDevice":
        return self

    def upload(self, address: int, host_address: int, size: int) -> None:
        if size:
            data = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(host_address))
            self._device.queue.write_buffer(*self._place(address), np.pad(data, (0, -size % 4)) if size % 4 else data)

    def download(self, host_address: int, address: int, size: int) -> None:
        if size:
            data = self._device.queue.read_buffer(*self._place(address), _whole_words(size))
            ctypes.memmove(host_address, np.frombuffer(data, np.uint8).ctypes.data, size)
        if self._may_have_cut:
            self.finish()

    def finish(self) -> None:
        self._may_have_cut = False
        if any(self._device.queue.read_buffer(self._status)):
            self._device.queue.write_buffer(self._status, 0, bytes(4))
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

    def record(self, commands: Sequence[Command]) -> Callable[[], None]:
        steps = [step for c in commands for step in (self._copy(c) if isinstance(c, Copy) else self._dispatch(c))]

        def submit() -> None:
            if steps:
                encoder = self._device.create_command_encoder()
                for step in steps:
                    step(encoder)
                self._device.queue.submit([encoder.finish()])
                self._may_have_cut = True

        return submit

    def _copy(self, copy: Copy) -> list[_Step]:
        """The steps of a copy.

        One within a single buffer goes through a spare buffer, since wgpu cannot do it directly.
        """
        source, destination = self._place(copy.source), self._place(copy.destination)
        places = [source, *[(self._buffer(copy.size), 0)] * (source[0] is destination[0]), destination]
        return [_copying(*pair, copy.size) for pair in itertools.pairwise(places)]

    def _dispatch(self, command: Dispatch) -> list[_Step]:
        kernel, sizes = command.kernel, command.operand_bytes
        symbols, addresses = command.words[: kernel.symbols], command.words[kernel.symbols :]
        places = [self._place(address) if size else (self._status, 0) for address, size in zip(addresses, sizes)]
        before: list[_Step] = []
        after: list[_Step] = []
        sharing = [number for number, binding in enumerate(kernel.bindings) if binding == shaders.BUFFERS - 1]
        if len(sharing) > 1:
            starts = list(itertools.accumulate((_whole_words(sizes[number]) for number in sharing), initial=0))
            common = self._buffer(starts[-1])
            for number, start in zip(sharing, starts):
                if sizes[number] and number < len(sizes) - kernel.outputs:
                    before.append(_copying(places[number], (common, start), sizes[number]))
                elif sizes[number]:
                    after.append(_copying((common, start), places[number], sizes[number]))
                places[number] = common, start

        bound, firsts = [{"buffer": self._status}], [0] * len(places)
        for binding in range(1 + max(kernel.bindings)):
            numbers = [number for number, own in enumerate(kernel.bindings) if own == binding]
            buffer, start = places[numbers[0]]
            start -= start % self.limits["min-storage-buffer-offset-alignment"]
            size = max(4, _whole_words(places[numbers[-1]][1] + sizes[numbers[-1]]) - start)
            self._within("max-storage-buffer-binding-size", size, f"an operand of {kernel.name} has too many bytes")
            bound.append({"buffer": buffer, "offset": start, "size": size})
            for number in numbers:
                firsts[number] = (places[number][1] - start) // 4

        steps, max_blocks = [], self.limits["max-compute-workgroups-per-dimension"]
        for first in range(0, command.blocks, max_blocks):
            words = np.zeros(shaders.PARAMETER_WORDS, np.uint32)
            words[[shaders.FIRST_BLOCK, shaders.TWO]] = first, 2
            rest = [*firsts, *np.array(symbols, np.int64).view(np.uint32)]
            words[shaders.OPERANDS : shaders.OPERANDS + len(rest)] = rest
            parameters = self._device.create_buffer_with_data(data=words, usage=self._wgpu.BufferUsage.UNIFORM)
            entries = [{"binding": n, "resource": item} for n, item in enumerate([{"buffer": parameters}, *bound])]
            group = self._device.create_bind_group(layout=self._layout(len(bound) - 1), entries=entries)
            steps.append(functools.partial(_run, command.function, group, min(max_blocks, command.blocks - first)))
        return [*before, *steps, *after]


def _copying(source: tuple[Any, int], destination: tuple[Any, int], size: int) -> _Step:
    return lambda encoder: encoder.copy_buffer_to_buffer(*source, *destination, _whole_words(size))


def _run(pipeline: Any, group: Any, blocks: int, encoder: Any) -> None:
    compute = encoder.begin_compute_pass()
    compute.set_pipeline(pipeline)
    compute.set_bind_group(0, group)
    compute.dispatch_workgroups(blocks)
    compute.end()


the_device = functools.cache(VulkanDevice)


class VulkanExecutable(GpuExecutable):
    @staticmethod
    def open(need: str) -> VulkanDevice:
        return the_device()
