"""Attention as one kernel, with an online softmax, so that no more than a step's scores ever exist."""
