"""The registry of lowerings."""

from collections.abc import Callable
from typing import Any, TypeVar

Lowering = TypeVar("Lowering", bound=Callable[..., Any])
LOWERINGS: dict[str, Callable[..., Any]] = {}


def lowers(*names: str) -> Callable[[Lowering], Lowering]:
    """Register a function as the lowering of operators. It takes an `Op`, then the arguments of their schema."""

    def register(function: Lowering) -> Lowering:
        namespaces = ("prim", "higher_order", "transformers", "quantized_decomposed", "stepwell")
        LOWERINGS.update((name if name.startswith(namespaces) else f"aten.{name}", function) for name in names)
        return function

    return register
