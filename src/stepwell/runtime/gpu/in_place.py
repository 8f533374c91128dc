"""Call a program with PyTorch tensors that are on its GPU, in place. Results are where the first input is."""

import sys
from collections.abc import Sequence
from typing import Any

from stepwell.errors import InputError
from stepwell.runtime import arrays
from stepwell.runtime.caller import Caller, Plan
from stepwell.runtime.executable import Weights
from stepwell.runtime.gpu.driver import DriverDevice
from stepwell.runtime.gpu.executable import GpuExecutable
from stepwell.runtime.signature import Signature


class _OnDevice(arrays.TorchKind):
    def __init__(self, ordinal: int) -> None:
        self.device = sys.modules["torch"].device("cuda", ordinal)

    def dense(self, array: Any, name: str) -> Any:
        if array.device != self.device:
            raise InputError(f"input {name!r} is on {array.device}, but the program is on {self.device}")
        return super().dense(array, name)

    def holds(self, array: Any) -> bool:
        return True


class _Caller(Caller):
    def __init__(self, signature: Signature, executable: "DriverExecutable", weights: Weights) -> None:
        super().__init__(signature, executable, weights)
        self._callers: dict[tuple[bool, ...], Caller] = {}
        self._on_gpu = executable

    def _caller(self, values: Sequence[Any]) -> Caller:
        resident = tuple(getattr(value, "is_cuda", False) is True for value in values)
        resident += (False,) * (len(self._signature.operands) - len(values))  # the random key
        if resident not in self._callers:
            signature, ordinal = self._signature, self._on_gpu.ordinal
            first = bool(signature.inputs) and resident[0]
            ports = (*resident, *[first] * len(signature.outputs), *(resident[number] for number in signature.updated))
            kinds = [_OnDevice(ordinal) if is_resident else None for is_resident in resident]
            self._callers[resident] = Caller(signature, self._on_gpu.taking(ports), self.weights, kinds)
        return self._callers[resident]

    def plan(self, values: Sequence[Any]) -> tuple[Sequence[Any], Plan]:
        return self._caller(values).plan(values)

    def call(self, values: Sequence[Any], threads: int, times: Any = None) -> Any:
        return self._caller(values).call(values, threads, times)


def current_ordinal() -> int:
    """The number of the GPU that PyTorch is set to, or 0 if it uses none."""
    torch = sys.modules.get("torch")
    return int(torch.cuda.current_device()) if torch and torch.cuda.is_initialized() else 0


class DriverExecutable(GpuExecutable):
    device: DriverDevice
    caller = _Caller

    @property
    def ordinal(self) -> int:
        """The GPU's number in PyTorch, whose tensors on that GPU can be taken in place."""
        return self.device.ordinal

    def stream(self) -> int:
        return int(sys.modules["torch"].cuda.current_stream(self.ordinal).cuda_stream)
