"""Passes and code generation run in worker processes, so that a crash or a hang there spares the caller."""
