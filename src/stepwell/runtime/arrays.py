"""The kinds of array that a program takes and returns. A framework is used only if the caller has imported it."""

import ctypes
import math
import mmap
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from stepwell.errors import InputError
from stepwell.runtime.torch_memory import address_of, dense_tensor, reach, require_readable

Bytes: TypeAlias = npt.NDArray[np.uint8]
ALIGNMENT = 64
_HUGE_PAGE = 2 << 20
_DATA_FIELD = object.__basicsize__
_word_at = ctypes.c_size_t.from_address


def allocate(size: int) -> Bytes:
    """Zeroed, aligned memory, on huge pages if it is large: they spare the TLB, and fill the caches evenly."""
    alignment = _HUGE_PAGE if size >= _HUGE_PAGE // 2 and hasattr(mmap, "MADV_HUGEPAGE") else ALIGNMENT
    if alignment == ALIGNMENT:
        raw = np.zeros(size + alignment, np.uint8)
    else:
        try:
            mapping = mmap.mmap(-1, size + 2 * alignment, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except (OSError, OverflowError):
            raise MemoryError(f"cannot allocate {size} bytes") from None
        raw = np.frombuffer(mapping, np.uint8)
        if Path("/sys/kernel/mm/transparent_hugepage").exists():
            mapping.madvise(mmap.MADV_HUGEPAGE)
    start = -raw.ctypes.data % alignment
    return raw[start : start + size]


def allocate_together(sizes: Sequence[int]) -> list[Bytes]:
    """Aligned blocks, one after another in a single allocation."""
    starts = np.cumsum([0, *(size + -size % ALIGNMENT for size in sizes)])
    memory = allocate(int(starts[-1]))
    return [memory[start : start + size] for start, size in zip(starts, sizes)]


def numpy_dtype(name: str) -> np.dtype[Any]:
    """The NumPy dtype of a name, also for bfloat16 and the small types, which NumPy itself lacks."""
    if name in np.sctypeDict:
        return np.dtype(name)
    import ml_dtypes  # which can take most of a second

    return np.dtype(getattr(ml_dtypes, name, name))


class NumPyKind:
    def dtype(self, array: Any) -> str:
        return str(array.dtype.name)

    def shape(self, array: Any, name: str) -> tuple[int, ...]:
        return tuple(array.shape)

    def dense(self, array: Any, name: str) -> Any:
        """Return an array that holds the values one after another at its `address`, or raise an `InputError`."""
        if type(array) is not np.ndarray:
            if isinstance(array, np.ndarray) and np.ma.is_masked(array):
                raise InputError(f"input {name!r} has masked elements: choose their values with `filled`")
            array = np.asarray(array)
        flags = array.flags
        if flags.c_contiguous and flags.aligned and array.dtype.isnative:
            return array
        return array.astype(array.dtype.newbyteorder("="), order="C")

    def address(self, array: Any) -> int:
        # What `PyArray_DATA` reads, which NumPy's binary interface fixes. `array.ctypes.data` is far slower.
        return _word_at(id(array) + _DATA_FIELD).value

    def span(self, array: Any) -> tuple[int, int]:
        """The addresses that an array's elements lie between."""
        return np.lib.array_utils.byte_bounds(np.asarray(array))

    def empty(self, shape: Sequence[int], dtype: str) -> Any:
        try:
            return np.empty(shape, dtype)
        except TypeError:
            return np.empty(shape, numpy_dtype(dtype))

    def finish(self, array: Any) -> Any:
        return array

    def is_writable(self, array: Any) -> bool:
        return isinstance(array, np.ndarray) and array.flags.writeable

    def update(self, array: Any, value: Any) -> None:
        """Write a value into an array.

        Neither NumPy nor PyTorch copies one onto itself, but PyTorch counts a version.
        """
        array[...] = value


class JaxKind(NumPyKind):
    def dense(self, array: Any, name: str) -> Any:
        if isinstance(array, sys.modules["jax"].core.Tracer):
            raise InputError(f"input {name!r} is being traced by JAX: a program cannot run under jit, grad or vmap")
        if array.is_deleted():
            raise InputError(f"input {name!r} is a JAX array that has been deleted or donated")
        return super().dense(array, name)

    def empty(self, shape: Sequence[int], dtype: str) -> Any:
        """Allocate an array that is aligned, since JAX would copy any other."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        raw = np.empty(size + ALIGNMENT, np.uint8)
        return np.ndarray(shape, dtype, raw, -raw.ctypes.data % ALIGNMENT)

    def finish(self, array: Any) -> Any:
        jax = sys.modules["jax"]
        with jax.enable_x64(True) if array.real.itemsize == 8 else nullcontext():  # JAX would narrow it otherwise
            return jax.device_put(array, may_alias=True)


class TensorFlowKind(NumPyKind):
    def dense(self, array: Any, name: str) -> Any:
        if sys.modules["tensorflow"].is_symbolic_tensor(array):
            raise InputError(f"input {name!r} is being traced by TensorFlow: a program cannot run in a tf.function")
        return super().dense(array, name)

    def finish(self, array: Any) -> Any:
        return sys.modules["tensorflow"].convert_to_tensor(array)


class TorchKind(NumPyKind):
    device: Any = "cpu"

    def holds(self, array: Any) -> bool:
        return bool(array.is_cpu)

    def dtype(self, array: Any) -> str:
        return str(array.dtype)[len("torch.") :]

    def shape(self, array: Any, name: str) -> tuple[int, ...]:
        if array.is_nested or sys.modules["torch"].nn.parameter.is_lazy(array):
            require_readable(array, name)  # the tensor has no shape, and this raises the error that says why
        return tuple(array.shape)

    def dense(self, array: Any, name: str) -> Any:
        if not self.holds(array):
            raise InputError(f"input {name!r} must be a dense tensor on the CPU, not one on {array.device}")
        return dense_tensor(array, name)

    def address(self, array: Any) -> int:
        return address_of(array)

    def span(self, array: Any) -> tuple[int, int]:
        start = array.data_ptr()
        if array.is_contiguous():  # as every empty one is
            return start, start + array.nbytes
        return start, start + reach(array) * array.element_size()

    def empty(self, shape: Sequence[int], dtype: str) -> Any:
        torch = sys.modules["torch"]
        if not hasattr(torch, dtype):
            raise InputError(f"a result is {dtype}, which PyTorch lacks: pass NumPy arrays")
        return torch.empty(shape, dtype=getattr(torch, dtype), device=self.device)

    def is_writable(self, array: Any) -> bool:
        if array._is_zerotensor():
            return False
        return array.is_contiguous() or all(stride or size < 2 for size, stride in zip(array.shape, array.stride()))

    def update(self, array: Any, value: Any) -> None:
        array.detach().copy_(value)


NUMPY, JAX, TENSORFLOW, TORCH = NumPyKind(), JaxKind(), TensorFlowKind(), TorchKind()


def default_kind() -> NumPyKind:
    """The kind of array for the results of a program that has no inputs."""
    return TORCH if "torch" in sys.modules else NUMPY


def kind_of(value: Any) -> NumPyKind | None:
    if isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ())):
        return TORCH
    if isinstance(value, np.ndarray | np.generic):
        return NUMPY
    if isinstance(value, tuple(getattr(sys.modules.get("tensorflow"), name, ()) for name in ("Tensor", "Variable"))):
        return TENSORFLOW
    return JAX if isinstance(value, getattr(sys.modules.get("jax"), "Array", ())) else None
