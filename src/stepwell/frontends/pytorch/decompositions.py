"""Which operators PyTorch rewrites into simpler ones while it traces: all that have no lowering of their own."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions

from stepwell.errors import InputError
from stepwell.frontends.pytorch.support import has_lowering

aten = torch.ops.aten
Table = dict[Any, Callable[..., Any]]

# PyTorch has decompositions for these, but leaves them out of its core set.
_BEYOND_CORE = [
    aten._native_batch_norm_legit,
    aten._native_batch_norm_legit_functional,
    aten.arange,
    aten.split_with_sizes,
    aten.upsample_bicubic2d,
    aten.upsample_bilinear2d,
    aten.upsample_nearest1d,
    aten.upsample_nearest2d,
    aten.upsample_nearest3d,
    aten.reflection_pad1d,
    aten.reflection_pad2d,
    aten.reflection_pad3d,
    aten.replication_pad1d,
    aten.replication_pad2d,
    aten.replication_pad3d,
]


@functools.cache
def _built_in() -> Table:
    table = {**core_aten_decompositions(), **get_decompositions(_BEYOND_CORE)}
    return {operator: function for operator, function in table.items() if not has_lowering(operator)}


def decomposition_table(extra: Mapping[Any, Callable[..., Any]] | None) -> Table:
    """The built-in table, with the user's additions."""
    table = dict(_built_in())
    for key, function in (extra or {}).items():
        key = getattr(key, "_opoverload", key)  # what `torch.library.custom_op` returns
        if not isinstance(key, torch._ops.OpOverload | torch._ops.OpOverloadPacket) or not callable(function):
            raise InputError(
                f"option 'decompositions' maps PyTorch operators to functions, not {key!r} to {function!r}"
            )
        overloads = (
            [key] if isinstance(key, torch._ops.OpOverload) else [getattr(key, name) for name in key.overloads()]
        )
        table.update(dict.fromkeys(overloads, function))
    return table
