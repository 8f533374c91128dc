"""The attributes in which a module records how far it has come, so that its text can be compiled onward."""

from torch_mlir import ir

STAGE = "stepwell.stage"  # the last stage that it has completed
PASS = "stepwell.pass"  # if it is part of the way to the next: the last pass that has run
TARGET = "stepwell.target"
OPT_LEVEL = "stepwell.opt_level"
WEIGHTS = "stepwell.weights"  # the name of the file beside it that holds its weights
DESCRIPTION = "stepwell.description"  # after `kernels`: what the runtime must know, which the IR no longer says


def mark(module: ir.Module, name: str) -> str:
    """The value of one of these attributes as text, or an empty string if the module lacks it."""
    return str(getattr(module.operation.attributes.get(name), "value", ""))
