"""What the object file and its header must agree on."""

import enum
import re
from dataclasses import dataclass

from stepwell.runtime.artifact import Entry
from stepwell.runtime.signature import Signature, TensorSpec


class Status(enum.IntEnum):
    """The statuses that a call returns to C. Any positive status is the number of a check that failed."""

    OK = 0
    NO_FILE = -1
    WRONG_WEIGHTS = -2
    NO_MEMORY = -3
    BAD_SIZE = -4
    WRONG_PROCESSOR = -5
    NO_RANDOM_KEY = -6


@dataclass(frozen=True)
class WeightsFile:
    size: int
    checksum: bytes  # its last bytes
    state: tuple[int, ...]  # these two are offsets
    weights: tuple[int, ...]


@dataclass(frozen=True)
class Interface:
    prefix: str  # of every name that C sees
    requirements: tuple[str, ...]
    signature: Signature
    main: Entry
    prepare: Entry | None
    file: WeightsFile

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self.signature.inputs + self.signature.state

    def allocates(self, output: TensorSpec) -> bool:
        """Whether the call makes room for an output, because the caller may not be able to know its size."""
        return None in self.main.stops and is_open(output)

    def foreseen(self) -> list[int]:
        """The outputs whose shapes are open, and follow from the sizes."""
        return [n for n, spec in enumerate(self.signature.outputs) if is_open(spec) and not self.allocates(spec)]

    def messages(self) -> dict[int, str]:
        sizes = ", ".join(f"{symbol.name} from {symbol.low} to {symbol.high}" for symbol in self.signature.symbols)
        return {
            Status.OK: "no error",
            Status.NO_FILE: "the weights file cannot be read; errno says why",
            Status.WRONG_WEIGHTS: "the weights file is truncated, or was not written with this object file",
            Status.NO_MEMORY: "out of memory",
            Status.BAD_SIZE: f"a size is out of its range: {sizes}",
            Status.WRONG_PROCESSOR: f"this program needs a processor with {', '.join(self.requirements[1:])}",
            Status.NO_RANDOM_KEY: "the system gave no random bits; errno says why",
        } | {number: stop.message for number, stop in enumerate(self.main.stops, 1) if stop}


def is_open(spec: TensorSpec) -> bool:
    return any(isinstance(size, str) for size in spec.shape)


def identifier(name: str) -> str:
    plain = re.sub(r"[^0-9A-Za-z]+", "_", name).strip("_")
    return plain if plain[:1].isalpha() else f"model_{plain}".rstrip("_")
