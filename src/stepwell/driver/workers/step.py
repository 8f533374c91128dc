"""Where a worker is in its job."""

from collections.abc import Callable
from typing import NamedTuple


class Step(NamedTuple):
    stage: str
    name: str = ""  # of a pass

    def __str__(self) -> str:
        return f"stage `{self.stage}`" + (f", in pass `{self.name}`" if self.name else "")


Announce = Callable[[Step], None]
