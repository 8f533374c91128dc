"""What a front end hands to the compiler."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from stepwell.errors import InputError
from stepwell.runtime.arrays import Bytes, kind_of
from stepwell.runtime.description import Description
from stepwell.runtime.signature import Signature
from stepwell.runtime.structure import tensors_in


@dataclass(frozen=True)
class Model:
    """The `input` stage's function takes the signature's symbols, its inputs, the state, and then the weights.

    It returns the signature's outputs, and then a new value for each input or piece of state that it updates.
    """

    bytecode: bytes
    weights: list[Bytes] = field(default_factory=list)  # these and `state` may share memory with the source
    state: list[Bytes] = field(default_factory=list)
    # The source's own, if it has one. Unless it is whole, its tensors and symbols are those that the function states.
    signature: Signature | None = None
    is_whole: bool = False
    sources: tuple[Path, ...] = ()  # the files that it was read from, which no output may replace
    weight_names: tuple[str, ...] = ()  # for messages, if the source has them

    def complete(self, description: Description, constants: list[Bytes]) -> tuple[Signature, list[Bytes]]:
        """Return the program's signature and all its weights, after checking that a dump has the weights it needs."""
        weights, needed = self.weights + constants, description.weight_bytes
        if len(weights) < len(needed):
            raise InputError(
                f"the dump lacks {len(needed) - len(weights)} of its weights: put the `weights-*.bin` that it names "
                "beside it. The option `dump_dir` writes both."
            )
        if tuple(map(len, weights)) != needed:
            raise InputError("the weights beside the dump do not have the sizes of its arguments")
        return self.whole_signature(description.signature), weights

    def whole_signature(self, stated: Signature) -> Signature:
        """Merge the source's own signature with the one that the compiled function states.

        `stated` is flat, and is empty if the function does not name its inputs and outputs.
        """
        own = self.signature
        if own is None or not self.is_whole:
            for symbol in stated.symbols:
                if symbol.input < 0:
                    raise InputError(f"no dimension of an input gives the size {symbol.name}")
        if own is None:
            return stated
        if not stated.inputs and not stated.outputs:
            return own
        own = replace(own, is_random=stated.is_random)
        count, results = len(stated.inputs) - len(self.state), len(stated.outputs) - len(own.updated)
        made = len(own.outputs) if self.is_whole else len(tensors_in(own.results))
        expected = sum(len(tensors_in(part)) for part in own.parameters.values()), made
        if (count, results) != expected:
            raise InputError(
                f"the function has {count} inputs and {results} results, but the file beside it is of a model with "
                f"{expected[0]} and {expected[1]}"
            )
        inputs, outputs, state = stated.inputs[:count], stated.outputs[:results], stated.inputs[count:]
        if not self.is_whole:
            return replace(own, inputs=inputs, outputs=outputs, state=state, symbols=stated.symbols)
        updates = [(own.inputs + own.state)[number] for number in own.updated]
        for spec, edited in (*zip(own.inputs + own.state, stated.inputs), *zip(updates, stated.outputs[results:])):
            if (spec.dtype, _fixed(spec.shape)) != (edited.dtype, _fixed(edited.shape)):
                raise InputError(f"{spec.name!r} is {edited} in the function, but {spec} in the file beside it")
        same = (
            a if (a.dtype, _fixed(a.shape)) == (b.dtype, _fixed(b.shape)) else b for a, b in zip(own.outputs, outputs)
        )
        return replace(own, outputs=tuple(same))


def _fixed(shape: Sequence[int | str]) -> list[int | None]:
    return [size if isinstance(size, int) else None for size in shape]


def fitting_arguments(signature: inspect.Signature, examples: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Split example inputs into positional and keyword arguments, and check that the function takes them."""
    args, kwargs = ((), dict(examples)) if isinstance(examples, Mapping) else (tuple(examples), {})
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise InputError(
            f"example_inputs do not fit the model's parameters ({', '.join(signature.parameters)}): {error}"
        ) from None
    return args, kwargs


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
