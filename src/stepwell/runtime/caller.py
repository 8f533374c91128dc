"""Check a call's arrays against a signature, and run an executable on them."""

import secrets
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from stepwell.errors import InputError
from stepwell.runtime import arrays
from stepwell.runtime.arrays import NumPyKind
from stepwell.runtime.executable import Executable, Sizes, Weights, abilities_of
from stepwell.runtime.overlaps import overlap
from stepwell.runtime.signature import Signature, TensorSpec
from stepwell.runtime.structure import assemble

REMEMBERED_PLANS = 256


class Plan(NamedTuple):
    """What follows from the classes, dtypes and shapes of a call's arrays, once they are checked."""

    inputs: tuple[tuple[NumPyKind, str], ...]  # with their names
    outputs: tuple[tuple[NumPyKind, tuple[int, ...], str], ...]  # then the new values of what is updated
    sizes: Sizes
    finishes: bool  # whether the outputs must be converted


class Caller:
    """Calls an executable on a flat list of the inputs and then the state. A random key after them repeats draws."""

    def __init__(
        self, signature: Signature, executable: Executable, weights: Weights, kinds: Sequence[NumPyKind | None] = ()
    ) -> None:
        """Prepare to call an executable. `kinds` may say what some of the values are, where their classes do not."""
        self.weights, self._kinds = weights, dict(enumerate(kinds))
        self._signature, self.executable = signature, executable
        self._specs = signature.operands
        self._made = (*signature.outputs, *(self._specs[number] for number in signature.updated))
        self._is_bare = signature.results == 0 and not signature.assemble
        self._plans: dict[Any, Plan] = {}
        self._updates = dict(enumerate(signature.updated, len(signature.outputs)))
        self._in_place = dict(self._updates.items() & set(abilities_of(executable).overwrites))

    def plan(self, values: Sequence[Any]) -> tuple[Sequence[Any], Plan]:
        """Check the values, and return them with their plan. Python's numbers become arrays, and a key may be added."""
        values = self._with_key(values)
        values = [_as_array(value, spec) for value, spec in zip(values, self._specs)]
        kinds = [_kind(*pair, self._kinds.get(number)) for number, pair in enumerate(zip(values, self._specs))]
        shapes = tuple(kind.shape(value, spec.name) for kind, value, spec in zip(kinds, values, self._specs))
        sizes = self.executable.sizes(self._signature.solve(shapes))
        for spec, shape, compiled in zip(self._specs, shapes, sizes.inputs):
            if shape != (expected := spec.own_shape(compiled)):
                raise InputError(
                    f"input {spec.name!r} must have shape {spec.shape}, which is {expected} in this call, not {shape}"
                )
        first = kinds[0] if self._signature.inputs else arrays.default_kind()
        made = [*[first] * len(self._signature.outputs), *(kinds[number] for number in self._signature.updated)]
        plan = Plan(
            tuple((kind, spec.name) for kind, spec in zip(kinds, self._specs)),
            tuple(
                (kind, spec.own_shape(shape), spec.dtype) for kind, spec, shape in zip(made, self._made, sizes.outputs)
            ),
            sizes,
            first in (arrays.JAX, arrays.TENSORFLOW),
        )
        if len(self._plans) >= REMEMBERED_PLANS:
            self._plans.clear()
        self._plans[tuple((type(value), value.dtype, value.shape) for value in values)] = plan
        return values, plan

    def call(self, values: Sequence[Any], threads: int, times: Any = None) -> Any:
        """Run the executable on the values. A tiny program spends most of its time here, hence the plain loops."""
        if self._signature.is_random:
            values = self._with_key(values)
        try:
            key = []
            for value in values:
                key.append((type(value), value.dtype, value.shape))
            plan = self._plans.get(tuple(key))
        except Exception:  # it is not an array, which `plan` explains
            plan = None
        if plan is None:
            values, plan = self.plan(values)
        inputs, made, sizes, finishes = plan
        dense, addresses, in_place = [], [], self._in_place
        outputs: list[Any] = []
        for (kind, name), value in zip(inputs, values):
            dense.append(value := kind.dense(value, name))
            addresses.append(kind.address(value))
        for kind, shape, dtype in made:
            number = in_place.get(len(outputs)) if in_place else None
            outputs.append(value := kind.empty(shape, dtype) if number is None else dense[number])
            addresses.append(kind.address(value))

        def allocate(number: int, shape: tuple[int, ...]) -> int:
            kind, _, dtype = made[number]
            outputs[number] = kind.empty(self._made[number].own_shape(shape), dtype)
            return kind.address(outputs[number])

        signature = self._signature
        if signature.updated:
            self._check_updates(plan, values)
        try:
            sizes = self.executable.run(sizes, addresses, allocate, self.weights, threads, times)
        except InputError as error:
            shapes = (
                f"{spec.name!r} has shape {spec.own_shape(shape)}"
                for spec, shape in zip(signature.inputs, sizes.inputs)
            )
            raise InputError(f"input {', '.join(shapes)}: {error}") from None
        if signature.updated:
            for output, number in self._updates.items():
                inputs[number][0].update(values[number], outputs[output])
                outputs[output] = values[number]
        if finishes:
            outputs = [kind.finish(output) for (kind, _, _), output in zip(made, outputs)]
        if self._is_bare:
            return outputs[0]
        if signature.assemble:
            return signature.assemble(outputs, sizes.symbols)
        return assemble(signature.results, outputs, sizes.symbols)

    def _with_key(self, values: Sequence[Any]) -> Sequence[Any]:
        """Add a random key unless the values have one. It comes from the system, so no copy or fork repeats it."""
        if not self._signature.is_random or len(values) == len(self._specs):
            return values
        return [*values, np.array(secrets.randbits(64), np.uint64)]

    def _check_updates(self, plan: Plan, values: Sequence[Any]) -> None:
        spans = [kind.span(value) for (kind, _), value in zip(plan.inputs, values)]
        for number in self._signature.updated:
            if not plan.inputs[number][0].is_writable(values[number]):
                raise InputError(f"input {self._specs[number].name!r} is updated in place, so it must be writable")
        if pair := overlap(spans, self._signature.updated):
            updated, read = (self._specs[number].name for number in pair)
            raise InputError(f"input {updated!r} is updated in place, so it must not share memory with input {read!r}")


def _as_array(value: Any, spec: TensorSpec) -> Any:
    fitting = {bool: "bool", int: ("int", "uint", "float"), float: "float"}.get(type(value))
    if spec.shape or not fitting or not spec.dtype.startswith(fitting):  # type: ignore[arg-type]
        return value
    try:
        return np.array(value, arrays.numpy_dtype(spec.dtype))[()]
    except OverflowError:
        raise InputError(f"input {spec.name!r} must fit {spec.dtype}, and {value} does not") from None


def _kind(value: Any, spec: TensorSpec, known: NumPyKind | None) -> NumPyKind:
    kind = known or arrays.kind_of(value)
    if kind is None:
        raise InputError(
            f"input {spec.name!r} must be a NumPy, PyTorch, JAX or TensorFlow array of {spec}, "
            f"not a {type(value).__name__}"
        )
    if kind.dtype(value) != spec.dtype:
        raise InputError(f"input {spec.name!r} must have dtype {spec.dtype}, not {kind.dtype(value)}")
    return kind
