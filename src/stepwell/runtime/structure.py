"""How arguments and results are nested, in terms that need no framework."""

from __future__ import annotations

import collections
import functools
import keyword
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from stepwell.errors import InputError
from stepwell.runtime.formula import Formula, evaluate


@dataclass(frozen=True)
class Printed:
    """Stands for a constant that a file cannot hold, such as a function."""

    text: str

    def __repr__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Constant:
    """An argument or a result that is not a tensor, and was compiled in."""

    value: Any

    def require(self, given: Any, name: str) -> None:
        fits = type(given) is type(self.value) or isinstance(self.value, Printed)
        if not fits or repr(given) != repr(self.value):  # by text, for NaN and -0.0
            raise InputError(f"input {name!r} was compiled in as {self.value!r}, not {given!r}: compile again for that")


@dataclass(frozen=True)
class Number:
    """A result that follows from the sizes."""

    formula: Formula


@dataclass(frozen=True)
class Nested:
    kind: str  # "tuple", "list", "dict", or "fields" for a named tuple or an object
    children: dict[Any, Part]


@dataclass(frozen=True)
class Tree:
    """An argument that its framework takes apart."""

    plain: Part  # what a saved program takes in its place
    arrays: Callable[[Any], Sequence[Any]] = field(repr=False)  # checks a value, and gives its tensors in order


Part: TypeAlias = "int | Constant | Number | Nested | Tree"  # an integer is the number of a tensor
Children: TypeAlias = Callable[[Any], Sequence[tuple[Any, Any]] | None]  # keys and values; None for a leaf


def describe(value: Any, children: Children, leaf: Callable[[Any, tuple[Any, ...]], Part], path: Any = ()) -> Part:
    """Describe how a value is nested. `leaf` is called on each leaf in order, with the keys that lead to it."""
    items = children(value)
    if items is None:
        return leaf(value, path)
    keys = getattr(value, "_fields", None) or [key for key, _ in items]
    if isinstance(value, Mapping):
        kind = "dict"
    else:
        kind = "list" if isinstance(value, list) else "fields" if keys and isinstance(keys[0], str) else "tuple"
    return Nested(kind, {key: describe(item, children, leaf, (*path, key)) for key, (_, item) in zip(keys, items)})


def pytree_children(flatten_with_path: Callable[..., Any]) -> Children:
    """Make a `Children` function from PyTorch's or JAX's `flatten_with_path`."""

    def children(value: Any) -> list[tuple[Any, Any]] | None:
        items = flatten_with_path(value, is_leaf=lambda child: child is not value)[0]
        if value is None or (items and not items[0][0]):
            return None
        return [(next(getattr(key, n) for n in ("key", "name", "idx") if hasattr(key, n)), v) for (key,), v in items]

    return children


def tensors_in(part: Part) -> list[int]:
    if isinstance(part, Nested):
        return [number for child in part.children.values() for number in tensors_in(child)]
    return tensors_in(part.plain) if isinstance(part, Tree) else [part] if isinstance(part, int) else []


def collect(part: Part, value: Any, name: str, tensors: list[Any]) -> None:
    """Check an argument, and put its tensors in their places."""
    if isinstance(part, int):
        tensors[part] = value
    elif isinstance(part, Constant):
        part.require(value, name)
    elif isinstance(part, Tree):
        for number, array in zip(tensors_in(part), part.arrays(value)):
            tensors[number] = array
    elif isinstance(part, Nested):
        for (key, child), item in zip(part.children.items(), _items(part, value, name)):
            collect(child, item, f"{name}.{key}", tensors)


def _items(part: Nested, value: Any, name: str) -> Sequence[Any]:
    keys, is_named = part.children.keys(), part.kind in ("dict", "fields")
    if isinstance(value, Mapping) or (is_named and hasattr(value, "_asdict")):
        items = value if isinstance(value, Mapping) else value._asdict()
        if keys == set(items):
            return [items[key] for key in keys]
    elif isinstance(value, tuple | list):
        if part.kind != "dict" and len(value) == len(keys):
            return value
    elif part.kind == "fields" and all(hasattr(value, key) for key in keys):
        return [getattr(value, key) for key in keys]
    raise InputError(f"input {name!r} must hold exactly the items {list(keys)}, as the example did")


def assemble(part: Part, tensors: Sequence[Any], sizes: Sequence[int]) -> Any:
    """Build a nested result from its tensors and sizes.

    Whatever has names becomes a named tuple, if a named tuple can have those names.
    """
    if isinstance(part, int):
        return tensors[part]
    if isinstance(part, Number):
        return evaluate(part.formula, sizes)
    if isinstance(part, Constant):
        return part.value
    assert isinstance(part, Nested)
    values = [assemble(child, tensors, sizes) for child in part.children.values()]
    if part.kind in ("tuple", "list"):
        return tuple(values) if part.kind == "tuple" else values
    return _named(tuple(part.children), values)


def _named(keys: tuple[Any, ...], values: Sequence[Any]) -> Any:
    kind = _named_tuple(keys)
    return kind(*values) if kind else dict(zip(keys, values))


@functools.cache
def _named_tuple(keys: tuple[Any, ...]) -> Any:
    if not all(isinstance(k, str) and k.isidentifier() and k[0] != "_" and not keyword.iskeyword(k) for k in keys):
        return None

    class Result(collections.namedtuple("Result", keys)):  # type: ignore[misc]
        __slots__ = ()

        def __getitem__(self, key: Any) -> Any:
            return self._asdict()[key] if isinstance(key, str) else super().__getitem__(key)

        def __reduce__(self) -> Any:
            return _named, (keys, tuple(self))

    return Result
