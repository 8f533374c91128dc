"""Quote the lines of the model that a kernel came from."""

import linecache
from collections.abc import Iterable
from pathlib import Path
from typing import Any

CONTEXT_LINES = 2
_MAX_COLUMNS = 200


def excerpts(places: Iterable[str]) -> list[dict[str, Any]]:
    """For each file, the lines around some `file:line` places: each with its number, and whether it is one of them."""
    marked: dict[str, set[int]] = {}
    for file, _, line in (place.rpartition(":") for place in places):
        marked.setdefault(file, set()).add(int(line))
    return [{"file": file, "lines": _lines_around(file, numbers)} for file, numbers in marked.items()]


def _lines_around(file: str, numbers: set[int]) -> list[tuple[int, str, bool]]:
    # A model may name any file, so only source files are read.
    is_source = Path(file).suffix.lower() in (".py", ".mlir") and Path(file).is_file()
    near = sorted({number + offset for number in numbers for offset in range(-CONTEXT_LINES, CONTEXT_LINES + 1)})
    texts = {number: linecache.getline(file, number) if is_source else "" for number in near}
    indent = min((len(text) - len(text.lstrip()) for text in texts.values() if text.strip()), default=0)
    return [
        (n, text[indent:].rstrip()[:_MAX_COLUMNS], n in numbers) for n, text in texts.items() if text or n in numbers
    ]
