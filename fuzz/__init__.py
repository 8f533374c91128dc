"""A sweep of every kernel family through every small size, for every CPU variant: `python -m fuzz --help`."""
