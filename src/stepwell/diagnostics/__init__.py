"""Dumps, reproducers, and the reports that say what the compiler did."""
