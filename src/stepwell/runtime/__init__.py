"""Loading and calling compiled code. Nothing here imports MLIR or a framework."""
