"""The runtime of the CPU target."""
