"""Import JAX functions and exported artifacts, as StableHLO."""
