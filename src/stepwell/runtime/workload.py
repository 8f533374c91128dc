"""The calls of a program by which it is tuned, as plain bytes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stepwell.runtime.arrays import Bytes


class Call(NamedTuple):
    symbols: tuple[int, ...]
    inputs: Sequence[Bytes]


@dataclass(frozen=True)
class Workload:
    calls: Sequence[Call]
    result_types: Sequence[str]
    weights: Sequence[Bytes]  # the source's, without those that are constants in the IR
    threads: int
