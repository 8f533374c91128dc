"""A compiled model, with its weights."""

import functools
import itertools
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stepwell.errors import InputError, RunError
from stepwell.runtime import arrays
from stepwell.runtime.arrays import Bytes
from stepwell.runtime.artifact import Artifact
from stepwell.runtime.cores import available_cores
from stepwell.runtime.executable import Sizes, load_executable
from stepwell.runtime.profile import Profile
from stepwell.runtime.signature import Signature

REMEMBERED_SHAPES = 256


@dataclass(frozen=True)
class Memory:
    """What a program holds, in bytes."""

    weights: int
    arena: int  # for the intermediates of one call
    scratch: int  # for one call's threads


class Program:
    """Call it by position, or by the names in `signature`. Calls from several threads run side by side."""

    def __init__(
        self,
        artifact: Artifact,
        signature: Signature,
        weights: Sequence[Bytes],
        state: Sequence[Bytes],
        threads: int | None,
    ) -> None:
        self.signature = signature
        self.threads = threads or available_cores()
        self._artifact = artifact
        self._state = [block.copy() for block in state]
        self._state_lock = threading.Lock()
        self._known_sizes: dict[tuple[tuple[int, ...], ...], Sizes] = {}
        self._cannot_run: str | None = None
        try:
            self._executable = load_executable(artifact)
        except RunError as error:  # compiling for another machine works; only calling does not
            self._cannot_run = str(error)
        else:
            self._weights = self._executable.prepare(weights, snapshot=True, threads=self.threads)

    def __repr__(self) -> str:
        return f"<stepwell.Program {self.signature}>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(args, kwargs, None)

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Call the program several times, and time each kernel."""
        return Profile.measure(self._artifact.main.launches, functools.partial(self._call, args, kwargs))

    def memory(self, /, *args: Any, **kwargs: Any) -> Memory:
        """What the program holds for a call with these inputs."""
        sizes = self._check(self.signature.flatten(args, kwargs))[1]
        return Memory(
            self._weights.nbytes + sum(map(len, self._state)), sizes.arena_bytes, sizes.scratch_bytes * self.threads
        )

    def _check(self, values: list[Any]) -> tuple[list[arrays.NumPyKind], Sizes]:
        if self._cannot_run:
            raise RunError(self._cannot_run)
        kinds = []
        for spec, value in zip(self.signature.inputs, values):
            kind = arrays.kind_of(value)
            if kind is None:
                raise InputError(
                    f"input {spec.name!r} must be a NumPy, PyTorch, JAX or TensorFlow array of {spec}, "
                    f"not a {type(value).__name__}"
                )
            if kind.dtype(value) != spec.dtype:
                raise InputError(f"input {spec.name!r} must have dtype {spec.dtype}, not {kind.dtype(value)}")
            kinds.append(kind)
        shapes = tuple(tuple(value.shape) for value in values)
        return kinds, self._known_sizes.get(shapes) or self._new_sizes(shapes)

    def _new_sizes(self, shapes: tuple[tuple[int, ...], ...]) -> Sizes:
        sizes = self._executable.sizes(self.signature.solve(shapes))
        for spec, shape, expected in zip(self.signature.inputs, shapes, sizes.inputs):
            if shape != expected:
                raise InputError(
                    f"input {spec.name!r} must have shape {spec.shape}, which is {expected} in this call, not {shape}"
                )
        if len(self._known_sizes) >= REMEMBERED_SHAPES:
            self._known_sizes.clear()
        self._known_sizes[shapes] = sizes
        return sizes

    def _refuse_overlaps(self, spans: list[tuple[int, int]]) -> None:
        for number, other in itertools.permutations(range(len(spans)), 2):
            if number in self.signature.updated and max(spans[number][0], spans[other][0]) < min(
                spans[number][1], spans[other][1]
            ):
                updated, read = (self.signature.inputs[n].name for n in (number, other))
                raise InputError(
                    f"input {updated!r} is updated in place, so it must not share memory with input {read!r}"
                )

    def _call(self, args: Sequence[Any], kwargs: dict[str, Any], times: Any) -> Any:
        if not self._state:
            return self._run(args, kwargs, times)
        with self._state_lock:
            return self._run(args, kwargs, times)

    def _run(self, args: Sequence[Any], kwargs: dict[str, Any], times: Any) -> Any:
        signature = self.signature
        values = signature.flatten(args, kwargs)
        kinds, sizes = self._check(values)
        dense = [kind.dense(value, spec.name) for kind, value, spec in zip(kinds, values, signature.inputs)]
        kind = kinds[0] if kinds else arrays.default_kind()
        everything = [*zip(kinds, dense), *((arrays.NUMPY, block) for block in self._state)]
        updates = [
            (kinds[number], kinds[number].empty(dense[number].shape, signature.inputs[number].dtype))
            if number < len(kinds)
            else (arrays.NUMPY, np.empty_like(everything[number][1]))
            for number in signature.updated
        ]
        outputs: list[Any] = [None] * len(signature.outputs)

        def allocate(number: int, shape: tuple[int, ...]) -> int:
            if number >= len(outputs):
                its, array = updates[number - len(outputs)]
                return its.address(array)
            outputs[number] = kind.empty(shape, signature.outputs[number].dtype)
            return kind.address(outputs[number])

        addresses = [its.address(array) for its, array in everything]
        if signature.updated:
            self._refuse_overlaps([its.span(value) for its, value in zip(kinds, values)])
        try:
            sizes = self._executable.run(sizes, addresses, allocate, self._weights, self.threads, times)
        except InputError as error:
            shapes = ", ".join(
                f"{spec.name!r} has shape {shape}" for spec, shape in zip(signature.inputs, sizes.inputs)
            )
            raise InputError(f"input {shapes}: {error}") from None
        for number, (its, value) in zip(signature.updated, updates):
            if number < len(kinds):
                its.update(values[number], value, signature.inputs[number].name)
            else:
                self._state[number - len(kinds)] = value
        return signature.assemble([kind.finish(output) for output in outputs], sizes.symbols)
