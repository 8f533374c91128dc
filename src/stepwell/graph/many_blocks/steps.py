"""The passes of this folder by name, in order. `threads` is how many it takes to fill the device."""

from collections.abc import Callable
from typing import TypeAlias

from stepwell.ir.loops.function import Function

Steps: TypeAlias = list[tuple[str, Callable[[Function], None]]]


def before_fusion(threads: int) -> Steps:
    """The passes that run right after `simplify`."""
    return []


def after_layout(threads: int) -> Steps:
    """The passes that need to know which loop is innermost."""
    return []
