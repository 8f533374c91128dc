"""What the compiler reads from the `kernels` stage for the runtime."""

import ast
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple, Self

from stepwell.runtime import manifest
from stepwell.runtime.artifact import Entry
from stepwell.runtime.signature import Signature


class WideWeight(NamedTuple):
    """A large weight that a program holds as floats."""

    source: int  # its number among the source's weights
    shape: str
    bits: int


@dataclass(frozen=True)
class Description:
    main: Entry
    prepare: Entry | None
    signature: Signature  # flat, and empty unless the function names its inputs and outputs
    weight_bytes: tuple[int, ...]  # of each of the source's weights
    weight_types: tuple[str, ...] = ()  # as an `Artifact` has them
    wide_weights: tuple[WideWeight, ...] = ()

    def to_data(self) -> dict[str, Any]:
        return {
            "main": asdict(self.main),
            "prepare": self.prepare and asdict(self.prepare),
            "signature": manifest.write_signature(self.signature),
            "weight_bytes": self.weight_bytes,
            "weight_types": self.weight_types,
            "wide_weights": list(map(list, self.wide_weights)),
        }

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> Self:
        main, prepare = (data[name] and manifest.read_entry(data[name]) for name in ("main", "prepare"))
        signature, types = manifest.read_signature(data["signature"]), tuple(data.get("weight_types", ()))
        wide = tuple(WideWeight(*fields) for fields in data.get("wide_weights", ()))
        return cls(main, prepare, signature, tuple(data["weight_bytes"]), types, wide)

    def to_text(self) -> str:
        """The description as a Python literal, which reads better than JSON inside MLIR's quotes."""
        return repr(self.to_data())

    @classmethod
    def from_text(cls, text: str) -> Self:
        return cls.from_data(ast.literal_eval(text))
