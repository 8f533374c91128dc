"""The `_foreach` operators, which optimizers and gradient clipping use, as one operator for each tensor of a list."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_NAMESAKES = """
    abs acos add asin atan ceil clamp_max clamp_min cos cosh div erf erfc exp expm1 floor frac lerp log log10 log1p log2
    mul neg pow reciprocal round rsqrt sigmoid sign sin sinh sqrt sub tan tanh trunc
"""
_FOR_ONE: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in _NAMESAKES.split()},
    "addcdiv": lambda x, a, b, value=1: torch.addcdiv(x, a, b, value=value),
    "addcmul": lambda x, a, b, value=1: torch.addcmul(x, a, b, value=value),
    "copy": torch.ops.aten.copy.default,
    "maximum": torch.clamp_min,  # which takes a number too
    "minimum": torch.clamp_max,
    "norm": lambda x, order=2, dtype=None: torch.linalg.vector_norm(x, order, dtype=dtype),
    "zero": torch.zeros_like,
}
# These read their numbers from a tensor of one for each item.
_LEFT_ALONE = (torch.ops.aten._foreach_addcdiv.Tensor, torch.ops.aten._foreach_addcmul.Tensor)


def _for_each(function: Callable[..., Tensor]) -> Callable[..., list[Tensor]]:
    def apply(*args: Any, **kwargs: Any) -> list[Tensor]:
        columns = (arg if isinstance(arg, list | tuple) else itertools.repeat(arg) for arg in args)
        return [function(*row, **kwargs) for row in zip(*columns)]

    return apply


def foreach_decompositions() -> dict[Any, Callable[..., Any]]:
    table = {}
    for name, function in _FOR_ONE.items():
        packet = getattr(torch.ops.aten, f"_foreach_{name}")
        for operator in (getattr(packet, overload) for overload in packet.overloads()):
            if not operator._schema.is_mutable and operator not in _LEFT_ALONE:
                table[operator] = _for_each(function)
    return table
