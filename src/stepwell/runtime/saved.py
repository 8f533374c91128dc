"""All that a program is made of, to and from the contents of a `.stepwell` file."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any, Self

from stepwell.errors import InputError
from stepwell.runtime import manifest
from stepwell.runtime.arrays import Bytes, numpy_dtype
from stepwell.runtime.artifact import Artifact
from stepwell.runtime.container import Block
from stepwell.runtime.signature import Signature

_PROGRAM = "program"
_RANDOM_PROGRAM = "code that takes a random key"  # a release that would not give it one refuses this kind
GENERATOR = "a generator"  # a program's contents with more in the manifest, and with one more block


@dataclass(frozen=True)
class Saved:
    artifact: Artifact
    signature: Signature
    weights: Sequence[Bytes]
    state: Sequence[Bytes]
    prepared: bool  # false for the source's own weights, as when the machine that compiled the code cannot run it

    def typed_state(self) -> dict[str, Any]:
        """A copy of the state, as arrays by name."""
        return {
            spec.name: block.copy().view(numpy_dtype(spec.dtype)).reshape([int(size) for size in spec.shape])
            for spec, block in zip(self.signature.state, self.state)
        }

    def pack(self) -> tuple[dict[str, Any], list[Block]]:
        contents = {
            "kind": _RANDOM_PROGRAM if self.signature.is_random else _PROGRAM,
            "stepwell": version("stepwell"),
            "artifact": manifest.write_artifact(self.artifact),
            "signature": manifest.write_signature(self.signature),
            "prepared": self.prepared,
        }
        return contents, [*self.artifact.code, *self.state, *self.weights]

    @classmethod
    def unpack(cls, contents: dict[str, Any], blocks: list[Bytes], name: str) -> Self:
        if contents["kind"] not in (_PROGRAM, _RANDOM_PROGRAM):
            raise InputError(f"{name} holds {contents['kind']}, not a program")
        artifact = manifest.read_artifact(contents["artifact"], blocks)
        signature, rest = manifest.read_signature(contents["signature"]), blocks[len(artifact.code) :]
        count = len(signature.state)
        return cls(artifact, signature, rest[count:], rest[:count], contents["prepared"])

    @classmethod
    def of_step(cls, contents: dict[str, Any], blocks: list[Bytes]) -> Self:
        """The program in a saved generator."""
        return cls.unpack(contents | {"kind": _PROGRAM}, blocks[:-1], "")
