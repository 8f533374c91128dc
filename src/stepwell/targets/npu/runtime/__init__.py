"""The simulated NPU. Nothing here imports MLIR."""
