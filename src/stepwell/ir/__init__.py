"""Helpers over the MLIR bindings, and the view through which passes read and write structured operations."""
