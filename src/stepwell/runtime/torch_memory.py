"""Find the memory that holds a PyTorch tensor's values. For many kinds, `data_ptr()` does not point at them."""

import sys
from typing import Any

from stepwell.errors import InputError


def dense_tensor(tensor: Any, name: str, order: tuple[int, ...] | None = None, role: str = "input") -> Any:
    """Return a contiguous tensor whose memory holds the values of `tensor`, with its dimensions in the given order.

    It is a copy only where it has to be. An `InputError` names a tensor whose values cannot be read.
    """
    torch = sys.modules["torch"]
    try:  # every call of a program comes this way, so the usual tensor is settled with few questions
        if type(tensor) is torch.Tensor or type(tensor) is torch.nn.Parameter:
            view = tensor if order is None else tensor.permute(order)
            if view.is_contiguous() and not view.is_neg() and not view.is_conj():
                storage = tensor.untyped_storage()
                if (start := storage.data_ptr()) and view.data_ptr() + view.nbytes <= start + storage.nbytes():
                    return view
    except RuntimeError:
        pass
    require_readable(tensor, name, role)
    if tensor._is_zerotensor():
        tensor = torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    # Only the subclass knows what its memory means.
    elif type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor.detach())
    return (tensor if order is None else tensor.permute(order)).resolve_conj().resolve_neg().contiguous()


def require_readable(tensor: Any, name: str, role: str = "input") -> None:
    """Raise an `InputError` for a tensor that has no values to read, or that does not hold them as a dense array."""
    if reason := _why_unreadable(tensor):
        raise InputError(f"{role} {name!r} {reason}")


def _why_unreadable(tensor: Any) -> str | None:
    """Complete a sentence that says why a tensor's values cannot be read, or return None if they can."""
    torch = sys.modules["torch"]
    if torch.nn.parameter.is_lazy(tensor):
        return "belongs to a lazy module, and is not initialized yet"
    if tensor.layout is not torch.strided or tensor.is_nested:
        layout, device = "nested" if tensor.is_nested else tensor.layout, "CPU" if tensor.is_cpu else "GPU"
        return f"must be a dense tensor on the {device}, not a {layout} one"
    if tensor._is_zerotensor() or not tensor.numel():
        return None
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor) or torch._C._functorch.is_legacy_batchedtensor(tensor):
        return (
            "is being transformed by PyTorch, and has no memory of its own: "
            "compiled code cannot run under vmap, functionalize or torch.func's derivatives"
        )
    try:
        storage = tensor.untyped_storage()
        has_memory = storage.device.type != "meta" and (storage.data_ptr() or not storage.nbytes())
    except RuntimeError:
        has_memory = False
    if not has_memory:
        return f"is a {type(tensor).__name__} on device {tensor.device} with no memory of its own"
    if (needed := (tensor.storage_offset() + reach(tensor)) * tensor.element_size()) > storage.nbytes():
        return f"needs {needed} bytes of memory, but its storage has been resized to {storage.nbytes()}"
    return None


def reach(tensor: Any) -> int:
    """Return how many elements' room there is from the first element of a tensor to its last, which must exist."""
    return int(1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride())))


def address_of(tensor: Any) -> int:
    """Return the address of a result that was just allocated, or of a dense input.

    While PyTorch traces, the tensors that it makes have no memory, even in a call whose inputs are real.
    """
    try:
        address: int = tensor.data_ptr()
    except RuntimeError:
        address = 0
    if not address and tensor.numel():
        raise InputError("compiled code cannot run while PyTorch is tracing, as under FakeTensorMode or torch.func")
    return address
