"""What the compiler produces: code, and what a runtime must know to call it."""

from dataclasses import dataclass, field
from typing import TypeAlias

from stepwell.errors import InputError, RunError, RunIndexError, StepwellError

Schedules: TypeAlias = dict[str, dict[str, int | bool | str]]  # fields by kernel


@dataclass(frozen=True)
class Launch:
    kernel: str
    loops: str  # the sizes of its largest operation
    source: str


@dataclass(frozen=True)
class Check:
    error: str
    message: str

    def exception(self) -> StepwellError:
        return {"IndexError": RunIndexError, "InputError": InputError}.get(self.error, RunError)(self.message)


@dataclass(frozen=True)
class Entry:
    """What a runtime must know of one host function, `main` or `prepare`, to call it."""

    symbols: tuple[int, ...]  # for each, a value in its range: one that depends on data has it until it is measured
    input_ranks: tuple[int, ...]
    output_ranks: tuple[int, ...]
    output_bytes: tuple[int, ...]  # this and `live_bytes` are for typical sizes, if any dimension is open
    kept: tuple[int, ...]  # the weights that it reads as they are; the results of `prepare` follow them
    live_bytes: int
    launches: tuple[Launch, ...]
    stops: tuple[Check | None, ...]  # the checks in order, with None for each measurement of sizes
    overwrites: tuple[tuple[int, int], ...] = ()  # an output, and the input whose address it may be given


@dataclass(frozen=True)
class Artifact:
    device: str
    requirements: tuple[str, ...]
    imports: tuple[str, ...]  # the runtime's functions that the code calls
    code: tuple[bytes, ...]
    main: Entry
    prepare: Entry | None
    schedules: Schedules = field(default_factory=dict, compare=False)  # of the kernels that `main` launches
    # What each weight of `main` holds, such as "float32" or "int4". It is empty in a file that does not say.
    weight_types: tuple[str, ...] = field(default=(), compare=False)
