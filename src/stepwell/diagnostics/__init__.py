"""Dumps and reproducers."""
