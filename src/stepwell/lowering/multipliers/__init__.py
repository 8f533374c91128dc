"""Multipliers: the ways in which a processor multiplies a register tile, and the pass that applies them."""
