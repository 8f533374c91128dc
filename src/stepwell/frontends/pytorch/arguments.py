"""Match example inputs to a model's parameters."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from stepwell.errors import InputError, UnsupportedError
from stepwell.frontends.model import fitting_arguments
from stepwell.runtime.structure import Constant, Part, describe, pytree_children


@dataclass(frozen=True)
class Examples:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    names: list[str]  # of `args`, and then of `kwargs`
    signature: inspect.Signature


def bind_examples(forward: Any, given: Any) -> Examples:
    if isinstance(given, torch.Tensor | np.ndarray):
        given = (given,)
    if not isinstance(given, tuple | list | Mapping):
        raise InputError(f"example_inputs must be a tuple or a mapping by name, not {type(given).__name__}")
    signature = inspect.signature(forward)
    args, kwargs = fitting_arguments(signature, given)
    kwargs = {name: kwargs[name] for name in (*signature.parameters, *kwargs) if name in kwargs}

    def as_tensor(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            if value.dtype.name == "bfloat16":
                return torch.empty(value.shape, dtype=torch.bfloat16)
            if value.dtype.kind not in "biufc":
                raise UnsupportedError(
                    f"an example input is an array of {value.dtype}; only numbers and booleans are supported"
                )
            return torch.from_numpy(np.array(value, value.dtype.newbyteorder("="), order="C"))
        # Tracing would take a tensor that is given twice, or two that overlap, for one input.
        return torch.empty_like(value) if isinstance(value, torch.Tensor) else value

    args, kwargs = pytree.tree_map(as_tensor, (args, kwargs))
    return Examples(args, kwargs, [*_positional_names(signature, len(args)), *kwargs], signature)


def _widened(size: int, dim: Any) -> int:
    """The size at which to trace one dimension, which is at least 2 if it is declared open.

    `Dim.AUTO` is left alone: it may be a dimension that is broadcast, which only an example of 1 can tell.
    """
    if hasattr(dim, "root"):  # such as `2 * n + 1`
        return max(size, int(dim.fn(2)))
    return max(size, 2) if isinstance(dim, torch.export.Dim) or dim == torch.export.Dim.DYNAMIC else size


def widen_examples(examples: Examples, dynamic_shapes: Any) -> Examples:
    """Give the examples at least 2 elements along each open dimension, since export fixes one that has 0 or 1.

    Only the shapes of examples are used, so their values do not matter.
    """

    def widen(value: Any, spec: Any) -> Any:
        if isinstance(value, torch.Tensor) and isinstance(spec, dict | tuple | list):
            dims = spec if isinstance(spec, dict) else dict(enumerate(spec))
            shape = [_widened(size, dims.get(dim)) for dim, size in enumerate(value.shape)]
            return value if shape == list(value.shape) else value.new_zeros(shape)
        if type(value) is dict and isinstance(spec, dict):
            return {key: widen(item, spec.get(key)) for key, item in value.items()}
        if type(value) in (tuple, list) and isinstance(spec, tuple | list) and len(spec) == len(value):
            return type(value)(map(widen, value, spec))
        if isinstance(spec, list):  # for an object that PyTorch can take apart
            parts, structure = pytree.tree_flatten(value, is_leaf=lambda part: part is not value)
            if len(parts) == len(spec) and not structure.is_leaf():
                return pytree.tree_unflatten(map(widen, parts, spec), structure)
        return value

    # Export takes all of `*args` for one argument.
    positional = examples.signature.bind_partial(*examples.args)
    given = {**positional.arguments, **examples.kwargs}
    specs = [dynamic_shapes.get(name) for name in given] if isinstance(dynamic_shapes, dict) else dynamic_shapes
    given = dict(zip(given, widen(list(given.values()), specs)))
    positional.arguments = {name: given[name] for name in positional.arguments}
    return replace(examples, args=positional.args, kwargs={name: given[name] for name in examples.kwargs})


def _positional_names(signature: inspect.Signature, count: int) -> list[str]:
    names = []
    for name, parameter in signature.parameters.items():
        names += (
            [f"{name}_{number}" for number in range(count)] if parameter.kind is parameter.VAR_POSITIONAL else [name]
        )
    return names[:count]


def children(value: Any) -> Sequence[tuple[Any, Any]] | None:
    """The keys and the values of a pytree's parts. A class may be registered with no keys, as diffusers' are."""
    kind = pytree.SUPPORTED_NODES.get(type(value))
    if not kind or kind.flatten_with_keys_fn:
        return pytree_children(pytree.tree_flatten_with_path)(value)
    parts, _ = kind.flatten_fn(value)
    named = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
    names = [name for name, item in named.items() if any(item is part for part in parts)]
    are_in_order = len(names) == len(parts) and all(named[name] is part for name, part in zip(names, parts))
    return list(zip(names if are_in_order else range(len(parts)), parts))


def describe_parameters(names: list[str], values: list[Any]) -> tuple[dict[str, Part], list[str]]:
    """The structure of each argument, and a name for each tensor in them."""
    tensor_names: list[str] = []

    def leaf(value: Any, path: tuple[Any, ...]) -> Part:
        if not isinstance(value, torch.Tensor):
            return Constant(value)
        tensor_names.append(".".join(map(str, path)))
        return len(tensor_names) - 1

    return {name: describe(value, children, leaf, (name,)) for name, value in zip(names, values)}, tensor_names
