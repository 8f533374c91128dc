"""Trace one step of a causal language model of transformers, for a `Generator`."""
