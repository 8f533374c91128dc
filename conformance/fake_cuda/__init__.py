"""A GPU that is not there, on which PyTorch traces as it would on a real one."""
