"""The public interface for writing a target. `docs/new-target.md` walks through it.

targets     what a target provides, and the CPU target to build on
patterns    reading, matching and rewriting operations
schedules   emitting a kernel's loops
multipliers an instruction that multiplies a register tile
runtime     what runs the code; the only one that does not import MLIR
"""
