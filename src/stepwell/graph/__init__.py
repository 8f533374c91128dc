"""The passes that all targets share, from the `linalg` stage to `kernels`. Each changes a `Function` in place."""
