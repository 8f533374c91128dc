"""What every GPU target does up to the `gpu` stage, and how its host code and device code are put together."""

import copy
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import llvmlite.binding
from torch_mlir import ir

from stepwell.codegen import llvm
from stepwell.ir.loops import poly
from stepwell.ir.loops.nest import MIN_REUSE
from stepwell.ir.loops.poly import Size
from stepwell.ir.mlir.context import to_bytecode
from stepwell.ir.stage import ModulePass, Pass, Stage, StagedPass, upstream
from stepwell.lowering.memory.plan_memory import plan_memory
from stepwell.lowering.schedules.neighbours import Changes
from stepwell.runtime import container
from stepwell.runtime.gpu import abi
from stepwell.targets.cpu.target import TO_LLVM
from stepwell.targets.gpu.description import Gpu
from stepwell.targets.gpu.host import INTERFACE, DeviceHost
from stepwell.targets.gpu.neighbours import gpu_neighbours
from stepwell.targets.gpu.outline import device_module, kernels_in, outline_kernels
from stepwell.targets.gpu.remainders import expand_remainders
from stepwell.targets.gpu.schedule import choose_schedules, write_threads

PANEL = 64  # columns of packed weights: whole cache lines in half precision too
_THREAD_CODE = ("func", "arith", "math", "scf", "vector", "memref", "gpu", "stepwell")


@dataclass(frozen=True)
class _Preferences:
    gpu_threads: int
    dots = None

    def lanes(self, type: str) -> int:
        return 32  # neighbouring threads should read neighbouring elements

    def panel(self, rows: Size, columns: Size, type: str, is_window: bool) -> int | None:
        if poly.estimate(rows) < MIN_REUSE and not is_window:
            return None  # these are dot products, which threads share along the depth
        return next((width for width in (8, 16, 32) if poly.at_most(columns, width)), PANEL)

    def longest_fused_row(self) -> int:
        return 1 << 20  # a row this long is still read again from L2


class GpuTarget:
    """The base of the GPU targets.

    A subclass names its `device` and its `dialect`, and lowers and compiles the `gpu.module`.
    """

    runtime_functions = abi.FUNCTIONS
    accelerator, dialects = None, ()
    device: str
    dialect: str

    def __init__(self, gpu: Gpu, needs: Sequence[str]) -> None:
        self.gpu, self._host = gpu, llvm.Processor(llvmlite.binding.get_process_triple(), "generic", ())
        self.requirements = (self._host.architecture, *needs)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.requirements}, {self.gpu})"

    @property
    def preferences(self) -> _Preferences:
        return _Preferences(self.gpu.threads)

    def stages(self, opt_level: int) -> Sequence[Stage]:
        choose = ModulePass("choose-schedules", lambda module: choose_schedules(module, self.gpu, opt_level > 0))
        vectorize = ModulePass("vectorize", lambda module: write_threads(module, self.gpu, opt_level > 0))
        schedule = StagedPass.of("schedule", Stage("tiles", [choose], ("linalg",)), vectorize)
        outline = [ModulePass("expand-remainders", expand_remainders), ModulePass("outline-kernels", outline_kernels)]
        host = (
            ModulePass("set-data-layout", lambda module: llvm.set_data_layout(module, self._host)),
            ModulePass("calling-convention", DeviceHost.lower_all),
        )
        # Without the expansion of bf16 that a CPU needs.
        to_llvm = [upstream("arith-expand") if step.name == "arith-expand" else step for step in TO_LLVM]
        return [
            Stage("vector", [schedule], (*_THREAD_CODE, "tensor")),
            Stage("buffers", [ModulePass("plan-memory", plan_memory)], _THREAD_CODE),
            Stage("gpu", outline, _THREAD_CODE),
            Stage(self.dialect, [*self.device_passes(), *host, *to_llvm], ("llvm", "gpu.module", self.dialect)),
        ]

    def device_passes(self) -> Sequence[Pass]:
        raise NotImplementedError

    def device_code(self, module: ir.Module) -> bytes:
        """The code that the driver loads, from a module that has a `gpu.module`."""
        raise NotImplementedError

    def without(self, technique: str) -> Self:
        changes: dict[str, Any] = {"vectorization": {"vector_bytes": 1}, "tiling": {"registers": 0}}
        other = copy.copy(self)
        other.gpu = replace(self.gpu, **changes.get(technique, {}))
        return other

    def neighbouring_schedules(self, schedule: Mapping[str, Any]) -> Iterator[Changes]:
        return gpu_neighbours(schedule, [name for name, _ in self.gpu.matrix])

    def emit(self, module: ir.Module) -> bytes:
        """One piece of code, as `stepwell.runtime.gpu.abi` describes it."""
        marked = (op.attributes for op in module.body.operations if INTERFACE in op.attributes)
        hosts = {attributes["sym_name"].value: json.loads(attributes[INTERFACE].value) for attributes in marked}
        host_code, device_code, kernels = b"", b"", []
        if hosts:
            host = ir.Module.parse(to_bytecode(module))
            if device := device_module(host):
                device.erase()
            host_code = llvm.object_code(llvm.optimize(llvm.translate(host), self._host), self._host)
        if device := device_module(module):
            kernels = list(map(asdict, kernels_in(device)))
            device_code = self.device_code(module)
        return b"".join(container.chunks({"hosts": hosts, "kernels": kernels}, [host_code, device_code]))
