"""Compile the llvm dialect to object code."""
