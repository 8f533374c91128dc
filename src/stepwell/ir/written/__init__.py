"""Kernels that run as written: upstream's IR, from a script or a file, which Stepwell's schedules leave alone."""
