"""The description of the chip, which the compiler and the simulator both read."""

import re
import tomllib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, Self

from stepwell.sdk.runtime import InputError

_SETTING = re.compile(r"\s*(\w+)\s*=\s*([^,=/\\]*?)\s*")
_SIZE = re.compile(r"(\d{1,18})\s*(?:([kmg])ib)?", re.IGNORECASE)


@dataclass(frozen=True)
class Chip:
    dram_bytes: int = 4 << 30
    l2_bytes: int = 4 << 20
    l1_bytes: int = 448 << 10
    # Bandwidths are bytes a cycle, and latencies are cycles. DRAM's pair applies to any transfer that touches DRAM.
    dram_bandwidth: int = 128
    dram_latency: int = 200
    l2_bandwidth: int = 256
    l2_latency: int = 20
    # In a cycle the matrix unit multiplies `rows x depth` by `depth x columns`.
    matrix_rows: int = 16
    matrix_columns: int = 16
    f16_depth: int = 16
    int8_depth: int = 32
    vector_lanes: int = 256
    megahertz: int = 1000
    # The simulator ignores the rest, which only steer the compiler.
    minimum: int = 16  # the least M, N and K for which the transfers pay
    tile_m: int = 128
    tile_n: int = 128
    tile_k: int = 256
    double_buffering: bool = True

    def __post_init__(self) -> None:
        for field in fields(self):
            value, least = getattr(self, field.name), 0 if field.name.endswith("latency") else 1
            if type(value) is not field.type or (field.type is int and not least <= value < 2**62):
                expected = "true or false" if field.type is bool else f"a whole number of at least {least}"
                raise InputError(f"the NPU's `{field.name}` must be {expected}, not {value!r}")

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read a description from text of the form `name=value,...`, or else from the TOML file that the text names."""
        matches = [_SETTING.fullmatch(part) for part in text.split(",") if text]
        if all(matches):
            return cls.of({match[1]: match[2] for match in matches if match})
        try:
            return cls.of(tomllib.loads(Path(text).read_text(encoding="utf-8-sig")))
        except (OSError, ValueError) as error:
            raise InputError(
                f"cannot read the NPU's description {text!r}: {error}. Give a TOML file, or `npu:name=value,...`"
            ) from None

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Self:
        known = [field.name for field in fields(cls)]
        for name in settings:
            if name.lower() not in known:
                raise InputError(f"the NPU has no setting {name!r}; its settings are {', '.join(known)}")
        return cls(**{name.lower(): _value(value) for name, value in settings.items()})

    def text(self, whole: bool = False) -> str:
        """The description as `parse` reads it: every setting if `whole`, or else those that are not the default."""
        default = asdict(Chip())
        return ",".join(f"{k}={str(v).lower()}" for k, v in asdict(self).items() if whole or v != default[k])

    def depth(self, element_bytes: int) -> int:
        return self.int8_depth if element_bytes == 1 else self.f16_depth


def _value(given: Any) -> Any:
    if not isinstance(given, str):
        return given
    if size := _SIZE.fullmatch(given):
        return int(size[1]) << 10 * " kmg".index((size[2] or " ").lower())
    return {"true": True, "false": False}.get(given.lower(), given)
