"""Where a bundle keeps what, and how its cases are picked by name."""

import fnmatch

INDEX = "bundle.json"  # says how the bundle was built, and lists its cases with their programs
CASES = "cases"  # has a folder for each case, with its programs and the next two files
TENSORS = "tensors.json"  # the recipes of the weights and the inputs
REFERENCE = "reference.py"  # the model, as calls of PyTorch's operators
WITHOUT_WEIGHTS = "a program without its weights"  # the kind of a bundle's files, which `stepwell.load` thus refuses
OWN_SCHEDULE = "stepwell"  # the name of the program whose schedules the compiler chose


def matching(names, patterns):
    """The names that match any of some shell patterns, or all if there is none. Each pattern must match a name."""
    for pattern in patterns:
        if not fnmatch.filter(names, pattern):
            raise SystemExit(f"no case matches {pattern!r}; the cases are {', '.join(names)}")
    return [name for name in names if not patterns or any(fnmatch.fnmatch(name, pattern) for pattern in patterns)]
