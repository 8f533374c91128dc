"""Runs a compilation: the list of stages, the worker processes, the cache, and dumps and reproducers."""
