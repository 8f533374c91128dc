"""An array library that builds linalg. Each framework's operators are written in it, with their own semantics."""
