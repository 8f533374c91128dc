"""Convert the torch dialect to linalg. Most of PyTorch's operators are in `to_linalg/ops/`, which is shared."""

from stepwell.to_linalg.ops.lowering import LOWERINGS
from stepwell.to_linalg.torch import generation, higher_order, quantized, scalars  # noqa: F401  (they register)

__all__ = ["LOWERINGS"]
