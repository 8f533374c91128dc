"""A function's arguments as pytrees: the arrays among their leaves are inputs, and the rest are compiled in."""

import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import jax
import numpy as np

from stepwell.errors import InputError
from stepwell.runtime.arrays import kind_of
from stepwell.runtime.structure import Constant, Part, Tree, describe, pytree_children

children = pytree_children(jax.tree.flatten_with_path)


def is_key(value: Any) -> bool:
    return bool(jax.numpy.issubdtype(value.dtype, jax.dtypes.prng_key))


def stored_spec(spec: Any) -> Any:
    """The spec of an argument as it is stored, which for a typed random key is that of its integers."""
    return jax.eval_shape(jax.random.key_data, spec) if is_key(spec) else spec


def _spec(leaf: Any) -> Any:
    if isinstance(leaf, jax.Array | jax.ShapeDtypeStruct | jax.core.ShapedArray):
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, weak_type=getattr(leaf, "weak_type", False))
    kind = kind_of(leaf)
    return jax.ShapeDtypeStruct(leaf.shape, np.dtype(kind.dtype(leaf))) if kind else Constant(leaf)


class _Argument:
    def __init__(self, name: str, example: Any) -> None:
        leaves = jax.tree.leaves_with_path(example)
        self._tree: Any = jax.tree.structure(example)
        self._name = name
        self._leaves = [(name + jax.tree_util.keystr(path), _spec(leaf)) for path, leaf in leaves]
        self.inputs = [(path, spec) for path, spec in self._leaves if not isinstance(spec, Constant)]

    def filled(self, arrays: Iterator[Any]) -> Any:
        return self._tree.unflatten(s.value if isinstance(s, Constant) else next(arrays) for _, s in self._leaves)

    def arrays(self, value: Any) -> list[Any]:
        leaves, tree = jax.tree.flatten(value)
        if self._tree != tree:
            raise InputError(f"input {self._name!r} must have the structure {self._tree}, not {tree}")
        arrays = []
        for (name, spec), leaf in zip(self._leaves, leaves):
            if isinstance(spec, Constant):
                spec.require(leaf, name)
            else:
                arrays.append(_stored(leaf, spec, name))
        return arrays


def _stored(leaf: Any, spec: Any, name: str) -> Any:
    if isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.itemsize == 8 and leaf.dtype != spec.dtype:
        leaf = leaf.astype(jax.dtypes.canonicalize_dtype(leaf.dtype))  # as JAX narrows it, unless x64 is enabled
    if not is_key(spec):
        return leaf
    if not isinstance(leaf, jax.Array) or leaf.dtype != spec.dtype:
        raise InputError(
            f"input {name!r} must be a key of dtype {spec.dtype}, not {getattr(leaf, 'dtype', type(leaf))}"
        )
    return jax.random.key_data(leaf)


class Call:
    """A function with example arguments, of which the first `positional` are given by position."""

    def __init__(self, function: Callable[..., Any], examples: Mapping[str, Any], positional: int) -> None:
        self._function, self._positional = function, positional
        self._arguments = {name: _Argument(name, example) for name, example in examples.items()}
        self.inputs = [item for argument in self._arguments.values() for item in argument.inputs]
        numbers = itertools.count()

        def leaf(value: Any, path: Any) -> Part:
            return spec if isinstance(spec := _spec(value), Constant) else next(numbers)

        self.parameters: dict[str, Part] = {
            name: Tree(describe(examples[name], children, leaf), argument.arrays)
            for name, argument in self._arguments.items()
        }

    @classmethod
    def of_function(cls, function: Any, examples: Any) -> Self:
        if not callable(function):
            raise InputError(f"cannot compile a {type(function).__name__}: it is not a function")
        if examples is None:
            raise InputError("a JAX function needs example_inputs: arrays, or jax.ShapeDtypeStructs")
        args, kwargs = ((), dict(examples)) if isinstance(examples, Mapping) else (_as_tuple(examples), {})
        try:
            signature = inspect.signature(function)
        except ValueError:  # a built-in
            signature = inspect.signature(lambda *args, **kwargs: None)
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            raise InputError(f"example_inputs do not fit the function: {error}") from None
        names = [p.name for p in signature.parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
        names += [f"input_{number}" for number in range(len(names), len(args))]
        in_order = {name: kwargs[name] for name in signature.parameters if name in kwargs} | kwargs
        return cls(function, dict(zip(names, args)) | in_order, len(args))

    @classmethod
    def of_exported(cls, exported: Any, examples: Any) -> Self:
        """The call of an exported function. JAX keeps no names for its positional arguments, so they are numbered."""
        args, kwargs = exported.in_tree.unflatten(exported.in_avals)
        stated = {f"input_{number}": value for number, value in enumerate(args)} | kwargs
        if examples is not None:
            examples = examples if isinstance(examples, Mapping) else _as_tuple(examples)
            given = examples if isinstance(examples, Mapping) else dict(zip(stated, examples))
            if len(examples) != len(stated) or set(given) != set(stated):
                raise InputError(f"example_inputs must be the function's inputs ({', '.join(stated)})")
            stated = {name: given[name] for name in stated}
        return cls(exported.call, stated, len(args))

    def run(self, arrays: Sequence[Any]) -> Any:
        rest = iter(arrays)
        values = [(name, argument.filled(rest)) for name, argument in self._arguments.items()]
        return self._function(*(value for _, value in values[: self._positional]), **dict(values[self._positional :]))


def _as_tuple(examples: Any) -> tuple[Any, ...]:
    if isinstance(examples, tuple | list):
        return tuple(examples)
    if isinstance(_spec(examples), Constant):
        raise InputError(f"example_inputs must be a tuple or a mapping by name, not {type(examples).__name__}")
    return (examples,)
