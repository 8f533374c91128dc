"""The schedules that a tuner should try next to one of a GPU's."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from stepwell.lowering.schedules.neighbours import Changes, each_of


def gpu_neighbours(schedule: Mapping[str, Any], multipliers: Sequence[str]) -> Iterator[Changes]:
    """The changes to try on a schedule, most of whose sizes are powers of two. The fields left out move to suit."""
    if schedule.get("multiplier") in multipliers:
        for name in sorted({*multipliers} - {schedule["multiplier"]}):
            yield {"multiplier": name}
    if "stages" in schedule:
        yield from each_of("stages", [schedule["stages"] + 1, schedule["stages"] - 1])
    sizes = {name: value for name, value in schedule.items() if isinstance(value, int) and name != "stages"}
    for factor in (2, 4):
        for name, value in sizes.items():
            yield from each_of(name, [value * factor, value // factor])
    if "columns" in sizes:
        for rows, columns in itertools.product((1, 4), repeat=2):
            yield {"rows": sizes["rows"] * rows // 2, "columns": sizes["columns"] * columns // 2}
