"""The shared steps that a target composes: tiling, vectorization, bufferization and the memory plan."""
