"""Record which functions of PyTorch one eager run calls, on which tensors and constants.

That takes a small fraction of the time of tracing. It shows which layers are equal, and whether a model is still the
one that an earlier trace was made of.
"""

import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from stepwell.frontends.pytorch import nodes

PLAIN = (type(None), bool, int, float, str)


class Call(NamedTuple):
    text: str  # the function, its constants, and the type and the shape of each tensor
    read: tuple[int, ...]  # the numbers of the tensors among its arguments
    made: tuple[int, ...]  # and among its results


class Recording(TorchFunctionMode):
    """Numbers each tensor as it first appears. `origins` says where each comes from that no call made."""

    def __init__(self, named: Mapping[str, Tensor]) -> None:
        """A tensor from outside that is not `named` is described by its values."""
        super().__init__()
        self.calls: list[Call] = []
        self.origins: dict[int, str] = {}
        self._names = {id(tensor): name for name, tensor in named.items()}
        self._numbers, self._count = WeakIdKeyDictionary(), 0

    def number_of(self, tensor: Tensor, is_new: bool = False) -> int:
        if (number := self._numbers.get(tensor)) is None:
            number = self._numbers[tensor] = self._count
            self._count += 1
            if not is_new:
                self.origins[number] = self._names.get(id(tensor)) or digest_of(tensor)
        return int(number)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        read: list[int] = []
        made: list[int] = []
        arguments = self._describe((args, kwargs), read, is_new=False)
        result = func(*args, **kwargs or {})
        name = getattr(getattr(func, "__self__", None), "__name__", ""), getattr(func, "__qualname__", str(func))
        self.calls.append(Call(f"{name}{arguments}{self._describe(result, made, True)}", tuple(read), tuple(made)))
        return result

    def _describe(self, value: Any, numbers: list[int], is_new: bool) -> str:
        if isinstance(value, Tensor):
            numbers.append(self.number_of(value, is_new))
            return f"{value.dtype}{tuple(value.shape)}"
        if isinstance(value, slice | dict):
            value = list(value.items()) if isinstance(value, dict) else ("slice", value.start, value.stop, value.step)
        if isinstance(value, tuple | list):
            return f"({','.join([self._describe(item, numbers, is_new) for item in value])})"
        return digest_of(torch.as_tensor(value)) if hasattr(value, "__array__") else repr(value)


def digest_of(tensor: Tensor) -> str:
    with torch._C.DisableTorchFunction():
        return f"{tensor.dtype}{tensor.shape} {hashlib.sha256(nodes.as_bytes(tensor, 'a constant').data).hexdigest()}"


def is_plain(value: Any) -> bool:
    """Whether a value is a number, a string, or lists and dictionaries of those, so that its `repr` says all of it."""
    if isinstance(value, dict):
        return all(map(is_plain, value.items()))
    return all(map(is_plain, value)) if isinstance(value, tuple | list) else isinstance(value, PLAIN)


def settings_of(module: torch.nn.Module, without: str = "") -> str:
    """The classes and the plain attributes of a module and all in it, which may steer what it does at other sizes."""
    return repr(
        [
            (type(part), [item for item in vars(part).items() if item[0] != without and is_plain(item[1])])
            for part in module.modules()
        ]
    )
