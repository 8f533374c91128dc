"""What a program takes and returns, and the checks of a call against that."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from stepwell.errors import InputError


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

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class Constant:
    """An argument that is not a tensor, and was compiled in."""

    value: Any

    def matches(self, given: Any) -> bool:
        return type(given) is type(self.value) and repr(given) == repr(self.value)  # by text, for NaN and -0.0

    def require(self, given: Any, name: str) -> None:
        if not self.matches(given):
            raise InputError(f"input {name!r} was compiled in as {self.value!r}, not {given!r}: compile again for that")


@dataclass(frozen=True)
class Nested:
    """An argument that holds others, as items or as attributes."""

    children: dict[Any, Parameter]
    by_attribute: bool = False


@dataclass(frozen=True)
class Tree:
    """An argument that its framework takes apart."""

    inputs: tuple[int, ...]
    arrays: Callable[[Any], Sequence[Any]] = field(repr=False)  # checks a value, and gives those inputs


Parameter: TypeAlias = "int | Constant | Nested | Tree"  # an integer is the number of a tensor input


@dataclass(frozen=True)
class Signature:
    """Iterating gives the names of the arguments, in order."""

    parameters: dict[str, Parameter]
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    symbols: tuple[Symbol, ...]
    updated: tuple[int, ...]  # the inputs that are changed in place; numbers past the inputs are of the state
    assemble: Callable[[list[Any], Sequence[int]], Any] = field(repr=False)  # the result, from outputs and symbols
    extend: Callable[[Sequence[int]], tuple[int, ...]] = field(repr=False)  # the symbols, then sizes computed from them

    @staticmethod
    def flat(
        inputs: tuple[TensorSpec, ...] = (), outputs: tuple[TensorSpec, ...] = (), symbols: tuple[Symbol, ...] = ()
    ) -> Signature:
        """Of a function that takes arrays, and returns one or a tuple."""
        return Signature(
            {spec.name: number for number, spec in enumerate(inputs)},
            inputs,
            outputs,
            symbols,
            (),
            _one_or_tuple,
            tuple,
        )

    def __iter__(self) -> Iterator[str]:
        return iter(self.parameters)

    def __len__(self) -> int:
        return len(self.parameters)

    def __str__(self) -> str:
        inputs = ", ".join(f"{spec.name}: {spec}" for spec in self.inputs)
        return f"({inputs}) -> {', '.join(map(str, self.outputs))}"

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """The tensor inputs of a call, in order."""
        if len(args) > len(self):
            raise InputError(f"expected {len(self)} inputs ({', '.join(self)}), but got {len(args)}")
        given = dict(zip(self.parameters, args))
        for name, value in kwargs.items():
            if name not in self.parameters or name in given:
                problem = f"input {name!r} is given twice" if name in given else f"unknown input {name!r}"
                raise InputError(f"{problem}; the inputs are {', '.join(self)}")
            given[name] = value
        found: list[Any] = [None] * len(self.inputs)
        for name, parameter in self.parameters.items():
            if name in given:
                _collect(parameter, given[name], name, found)
            elif _holds_tensors(parameter):
                raise InputError(
                    f"input {name!r} is missing: expected {len(self)} inputs ({', '.join(self)}), but got {len(given)}"
                )
        return found

    def solve(self, shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
        """The values of the symbols."""
        for spec, shape in zip(self.inputs, shapes):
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
        return self.extend(values)


def _one_or_tuple(outputs: list[Any], sizes: Sequence[int]) -> Any:
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _holds_tensors(parameter: Parameter) -> bool:
    if isinstance(parameter, Tree):
        return bool(parameter.inputs)
    return (
        any(map(_holds_tensors, parameter.children.values()))
        if isinstance(parameter, Nested)
        else isinstance(parameter, int)
    )


def _collect(parameter: Parameter, value: Any, name: str, found: list[Any]) -> None:
    if isinstance(parameter, int):
        found[parameter] = value
    elif isinstance(parameter, Constant):
        parameter.require(value, name)
    elif isinstance(parameter, Tree):
        for number, array in zip(parameter.inputs, parameter.arrays(value)):
            found[number] = array
    else:
        keys = list(parameter.children)
        if parameter.by_attribute:
            fits = all(hasattr(value, key) for key in keys)
        else:
            fits = isinstance(value, Mapping | list | tuple) and set(keys) == set(
                value if isinstance(value, Mapping) else range(len(value))
            )
        if not fits:
            raise InputError(f"input {name!r} must hold exactly the items {keys}, as the example did")
        for key, child in parameter.children.items():
            _collect(child, getattr(value, key) if parameter.by_attribute else value[key], f"{name}.{key}", found)
