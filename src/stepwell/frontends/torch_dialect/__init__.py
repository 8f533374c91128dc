"""From the torch dialect to linalg, with PyTorch's exact semantics. Nothing here imports PyTorch.

Each module holds one family of operators, and registers them when it is imported.
"""

from stepwell.frontends.torch_dialect import (  # noqa: F401
    attention,
    bits,
    contractions,
    convolution,
    creation,
    data_dependent,
    grouped_products,
    higher_order,
    indexing,
    normalization,
    pointwise,
    pooling,
    reductions,
    scalars,
    scatter,
    sorting,
    views,
)
