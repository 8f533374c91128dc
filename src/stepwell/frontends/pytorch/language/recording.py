"""Record which functions of PyTorch one eager run calls, on which tensors and constants.

That takes a small fraction of the time of tracing. It shows which layers are equal, and whether a model is still the
one that an earlier trace was made of.
"""

import enum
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


def plain_text(value: Any) -> str | None:
    """All of a number, a string, a named constant or a collection of those, as text. None for anything else."""
    if isinstance(value, (*PLAIN, enum.Enum, torch.dtype)):
        return repr(value)
    if not isinstance(value, tuple | list | dict | set | frozenset):
        return None
    items = list(map(plain_text, value.items() if isinstance(value, dict) else value))
    texts = [item for item in items if item is not None]
    return repr(sorted(texts) if isinstance(value, set | frozenset) else texts) if len(texts) == len(items) else None


def settings_of(module: torch.nn.Module, without: str = "") -> str:
    """What may steer a module at other sizes: the classes and plain attributes of its parts and what those hold."""
    parts = list(module.modules())
    # The settings for `generate` steer no step, and hold a hash that differs in each process.
    held = (value for part in parts for name, value in vars(part).items() if name != "generation_config")
    others = {
        id(each): each
        for each in held
        if hasattr(each, "__dict__") and not callable(each) and not torch.is_tensor(each)
    }
    return repr(
        [
            (type(each), [(name, plain_text(value)) for name, value in vars(each).items() if name != without])
            for each in (*parts, *others.values())
        ]
    )
