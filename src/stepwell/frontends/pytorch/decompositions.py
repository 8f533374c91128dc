"""Which operators PyTorch rewrites into simpler ones while it traces: all that have no lowering of their own."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions

from stepwell.errors import InputError
from stepwell.frontends.pytorch.dropout import dropout
from stepwell.frontends.pytorch.foreach import foreach_decompositions
from stepwell.frontends.pytorch.rewrites.registry import LIBRARY_REWRITES, REWRITES
from stepwell.frontends.pytorch.support import has_lowering

Table = dict[Any, Callable[..., Any]]

# PyTorch has decompositions for these, but leaves them out of its core set.
_BEYOND_CORE = """
    addmv arange dist narrow_copy permute_copy tril_indices triu_indices view_copy
    _batch_norm_no_update _batch_norm_with_update_functional _native_batch_norm_legit
    _native_batch_norm_legit_functional batch_norm_backward native_batch_norm_backward
    embedding_dense_backward native_group_norm_backward native_layer_norm_backward
    reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d replication_pad3d
    upsample_bicubic2d upsample_bilinear2d upsample_nearest1d upsample_nearest2d upsample_nearest3d
"""
# Their decompositions drop `pin_memory`, or fail on it.
_NEVER_PINNING = ("eye", "linspace", "logspace")


def _unless_pinned(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a decomposition, so that it leaves its operator to PyTorch when pinned memory is asked for."""
    return lambda *args, **kwargs: NotImplemented if kwargs.get("pin_memory") else function(*args, **kwargs)


@functools.cache
def _built_in() -> Table:
    if torch.version.hip:  # only this module teaches tracing that MIOpen's batch norm is the usual one
        importlib.import_module("torch._inductor.decomposition")
    beyond = get_decompositions([getattr(torch.ops.aten, name) for name in _BEYOND_CORE.split()])
    table = {**core_aten_decompositions(), **beyond, **REWRITES, torch.ops.aten.native_dropout.default: dropout}
    table |= foreach_decompositions()
    never_pinning = get_decompositions([getattr(torch.ops.aten, name) for name in _NEVER_PINNING])
    table |= {operator: _unless_pinned(table[operator]) for operator in never_pinning if operator in table}
    return {operator: function for operator, function in table.items() if not has_lowering(operator)}


def decomposition_table(extra: Mapping[Any, Callable[..., Any]] | None) -> Table:
    """The built-in table, with the user's additions."""
    table = dict(_built_in())
    for name, function in LIBRARY_REWRITES.items():
        with contextlib.suppress(AttributeError):
            table[functools.reduce(getattr, name.split("."), torch.ops)] = function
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
