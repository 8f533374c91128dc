"""The elements of a model's tensors, from the model itself or from the files beside it."""

import math
import mmap
import os
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto

from stepwell.errors import InputError
from stepwell.frontends.onnx.structure import parts_of
from stepwell.runtime.arrays import Bytes
from stepwell.runtime.files import open_source
from stepwell.to_linalg.builder import dtypes
from stepwell.to_linalg.onnx.lowering import DTYPES


def external_files(model: onnx.ModelProto, path: Path | None) -> tuple[Path, ...]:
    """The files beside a model's own that hold any of its tensors, even those of a function that is never called."""
    if not path:
        return ()
    tensors = (part for owner in (model.graph, *model.functions) for part in parts_of(owner))
    entries = (entry for tensor in tensors if isinstance(tensor, TensorProto) for entry in tensor.external_data)
    return tuple({path.parent / entry.value for entry in entries if entry.key == "location"})


class Tensors:
    def __init__(self, path: Path | None) -> None:
        """`path` is the model's file, if it has one."""
        self._path = path
        self._files: dict[str, Bytes] = {}

    def read(self, tensor: TensorProto, what: str) -> Bytes:
        """A tensor's bytes, with the elements of a small type one to a byte. External data is mapped, not copied."""
        if min(tensor.dims, default=0) < 0:
            raise InputError(f"{what} has the shape {list(tensor.dims)}")
        width = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
        size, is_small = math.prod(tensor.dims) * width, DTYPES[tensor.data_type] in dtypes.SMALL
        misfit = InputError(f"the data of {what} does not fit its shape, {list(tensor.dims)}")
        if tensor.data_location == TensorProto.EXTERNAL:
            data = self._external(tensor, size, what)
            if is_small:
                tensor = TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=data.tobytes())
        else:
            data = np.frombuffer(tensor.raw_data, np.uint8)
        if is_small or not len(data):
            if size > 4 * 8 * tensor.ByteSize():  # no encoding is that dense
                raise misfit
            try:
                data = (
                    np.ascontiguousarray(onnx.numpy_helper.to_array(tensor)).reshape(-1).view(np.uint8)
                    if size
                    else data
                )
            except (ValueError, TypeError, OverflowError):
                raise misfit from None
        if len(data) != size:
            raise misfit
        return data if data.ctypes.data % width == 0 else data.copy()

    def _external(self, tensor: TensorProto, max_bytes: int, what: str) -> Bytes:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location, offset, length = entries.get("location", ""), entries.get("offset", "0"), entries.get("length", "0")
        if not all(text.isascii() and text.isdigit() and len(text) < 20 for text in (offset, length)):
            raise InputError(f"the external data of {what} has offset {offset!r} and length {length!r}")
        if not max_bytes:
            return np.zeros(0, np.uint8)
        if location not in self._files:
            self._files[location] = self._map(location, what)
        file, start = self._files[location], int(offset)
        if (end := start + (int(length) or 1)) > len(file):
            raise InputError(f"{location} is too short for {what}: it has {len(file)} bytes, and needs {end}")
        return file[start : start + (int(length) or max_bytes)]

    def _map(self, location: str, what: str) -> Bytes:
        if not self._path:
            raise InputError(f"{what} is in the file {location!r}, which was not loaded: give the model's path instead")
        folder = self._path.parent
        outside = InputError(f"the external data of {what}, {location!r}, is not a file in the model's folder")
        if not location or "\0" in location or Path(location).is_absolute() or ".." in Path(location).parts:
            raise outside
        target = Path(os.path.realpath(folder / location))
        # In a cache such as Hugging Face's, the model and its data are both links into one folder of blobs.
        if not target.is_relative_to(folder.resolve()) and target.parent != self._path.resolve().parent:
            raise outside
        if not os.path.isfile(target):
            raise InputError(f"the external data of {what} is missing: there is no file {folder / location}")
        with open_source(folder / location) as file:
            return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
