"""The options of a compilation."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from numbers import Real
from pathlib import Path
from typing import Any, Self

from stepwell.errors import InputError

OPT_LEVELS = (0, 1, 2, 3)
PRECISION_BITS = {"bf16": 16, "int8": 8, "int4": 4}  # for each element of a weight
DUMPS = ("stages", "passes", "changes", "failure")


def require_number(name: str, value: Any, kind: type, holds: Callable[[Any], bool], expected: str) -> None:
    """Refuse an argument unless it is None, or a number of some kind for which a function holds."""
    if value is not None and (isinstance(value, bool) or not isinstance(value, kind) or not holds(value)):
        raise InputError(f"{name} must be {expected}, not {value!r}")


@dataclass(frozen=True)
class Options:
    threads: int | None = None
    opt_level: int = 2
    precision: str = "source"
    dynamic_shapes: Any = None
    decompositions: Mapping[Any, Callable[..., Any]] | None = None
    dump_dir: str | Path | None = None
    dump: str = "stages"
    verify_each: bool = False
    schedules: Mapping[str, Mapping[str, Any]] | str | Path | None = None
    transform: str | Path | None = None
    tune: float | None = None

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        known = [field.name for field in fields(cls)]
        for name in given:
            if name not in known:
                raise InputError(f"unknown option {name!r}; the options are {', '.join(sorted(known))}")
        return cls(**given)

    def __post_init__(self) -> None:
        self._require(
            "threads", self.threads is None or (type(self.threads) is int and self.threads > 0), "a positive integer"
        )
        self._require("opt_level", type(self.opt_level) is int and self.opt_level in OPT_LEVELS, "0, 1, 2 or 3")
        self._require("precision", self.precision in ("source", *PRECISION_BITS), "'source', 'bf16', 'int8' or 'int4'")
        self._require(
            "decompositions", isinstance(self.decompositions, Mapping | None), "a mapping from operators to functions"
        )
        self._require("dump_dir", isinstance(self.dump_dir, str | Path | None), "a path")
        self._require("dump", self.dump in DUMPS, f"one of {', '.join(DUMPS)}")
        self._require("dump", self.dump == "stages" or bool(self.dump_dir), "left out unless there is a `dump_dir`")
        self._require("verify_each", isinstance(self.verify_each, bool), "True or False")
        self._require(
            "schedules", isinstance(self.schedules, Mapping | str | Path | None), "a mapping by kernel, or a JSON file"
        )
        self._require("transform", isinstance(self.transform, str | Path | None), "the path of a script")
        require_number("option 'tune'", self.tune, Real, lambda seconds: 0 <= seconds < math.inf, "a number of seconds")

    def _require(self, name: str, holds: bool, expected: str) -> None:
        if not holds:
            raise InputError(f"option {name!r} must be {expected}, not {getattr(self, name)!r}")


@dataclass(frozen=True)
class BackendOptions(Options):
    """The options under `torch.compile`."""

    target: str | None = None  # by default, the device of the tensors
    freeze: bool = False
    strict: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("freeze", "strict"):
            self._require(name, isinstance(getattr(self, name), bool), "True or False")
        self._require("dynamic_shapes", self.dynamic_shapes is None, "left out, in favour of torch.compile's `dynamic`")
        self._require("transform", self.transform is None, "left out under torch.compile: use `stepwell.compile`")
