"""What a program takes and returns, and the checks of a call against that."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from stepwell.errors import InputError
from stepwell.runtime.formula import ComputedSize, extend
from stepwell.runtime.structure import Nested, Part, collect, tensors_in


@dataclass(frozen=True)
class Symbol:
    """An open size. It is solved from one dimension of one input, which is `scale * symbol + offset`."""

    name: str
    low: float
    high: float
    input: int
    dim: int
    scale: int = 1
    offset: int = 0


@dataclass(frozen=True)
class TensorSpec:
    name: str
    dtype: str
    shape: tuple[int | str, ...]

    def own_shape(self, compiled: tuple[Any, ...]) -> tuple[Any, ...]:
        """A shape as the caller sees it. In compiled code, a complex tensor has a last dimension for its two parts."""
        return compiled[:-1] if self.dtype.startswith("complex") else compiled

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


# As a function's last input, this is given by the runtime and not by the user: random bits, new in each call.
RANDOM_KEY = TensorSpec("stepwell.random_key", "uint64", ())


@dataclass(frozen=True)
class Signature:
    """A program's parameters, results and open sizes. Iterating gives the names of the arguments, in order."""

    parameters: dict[str, Part]
    results: Part
    inputs: tuple[TensorSpec, ...] = ()
    outputs: tuple[TensorSpec, ...] = ()
    symbols: tuple[Symbol, ...] = ()
    computed: tuple[ComputedSize, ...] = ()
    state: tuple[TensorSpec, ...] = ()  # buffers that the model changes; a call may bring its own, by name
    updated: tuple[int, ...] = ()  # the inputs that are changed in place; numbers past the inputs are of the state
    # From outputs and sizes to the result in its framework's own classes. A saved program goes by `results`.
    assemble: Callable[[list[Any], Sequence[int]], Any] | None = field(default=None, repr=False, compare=False)
    is_random: bool = False  # whether the function takes `RANDOM_KEY`, after the inputs and the state

    @staticmethod
    def flat(
        inputs: tuple[TensorSpec, ...] = (), outputs: tuple[TensorSpec, ...] = (), symbols: tuple[Symbol, ...] = ()
    ) -> Signature:
        """Make the signature of a function that takes arrays, and returns one array or a tuple of them."""
        if inputs[-1:] == (RANDOM_KEY,):
            return replace(Signature.flat(inputs[:-1], outputs, symbols), is_random=True)
        results = 0 if len(outputs) == 1 else Nested("tuple", {number: number for number in range(len(outputs))})
        return Signature({spec.name: number for number, spec in enumerate(inputs)}, results, inputs, outputs, symbols)

    @property
    def operands(self) -> tuple[TensorSpec, ...]:
        """All that the function takes in a call: the inputs, the state, and the random key if it has one."""
        return self.inputs + self.state + (RANDOM_KEY,) * self.is_random

    def __iter__(self) -> Iterator[str]:
        return iter(self.parameters)

    def __len__(self) -> int:
        return len(self.parameters)

    def __str__(self) -> str:
        inputs = ", ".join(f"{spec.name}: {spec}" for spec in self.inputs)
        return f"({inputs}) -> {', '.join(map(str, self.outputs))}"

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """The tensor inputs of a call, in order. A nested argument may come as its tensors, by their own names."""
        if len(args) > len(self):
            raise InputError(f"expected {len(self)} inputs ({', '.join(self)}), but got {len(args)}")
        given, flat = dict(zip(self.parameters, args)), {}
        numbers = {} if kwargs.keys() <= self.parameters.keys() else {s.name: n for n, s in enumerate(self.inputs)}
        for name, value in kwargs.items():
            if name not in self.parameters and name in numbers:
                flat[numbers[name]] = value
                continue
            if name not in self.parameters or name in given:
                problem = f"input {name!r} is given twice" if name in given else f"unknown input {name!r}"
                raise InputError(f"{problem}; the inputs are {', '.join(self)}")
            given[name] = value
        tensors: list[Any] = [None] * len(self.inputs)
        for name, parameter in self.parameters.items():
            if flat and not flat.keys().isdisjoint(tensors_in(parameter)):
                self._collect_flat(name, flat, name in given, tensors)
            elif name in given:
                collect(parameter, given[name], name, tensors)
            elif tensors_in(parameter):
                raise InputError(
                    f"input {name!r} is missing: expected {len(self)} inputs ({', '.join(self)}), but got {len(given)}"
                )
        return tensors

    def _collect_flat(self, name: str, flat: Mapping[int, Any], is_given: bool, tensors: list[Any]) -> None:
        """Put in their places the tensors of a nested parameter, which must all be among those given by number."""
        for number in tensors_in(self.parameters[name]):
            own = self.inputs[number].name
            if is_given and number in flat:
                raise InputError(f"input {own!r} is given twice: by its own name, and within {name!r}")
            if not is_given and number not in flat:
                raise InputError(
                    f"input {own!r} is missing: give all the tensors of {name!r} by name, or {name!r} whole"
                )
            tensors[number] = flat.get(number)

    def solve(self, shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
        """Check the shapes of a call, and return the values of the symbols and of the sizes computed from them."""
        for spec, shape in zip(self.inputs + self.state, shapes):
            if len(shape) != len(spec.shape) or any(isinstance(a, int) and a != b for a, b in zip(spec.shape, shape)):
                hint = "; `dynamic_shapes` leaves a dimension open" if len(shape) == len(spec.shape) else ""
                raise InputError(f"input {spec.name!r} must have shape {spec.shape}, not {shape}{hint}")
        values = []
        for symbol in self.symbols:
            size, spec = shapes[symbol.input][symbol.dim], self.inputs[symbol.input]
            value, rest = divmod(size - symbol.offset, symbol.scale)
            if rest or not symbol.low <= value <= symbol.high:
                limit = f"from {symbol.low} to {symbol.high}" if symbol.high < math.inf else f"at least {symbol.low}"
                raise InputError(
                    f"input {spec.name!r} has shape {shapes[symbol.input]}, but its dimension {symbol.dim} must be "
                    f"{spec.shape[symbol.dim]}, with {symbol.name} {limit}"
                )
            values.append(value)
        return extend(values, self.computed)
