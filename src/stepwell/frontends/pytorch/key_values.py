"""Make the key-value caches of transformers into named tensors that the caller owns, by teaching PyTorch their parts.

A cache is `layers`, each with `keys` and `values`, or two such caches. What else it holds is compiled in.
"""

import copy
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import _pytree as pytree

from stepwell.frontends.pytorch.arguments import Examples

_MODULE = "transformers.cache_utils"
# Other layers keep a count in Python, which would be compiled in. They stay unknown to PyTorch, and so are refused.
_PARTS = {
    "DynamicCache": ("layers",),
    "StaticCache": ("layers",),
    "EncoderDecoderCache": ("self_attention_cache", "cross_attention_cache"),
    "DynamicLayer": ("keys", "values"),
    "StaticLayer": ("keys", "values", "cumulative_length"),
}


@dataclass(frozen=True, eq=False)
class _Shell:
    """A cache or one of its layers without its tensors and sub-caches, whose attributes are listed in `names`."""

    rest: Any
    names: tuple[str, ...]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Shell) and type(self.rest) is type(other.rest)

    def __hash__(self) -> int:
        return hash(type(self.rest))


def register() -> None:
    """Register the cache classes as pytrees, if transformers is loaded. Any registered already is left alone."""
    for name in _PARTS:
        kind = getattr(sys.modules.get(_MODULE), name, None)
        if kind and kind not in pytree.SUPPORTED_NODES:
            pytree.register_pytree_node(kind, _flatten, _unflatten, flatten_with_keys_fn=_flatten_with_keys)


def _flatten(value: Any) -> tuple[list[Any], _Shell]:
    names, rest = _PARTS[type(value).__name__], copy.copy(value)
    for name in names:
        vars(rest).pop(name, None)
    return [getattr(value, name) for name in names], _Shell(rest, names)


def _flatten_with_keys(value: Any) -> tuple[list[tuple[Any, Any]], _Shell]:
    parts, shell = _flatten(value)
    return [(pytree.GetAttrKey(name), part) for name, part in zip(shell.names, parts)], shell


def _unflatten(parts: Any, shell: _Shell) -> Any:
    value = copy.copy(shell.rest)
    vars(value).update({name: dict(item) for name, item in vars(value).items() if isinstance(item, dict)})
    vars(value).update(zip(shell.names, parts))
    return value


def in_static_cache(structure: Any) -> list[bool]:
    """For each leaf of a pytree's structure, whether it belongs to a layer of a static cache."""
    is_layer = structure.type is getattr(sys.modules.get(_MODULE), "StaticLayer", object())
    if is_layer or structure.is_leaf():
        return [is_layer] * int(structure.num_leaves)
    return [flag for child in structure.children() for flag in in_static_cache(child)]


def spread_shapes(examples: Examples, dynamic_shapes: Any) -> Any:
    """Let one `{dimension: Dim}` stand for all the keys and values of a cache."""

    def spread(value: Any, spec: Any) -> Any:
        return walk(value, spec) if type(value).__module__ == _MODULE and not isinstance(spec, list | tuple) else spec

    def walk(value: Any, spec: Any) -> Any:
        if type(value).__name__ in _PARTS or isinstance(value, list):
            return [walk(part, spec) for part in (value if isinstance(value, list) else _flatten(value)[0])]
        return spec if isinstance(value, torch.Tensor) and value.ndim else None

    given = dict(zip(examples.names, (*examples.args, *examples.kwargs.values())))
    if isinstance(dynamic_shapes, Mapping):
        return {name: spread(given.get(name), spec) for name, spec in dynamic_shapes.items()}
    if isinstance(dynamic_shapes, tuple | list) and len(dynamic_shapes) == len(given):
        return tuple(map(spread, given.values(), dynamic_shapes))
    return dynamic_shapes
