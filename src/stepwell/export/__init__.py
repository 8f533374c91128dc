"""Write the `linalg` stage as StableHLO, for other compilers to consume."""
