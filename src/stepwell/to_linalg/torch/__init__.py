"""Convert the torch dialect to linalg. Most of PyTorch's operators are in `to_linalg/ops/`, which is shared."""

from stepwell.to_linalg.ops.lowering import LOWERINGS
from stepwell.to_linalg.torch import generation, higher_order, linear_algebra, quantized, random_operators, scalars  # noqa: F401  (they register)
from stepwell.to_linalg.torch.complex_tensors import COMPLEX_LOWERINGS

__all__ = ["COMPLEX_LOWERINGS", "LOWERINGS"]
