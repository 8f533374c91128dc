"""Make PyTorch believe that it has one NVIDIA GPU, in a process of its own.

Fake CUDA tensors alone show too little. PyTorch asks the device which attention kernel to take and whether cuDNN may
choose a layout, and it runs no backward pass without one. `runtime.c` answers those questions. Its device memory is
the host's, so CUDA tensors hold real values, and what PyTorch computes on them by itself is done by its CPU kernels.
"""

import functools
import importlib.util
import os
import subprocess
import tempfile
import warnings
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import torch
from torch.utils import _pytree as pytree

# These launch no kernel, but make tensors or change their storage. Views launch none either.
_OF_MEMORY = "empty empty_strided _efficientzerotensor record_stream resize_ set_ is_set_to".split()
# These are registered once for all devices, and choose a kernel themselves.
_CHOOSING_BY_DEVICE = ("aten::copy_", "aten::convolution", "aten::convolution_backward")


def _headers():
    """The folders of CUDA's headers. Those that come with PyTorch lack a few, which Triton has."""
    found = (importlib.util.find_spec(name) for name in ("nvidia", "triton"))
    packages = [Path(folder) for spec in found if spec for folder in spec.submodule_search_locations]
    return [header.parent for package in packages for header in package.glob("**/include/cuda_runtime_api.h")]


def missing():
    """What this machine lacks to pretend, or None."""
    return None if torch.version.cuda and _headers() else "a build of PyTorch for CUDA, with Triton"


@contextmanager
def in_new_processes(capability=80, compiler=("cc",)):
    """Processes that start while this is entered see a GPU of that compute capability. Each must call `install`."""
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("runtime.c"), Path(folder, "libcuda.so.1")
        flags = ["-shared", "-fPIC", f"-Wl,-soname,{library.name}", *(f"-I{folder}" for folder in _headers())]
        subprocess.run([*compiler, *flags, source, "-o", library], check=True)
        with patch.dict(os.environ, LD_PRELOAD=str(library), FAKE_CUDA_CAPABILITY=str(capability)):
            yield


def _on_host(value):
    """A CUDA tensor as a CPU tensor with the same memory, or the GPU as the CPU."""
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if not (isinstance(value, torch.Tensor) and value.is_cuda):
        return value
    if not value.numel():  # an `out` that may be resized
        return torch.empty(value.shape, dtype=value.dtype, device="cpu")
    storage = value.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), torch.device("cpu"), storage.nbytes())
    alias = torch.empty(0, dtype=value.dtype, device="cpu")
    alias.set_(storage, value.storage_offset(), value.shape, value.stride())
    torch._C._set_conj(alias, value.is_conj())
    torch._C._set_neg(alias, value.is_neg())
    return alias


def _on_device(tensor):
    result = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cuda")
    _on_host(result).copy_(tensor)
    return result


def _run_on_host(operator, *args, **kwargs):
    given, structure = pytree.tree_flatten((args, kwargs))
    aliases = list(map(_on_host, given))
    args, kwargs = pytree.tree_unflatten(aliases, structure)
    # PyTorch hands a number that it had wrapped in a tensor back as a number, which another overload takes.
    if any(str(a.type) == "Tensor" and not torch.is_tensor(x) for a, x in zip(operator._schema.arguments, args)):
        operator = operator.overloadpacket
    originals = {id(alias): value for alias, value in zip(aliases, given)}

    def returned(result):
        if (original := originals.get(id(result))) is None:
            return _on_device(result)
        if original.shape != result.shape:  # an empty `out` was resized
            _on_host(original.resize_(result.shape)).copy_(result)
        return original

    return pytree.tree_map_only(torch.Tensor, returned, operator(*args, **kwargs))


@functools.cache
def install():
    """Replace PyTorch's CUDA kernels by its CPU kernels, for as long as this process lives."""
    library, run = torch.library.Library("aten", "IMPL"), torch.compiler.disable(_run_on_host)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that kernels are replaced
        for name in {*torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"), *_CHOOSING_BY_DEVICE}:
            namespace, _, full_name = name.partition("::")
            packet, _, overload = full_name.partition(".")
            if namespace == "aten" and packet not in _OF_MEMORY:
                operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
                if not operator.is_view:
                    library.impl(operator, functools.partial(run, operator), "CUDA")
    # This only moves a recurrent layer's weights into one buffer, and asks cuDNN itself for the layout.
    torch.nn.RNNBase.flatten_parameters = lambda self: None
    return library
