"""The schedules that are worth trying next to one, as changes to its fields, with the likeliest gains first."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from stepwell.lowering.description import Core
from stepwell.lowering.schedules.fields import Field

Changes: TypeAlias = dict[str, Field]
Neighbours: TypeAlias = Callable[[Mapping[str, Any]], Iterator[Changes]]
_FLAGS = ("prefetch", "columns_outermost", "copy_panels", "copy_window", "separate_epilogue")


def cpu_neighbours(schedule: Mapping[str, Any], core: Core) -> Iterator[Changes]:
    """The changes to try on a schedule, with each field's near values first. Some may be illegal or change no code."""
    groups = [*_tiles(schedule, core), *_blocks(schedule)]
    groups += [[{name: not schedule[name]}] for name in _FLAGS if name in schedule]
    if "multiplier" in schedule:
        names = dict.fromkeys(multiplier.name for multiplier in core.multipliers)
        groups.insert(0, [{"multiplier": name} for name in names if schedule["multiplier"] in names])
    for changes in filter(None, itertools.chain(*itertools.zip_longest(*groups))):
        if any(schedule[name] != value for name, value in changes.items()):
            yield changes


def each_of(name: str, values: Sequence[int]) -> list[Changes]:
    """A change of one field to each of some values, without repeats and without those below 1."""
    return [{name: value} for value in dict.fromkeys(values) if value > 0]


def _tiles(schedule: Mapping[str, Any], core: Core) -> Iterator[list[Changes]]:
    if "rows" not in schedule:
        return
    rows, lanes = schedule["rows"], schedule.get("lanes", 1)
    vectors = schedule.get("columns", lanes) // lanes
    tallest = core.registers // vectors - 1
    yield each_of(
        "rows", [height for height in (rows + 1, rows - 1, tallest - 1, rows - 2, rows // 2) if height <= tallest]
    )
    if "columns" in schedule:
        widths = (count for count in (vectors // 2, 2 * vectors, vectors - 1, vectors + 1) if count > 0)
        yield [
            {"columns": count * lanes, "rows": max(1, min(14, (core.registers - 1) // count - 1))} for count in widths
        ]
    if "unroll" in schedule:
        yield each_of("unroll", [2 * schedule["unroll"], schedule["unroll"] // 2, 1])


def _blocks(schedule: Mapping[str, Any]) -> Iterator[list[Changes]]:
    def scaled(name: str) -> list[Changes]:
        return each_of(name, [2 * schedule[name], schedule[name] // 2, 8 * schedule[name], schedule[name] // 4])

    yield from map(
        scaled, (name for name in ("block_rows", "block_columns", "band", "queries", "keys") if name in schedule)
    )
    if "block_rows" in schedule:
        rows, columns, passes = (schedule[name] for name in ("block_rows", "block_columns", "passes"))
        yield each_of("passes", [passes // 2, 2 * passes, 1, 3 * passes, 4 * passes])
        yield [
            {"block_rows": 4 * rows, "block_columns": max(1, columns // 4)},
            {"block_rows": max(1, rows // 4), "block_columns": 4 * columns},
        ]
    if "work_per_piece" in schedule:
        yield each_of("work_per_piece", [schedule["work_per_piece"] // 4, schedule["work_per_piece"] * 4])
