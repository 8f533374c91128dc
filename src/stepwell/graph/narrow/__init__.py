"""Passes that make tensors narrow, and that keep narrow weights so."""
