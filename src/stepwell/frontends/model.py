"""What a front end hands to the compiler."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from stepwell.errors import InputError
from stepwell.runtime.arrays import Bytes, kind_of
from stepwell.runtime.signature import Signature


@dataclass(frozen=True)
class Model:
    """The `input` stage's function takes the signature's symbols, its inputs, the state, and then the weights.

    It returns the signature's outputs, and then a new value for each input or piece of state that it updates.
    """

    bytecode: bytes
    weights: list[Bytes] = field(default_factory=list)  # these and `state` may share memory with the source
    state: list[Bytes] = field(default_factory=list)
    # Given the flat signature that the compiled function states, if it states one, the source's own.
    signature: Callable[[Signature], Signature] = lambda stated: stated


def example_shapes(examples: Any, names: Sequence[str]) -> dict[str, tuple[int, ...]]:
    """The shapes of example inputs, for a source that states its inputs' names."""
    if examples is None:
        return {}
    examples = (examples,) if kind_of(examples) else examples
    if not isinstance(examples, tuple | list | Mapping):
        raise InputError(f"example_inputs must be a tuple or a mapping by name, not {type(examples).__name__}")
    given = dict(examples) if isinstance(examples, Mapping) else dict(zip(names, examples))
    if len(examples) != len(names) or set(given) != set(names):
        listed = ", ".join(map(str, examples)) if isinstance(examples, Mapping) else f"{len(examples)} of them"
        raise InputError(f"example_inputs must be the model's inputs ({', '.join(names)}), not {listed}")
    for name, value in given.items():
        if not kind_of(value):
            raise InputError(f"the example of input {name!r} must be an array, not a {type(value).__name__}")
    return {name: tuple(value.shape) for name, value in given.items()}
