"""The table of rewrites, and the helpers that they share."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

aten = torch.ops.aten
Rewrite = TypeVar("Rewrite", bound=Callable[..., Any])
REWRITES: dict[Any, Callable[..., Any]] = {}
LIBRARY_REWRITES: dict[str, Callable[..., Any]] = {}  # by name, such as "torchao.dequantize_affine.default"
_SHAPE_RULES = torch.library.Library("aten", "IMPL")


def rewrites(*operators: Any) -> Callable[[Rewrite], Rewrite]:
    def register(function: Rewrite) -> Rewrite:
        REWRITES.update(dict.fromkeys(operators, function))
        return function

    return register


def rewrites_with_shapes(operator: Any) -> Callable[[Rewrite], Rewrite]:
    """Register a rewrite that also gives the shapes of a GPU operator's results, where PyTorch has no rule for them.

    Without a rule it traces an operator by running its kernel, and so only at fixed sizes.
    """

    def register(function: Rewrite) -> Rewrite:
        if not torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), "Meta"):
            _SHAPE_RULES.impl(operator, function, "Meta")
        return rewrites(operator)(function)

    return register


def rewrites_if_defined(name: str) -> Callable[[Rewrite], Rewrite]:
    """Register the rewrite of an operator that only some libraries, or some versions of PyTorch, define."""

    def register(function: Rewrite) -> Rewrite:
        LIBRARY_REWRITES[name] = function
        return function

    return register


def widened(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compute on 16-bit floats in f32, and round the results once, to the type of the first argument."""

    @functools.wraps(function)
    def call(first: Tensor, *rest: Any, **named: Any) -> Any:
        if first.dtype not in (torch.float16, torch.bfloat16):
            return function(first, *rest, **named)
        args, kwargs = _converted(((first, *rest), named), first.dtype, torch.float32)
        return _converted(function(*args, **kwargs), torch.float32, first.dtype)

    return call


def _converted(tree: Any, old: torch.dtype, new: torch.dtype) -> Any:
    return pytree.tree_map_only(Tensor, lambda x: x.to(new) if x.dtype == old else x, tree)


def like(model: Tensor, values: Tensor) -> Tensor:
    """Copy values into the layout and type of `model`, since views that were traced after an operator rely on those."""
    return aten.copy(torch.empty_like(model), values)  # type: ignore[no-any-return]


def counting(count: int | torch.SymInt, beside: Tensor) -> Tensor:
    return torch.arange(count, device=beside.device)


def require(condition: Tensor, message: str) -> None:
    """Fail the call with a `RuntimeError` unless a condition holds everywhere."""
    aten._assert_async.msg(condition.all(), message)
