"""From PyTorch to the torch dialect: tracing, decomposition, and what runs in PyTorch instead."""
