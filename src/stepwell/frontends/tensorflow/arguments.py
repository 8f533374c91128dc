"""One argument as a nested structure: the tensors among its leaves are inputs, and the rest are compiled in."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import tensorflow as tf

from stepwell.errors import InputError, UnsupportedError
from stepwell.runtime.arrays import kind_of
from stepwell.runtime.structure import Constant, Part, describe
from stepwell.to_linalg.builder import dtypes


def is_tensor(value: Any) -> bool:
    return isinstance(value, tf.TensorSpec) or kind_of(value) is not None


def _paths(name: str, value: Any) -> list[tuple[str, Any]]:
    paths = (".".join(map(str, (name, *path))) for path in tf.__internal__.nest.yield_flat_paths(value))
    return list(zip(paths, tf.nest.flatten(value)))


def _spec(name: str, leaf: Any) -> Any:
    if not is_tensor(leaf):
        if isinstance(leaf, tf.TypeSpec | tf.__internal__.CompositeTensor):
            raise UnsupportedError(f"input {name!r} is a {type(leaf).__name__}; only dense tensors are supported")
        return Constant(leaf)
    dtype = kind.dtype(leaf) if (kind := kind_of(leaf)) else leaf.dtype.name
    if dtype not in dtypes.NAMES.values():
        raise UnsupportedError(f"input {name!r} has dtype {dtype}, which is not supported")
    shape = tf.TensorShape(leaf.shape)
    if not shape.is_fully_defined():
        raise InputError(
            f"input {name!r} has the open shape {shape}, and TensorFlow gives StableHLO only for fixed ones: "
            "pass example_inputs, as arrays or as tf.TensorSpecs of the sizes to compile for"
        )
    return tf.TensorSpec(shape, dtype)


def _children(value: Any) -> list[tuple[Any, Any]] | None:
    """The keys and the items of a nested value, in the order of `tf.nest.flatten`, or None for a leaf."""
    if not tf.nest.is_nested(value):
        return None
    if isinstance(value, Mapping):
        return sorted(value.items())
    if hasattr(value, "__attrs_attrs__"):
        return [(field.name, getattr(value, field.name)) for field in value.__attrs_attrs__]
    return list(enumerate(value.__tf_flatten__()[1] if hasattr(value, "__tf_flatten__") else value))


def describe_nest(structure: Any, leaves: Iterable[Part]) -> Part:
    rest = iter(leaves)
    return describe(structure, _children, lambda value, path: next(rest))


class Argument:
    def __init__(self, name: str, example: Any) -> None:
        self._name = name
        self._leaves = [(path, _spec(path, leaf)) for path, leaf in _paths(name, example)]
        self._structure = tf.nest.pack_sequence_as(example, [None] * len(self._leaves))
        self.inputs = [(path, spec) for path, spec in self._leaves if not isinstance(spec, Constant)]

    def plain(self, numbers: Iterator[int]) -> Part:
        return describe_nest(
            self._structure, [s if isinstance(s, Constant) else next(numbers) for _, s in self._leaves]
        )

    def filled(self, tensors: Iterator[Any]) -> Any:
        leaves = [spec.value if isinstance(spec, Constant) else next(tensors) for _, spec in self._leaves]
        return tf.nest.pack_sequence_as(self._structure, leaves)

    def arrays(self, value: Any) -> list[Any]:
        """Check a call's value, and give its tensors."""
        given = _paths(self._name, value) if tf.nest.is_nested(self._structure) else [(self._name, value)]
        by_path = dict(given)
        if by_path.keys() != {path for path, _ in self._leaves}:
            raise InputError(
                f"input {self._name!r} must hold exactly {[path for path, _ in self._leaves]}, not {list(by_path)}"
            )
        for path, spec in self._leaves:
            if isinstance(spec, Constant):
                spec.require(by_path[path], path)
        return [by_path[path] for path, _ in self.inputs]
