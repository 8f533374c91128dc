"""Move what must run as written out of `main` into kernels, so that the rest is linalg on tensors."""
