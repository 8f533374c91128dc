"""Give a command the arguments and options that describe its subject, without listing them in each."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from stepwell.cli import parameters as p
from stepwell.cli.subject import Subject

COMPILING = ("opt_level", "precision", "schedules", "transform", "tune")
DUMPING = ("dump_dir", "dump", "verify_each")
# The annotation and the default of each, by the name that `Subject` takes it under.
_SHARED: dict[str, tuple[Any, Any]] = {
    "source": (p.Source, inspect.Parameter.empty),
    "inputs": (p.Inputs, None),
    "target": (p.Target, "cpu"),
    "threads": (p.Threads, None),
    "opt_level": (p.OptLevel, 2),
    "precision": (p.Precision, "source"),
    "schedules": (p.Schedules, None),
    "transform": (p.Transform, None),
    "tune": (p.Tune, None),
    "sizes": (p.Sizes, None),
    "dump_dir": (p.DumpDir, None),
    "dump": (p.Dump, p.AFTER_STAGES),
    "verify_each": (p.VerifyEach, False),
}


def with_subject(*options: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Make a command's first parameter, a `Subject`, from a source, its inputs and some of the shared options."""
    names = ("source", "inputs", *options)
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    shared = [inspect.Parameter(name, kind, annotation=_SHARED[name][0], default=_SHARED[name][1]) for name in names]

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        _, *own = inspect.signature(command).parameters.values()
        parameters = [*shared[:2], *own, *shared[2:]]
        signature = inspect.Signature(parameters)

        @functools.wraps(command)
        def run(*args: Any, **kwargs: Any) -> None:
            (call := signature.bind(*args, **kwargs)).apply_defaults()
            given = call.arguments
            values = {name: given.pop(name) for name in names}
            command(Subject(**values | ({"dump": values["dump"].value} if "dump" in values else {})), **given)

        run.__signature__ = signature  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate
