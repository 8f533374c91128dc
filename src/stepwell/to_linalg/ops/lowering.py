"""The registry of lowerings."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from stepwell.ir.loops.expr import Expr

Lowering = TypeVar("Lowering", bound=Callable[..., Any])
LOWERINGS: dict[str, Callable[..., Any]] = {}
_NAMESPACES = ("aten.", "prim", "higher_order", "transformers", "quantized_decomposed", "stepwell", "torchvision")


def _full_name(name: str) -> str:
    return name if name.startswith(_NAMESPACES) else f"aten.{name}"


def lowers(*names: str, table: dict[str, Callable[..., Any]] = LOWERINGS) -> Callable[[Lowering], Lowering]:
    """Register a function as the lowering of operators. It takes an `Op`, then the arguments of their schema."""

    def register(function: Lowering) -> Lowering:
        table.update((_full_name(name), function) for name in names)
        return function

    return register


def lowering_of(name: str, arguments: Sequence[Any]) -> Callable[..., Any]:
    """An operator's lowering. It may have one of its own for a position that was computed from data."""
    name, with_data = _full_name(name), any(isinstance(argument, Expr) for argument in arguments)
    return (with_data and LOWERINGS.get(f"{name}.with_data")) or LOWERINGS[name]
