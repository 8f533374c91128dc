"""Matmuls and convolutions, staged through shared memory."""
