"""Our own decompositions, for operators that PyTorch has none for. They run after functionalization: no mutation.

Each module holds one family of operators, and registers them when it is imported. A rewrite that returns
`NotImplemented` leaves its operator in the graph, where it is refused.
"""

from stepwell.frontends.pytorch.rewrites import (  # noqa: F401
    arithmetic,
    embedding,
    gpu_attention,
    gpu_cells,
    gpu_others,
    grid_sample,
    layers,
    linear_algebra,
    lstm,
    packed_products,
    quantization,
    resampling,
    special,
    statistics,
    transformer,
    updates,
)
