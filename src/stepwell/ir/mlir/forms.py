"""Declare the operands, results and attributes of an operation that MLIR does not know, and compare one with them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch_mlir import ir


@dataclass(frozen=True)
class Kind:
    """A set of types or of attributes, with the words that name it in an error."""

    description: str
    holds: Callable[[Any], bool]


@dataclass(frozen=True)
class Slot:
    """One operand or result, or a run of them."""

    name: str
    kind: Kind
    min_count: int = 1
    max_count: int | None = 1  # None for any number

    def __str__(self) -> str:
        counts: dict[tuple[int, int | None], str] = {(1, 1): "{}", (0, 1): "[{}]", (0, None): "[{}...]"}
        default = "{}..." if self.max_count is None else f"{{}} x {self.max_count}"
        return counts.get((self.min_count, self.max_count), default).format(self.name)


@dataclass(frozen=True)
class Form:
    """The operands and results of an operation."""

    operands: Sequence[Slot] = ()
    results: Sequence[Slot] = ()
    # Each says what is wrong, or returns None. They may rely on the kinds of the operands, results and attributes.
    rules: Sequence[Callable[[Any], str | None]] = ()


@dataclass(frozen=True)
class Definition:
    """All that an operation may be. An attribute with a dot in its name belongs to some pass, and is not checked."""

    form: Form = Form()
    on_buffers: Form | None = None  # its form once any operand is a memref, if that is another
    required: Mapping[str, Kind] = field(default_factory=dict)
    optional: Mapping[str, Kind] = field(default_factory=dict)
    takes_other_attributes: bool = False

    def fault(self, op: Any) -> str | None:
        """The first thing that is wrong with an operation, as a clause about "it", or None if nothing is."""
        operands, form = [value.type for value in op.operands], self.form
        if self.on_buffers and any(isinstance(type, ir.MemRefType) for type in operands):
            form = self.on_buffers
        if len(op.regions):
            return "it takes no regions"
        return (
            _slots_fault("operand", form.operands, operands)
            or _slots_fault("result", form.results, [value.type for value in op.results])
            or self._attributes_fault({name: op.attributes[name] for name in op.attributes})
            or next(filter(None, (rule(op) for rule in form.rules)), None)
        )

    def _attributes_fault(self, attributes: Mapping[str, Any]) -> str | None:
        known = {**self.required, **self.optional}
        for name, value in attributes.items():
            if name in known and not known[name].holds(value):
                return f"its attribute `{name}` must be {known[name].description}, not {value}"
            if name not in known and "." not in name and not self.takes_other_attributes:
                return f"it has no attribute `{name}`; it takes {', '.join(f'`{other}`' for other in known) or 'none'}"
        for name, kind in self.required.items():
            if name not in attributes:
                return f"it needs the attribute `{name}`, which is {kind.description}"
        return None


def _slots_fault(what: str, slots: Sequence[Slot], types: Sequence[Any]) -> str | None:
    """Give each slot in turn as many values as suit it, leaving enough for the slots after it."""
    position, spare = 0, len(types) - sum(slot.min_count for slot in slots)
    for number, slot in enumerate(slots if spare >= 0 else ()):
        takes_the_rest = all(later.min_count == later.max_count for later in slots[number + 1 :])
        count = 0
        while count < slot.min_count or (spare and count != slot.max_count):
            if not slot.kind.holds(types[position]):
                if count >= slot.min_count and not takes_the_rest:
                    break
                return f"its {what} {position} ({slot.name}) must be {slot.kind.description}, not {types[position]}"
            spare -= count >= slot.min_count
            position, count = position + 1, count + 1
    if spare:
        expected = f"the {what}s ({', '.join(map(str, slots))})" if slots else f"no {what}s"
        return f"it must have {expected}, but has {len(types)}"
    return None


def exactly(*names: str) -> Kind:
    """The types that MLIR spells with one of the given names."""
    return Kind(" or ".join(names), lambda type: str(type) in names)


def tensor(element: str = "", rank: int | None = None) -> Kind:
    """The ranked tensors, of one element type or one rank if those are given."""

    def holds(type: Any) -> bool:
        is_tensor = isinstance(type, ir.RankedTensorType)
        return is_tensor and rank in (None, type.rank) and (not element or str(type.element_type) == element)

    return Kind(f"a tensor{f' of {element}' * bool(element)}{f' of rank {rank}' * (rank is not None)}", holds)


def text_among(*choices: str) -> Kind:
    """The string attributes that hold one of the choices."""
    description = " or ".join(f'"{choice}"' for choice in choices)
    return Kind(description, lambda value: isinstance(value, ir.StringAttr) and value.value in choices)


def integer_among(*choices: int) -> Kind:
    """The integer attributes that hold one of the choices."""
    description = " or ".join(map(str, choices))
    return Kind(description, lambda value: isinstance(value, ir.IntegerAttr) and value.value in choices)
