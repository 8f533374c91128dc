"""What the simulated chip did, and when."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from stepwell.targets.npu.runtime.chip import Chip

KERNELS, MATRIX, VECTOR = "kernels", "matrix unit", "vector unit"
FROM_DRAM, TO_DRAM, ON_CHIP = "DMA from DRAM", "DMA to DRAM", "DMA on chip"
_TRACKS = (KERNELS, MATRIX, VECTOR, FROM_DRAM, ON_CHIP, TO_DRAM)


class Event(NamedTuple):
    track: str
    name: str
    start: int
    cycles: int


@dataclass
class Timeline:
    """The cycles and events of launches. They follow one another at once: the host's time is not simulated."""

    chip: Chip
    cycles: int = 0
    multiply_adds: int = 0
    peak_bytes: dict[str, int] = field(default_factory=dict)
    events: list[Event] = field(default_factory=list)
    launches: Counter[int] = field(default_factory=Counter)  # the cycles of each, by its number

    @property
    def seconds(self) -> dict[int, float]:
        return {number: cycles / (self.chip.megahertz * 1e6) for number, cycles in self.launches.items()}

    def busy(self, track: str = MATRIX) -> float:
        """The share of the cycles in which a unit works."""
        return sum(event.cycles for event in self.events if event.track == track) / max(self.cycles, 1)

    @property
    def figures(self) -> dict[str, float]:
        busy = {f"{track.lower().replace(' ', '_')}_busy": self.busy(track) for track in _TRACKS[1:]}
        peaks = {f"{name.lower()}_peak_bytes": size for name, size in self.peak_bytes.items()}
        return {"cycles": self.cycles, "multiply_adds": self.multiply_adds, **busy, **peaks}

    def __str__(self) -> str:
        return (
            f"Simulated NPU: {self.cycles:,} cycles for {self.multiply_adds:,} multiply-adds; "
            f"the matrix unit is busy for {self.busy():.1%} of them"
        )

    def trace(self) -> dict[str, Any]:
        """The events in the Trace Event format, whose times are microseconds."""
        rate = self.chip.megahertz
        names = [{"ph": "M", "pid": 1, "name": "process_name", "args": {"name": "NPU (simulated)"}}]
        names += [
            {"ph": "M", "pid": 1, "tid": number, "name": "thread_name", "args": {"name": track}}
            for number, track in enumerate(_TRACKS, 1)
        ]
        events = [
            {"ph": "X", "pid": 1, "tid": _TRACKS.index(track) + 1, "cat": "simulated", "name": name}
            | {"ts": start / rate, "dur": cycles / rate, "args": {"simulated cycles": cycles}}
            for track, name, start, cycles in self.events
            if cycles
        ]
        return {"traceEvents": names + events, "displayTimeUnit": "ns", "otherData": {"simulated": self.figures}}
