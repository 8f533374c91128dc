"""A check that travels: a folder of compiled programs, and a script that checks and times them on another machine.

The modules here build the folder. `runner/` is copied into it, and imports only PyTorch, NumPy and Stepwell's runtime.
"""
