"""Helpers over MLIR's Python bindings."""
