"""A program as one object file, which C calls without Python."""
