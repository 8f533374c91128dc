"""Run programs on a GPU."""
