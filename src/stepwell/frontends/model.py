"""What a front end hands to the compiler."""

from dataclasses import dataclass

from stepwell.runtime.arrays import Bytes
from stepwell.runtime.signature import Signature


@dataclass(frozen=True)
class Model:
    """The `input` stage's function takes the signature's symbols, its inputs, the state, and then the weights.

    It returns the signature's outputs, and then a new value for each input or piece of state that it updates.
    """

    bytecode: bytes
    signature: Signature
    weights: list[Bytes]  # these and `state` may share memory with the source
    state: list[Bytes]
