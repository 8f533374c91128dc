"""A schedule as data: named fields, which are integers, flags or names, and the checks of their values."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self, TypeAlias

from torch_mlir import ir

from stepwell.errors import InputError
from stepwell.lowering.description import Core

Field: TypeAlias = int | bool | str
LANE_COUNTS = (1, 2, 4, 8, 16, 32)
MOST_UNROLLED_STEPS = 16
MOST_UNROLLED_UPDATES = 512  # of accumulators in one loop body, which bounds the time that it takes to compile


class Fields:
    """The fields of one kernel's schedule. Each is checked as it is read, and an error says what is allowed."""

    def __init__(self, kernel: str, values: Mapping[str, Field], defaults: Mapping[str, Field] = {}) -> None:
        """`defaults` fill in for missing values. One that the values rule out moves to the nearest that is allowed."""
        self._kernel, self.values = kernel, {**defaults, **values}
        self._adjustable = defaults.keys() - values.keys()
        self._read: set[str] = set()

    @classmethod
    def of_attributes(cls, kernel: str, attributes: Mapping[str, Any]) -> Self:
        """Any other kind of attribute becomes its text, which no field allows."""
        kinds = ir.BoolAttr | ir.IntegerAttr | ir.StringAttr
        return cls(kernel, {name: a.value if isinstance(a, kinds) else str(a) for name, a in attributes.items()})

    @contextmanager
    def fixing(self, **fixed: Field) -> Iterator[None]:
        """Let fields that the schedule does not have read as given values. Any that it was given are still refused."""
        given = {name: self.values[name] for name in fixed if name in self.values}
        self.values.update(fixed)
        try:
            yield
        finally:
            for name in fixed:
                del self.values[name]
            self.values.update(given)
            self._read -= fixed.keys()

    def _get(self, name: str) -> Field | None:
        self._read.add(name)
        return self.values.get(name)

    def refusal(self, name: str, allowed: str, reason: str = "") -> InputError:
        given = f"not {json.dumps(self.values[name])}" if name in self.values else "but is missing"
        because = f", since {reason}" if reason else ""
        return InputError(f"the schedule of kernel {self._kernel}: `{name}` must be {allowed}, {given}{because}")

    def integer(self, name: str, low: int, high: int, multiple_of: int = 1, reason: str = "") -> int:
        value = self._get(name)
        if name in self._adjustable and type(value) is int:
            value = self.values[name] = max(low, min(value, high) // multiple_of * multiple_of)
        if type(value) is not int or not low <= value <= high or value % multiple_of:
            kind = "an integer" if multiple_of == 1 else f"a multiple of {multiple_of}"
            raise self.refusal(name, str(low) if low == high else f"{kind} from {low} to {high}", reason)
        return value

    def choice(self, name: str, allowed: Sequence[Any], reason: str = "") -> Any:
        value = self._get(name)
        if any(type(value) is type(other) and value == other for other in allowed):
            return value
        if name in self._adjustable:
            self.values[name] = allowed[0]
            return allowed[0]
        texts = ", ".join(map(json.dumps, allowed))
        raise self.refusal(name, texts if len(allowed) == 1 else f"one of {texts}", reason)

    def pick(self, options: Sequence[Mapping[str, Field]]) -> int:
        """The number of the one that these fields are, in a list of all the legal schedules with the best first."""
        numbers = list(range(len(options)))
        settled: list[str] = []
        for name in sorted(options[0], key=lambda name: name in self._adjustable):
            allowed = list(dict.fromkeys(options[number][name] for number in numbers))
            is_narrowed = any(option[name] not in allowed for option in options)
            reason = f"no other fits the device with {', '.join(settled)}" if is_narrowed else ""
            value = self.choice(name, allowed if name in self._adjustable else sorted(allowed), reason)
            numbers = [number for number in numbers if options[number][name] == value]
            settled.append(f"`{name}` at {json.dumps(value)}")
        return numbers[0]

    def flag(self, name: str, is_possible: bool = True, reason: str = "") -> bool:
        """`reason` says why the flag must be false, where it is not possible."""
        return bool(self.choice(name, [False, True] if is_possible else [False], "" if is_possible else reason))

    def lanes(self, core: Core) -> int:
        """A usual count of lanes, or one that the core's own vectors have."""
        return int(self.choice("lanes", sorted({*LANE_COUNTS, core.lanes("f32"), core.lanes("f64")})))

    def unroll(self, accumulators: int) -> int:
        """The most steps in one loop body, for a tile that has a given number of vectors."""
        high = max(1, min(MOST_UNROLLED_STEPS, MOST_UNROLLED_UPDATES // max(1, accumulators)))
        reason = f"`rows`, `columns` and `lanes` make {accumulators} vectors" if high < MOST_UNROLLED_STEPS else ""
        return self.integer("unroll", 1, high, reason=reason)

    def require_all_read(self) -> None:
        """Refuse a field that the kernel's family does not have."""
        if unknown := sorted(self.values.keys() - self._read):
            known = ", ".join(sorted(self._read))
            raise InputError(f"the schedule of kernel {self._kernel} has no field `{unknown[0]}`; it has {known}")
