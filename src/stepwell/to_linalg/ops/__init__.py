"""The library of operations that all the conversions share. They have PyTorch's semantics, and do not import it.

Each module holds one family of operators, and registers them when it is imported.
"""

from stepwell.to_linalg.ops import (  # noqa: F401
    attention,
    bits,
    contractions,
    convolution,
    creation,
    data_dependent,
    grouped_products,
    indexing,
    normalization,
    pointwise,
    polynomials,
    pooling,
    reductions,
    sampling,
    scatter,
    sorting,
    suppression,
    views,
)
