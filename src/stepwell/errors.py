"""The exceptions that Stepwell raises."""


class StepwellError(Exception):
    """The base of every error of ours."""


class CompileError(StepwellError):
    """A model could not be compiled."""


class UnsupportedError(CompileError):
    """A model uses an operator or a type that Stepwell lacks."""


class InvalidModelError(CompileError):
    """A model breaks its framework's rules."""


class InputError(StepwellError):
    """An input or an option is not what was expected."""


class FileError(InputError, OSError):
    """A file could not be written."""


class RunError(StepwellError, RuntimeError):
    """A check failed while a program ran."""


class RunIndexError(RunError, IndexError):
    """An index was out of range while a program ran."""
