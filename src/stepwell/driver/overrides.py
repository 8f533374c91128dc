"""Read the option `schedules`: fields by kernel, as a mapping or as a JSON file of one."""

import json
import operator
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from stepwell.errors import InputError
from stepwell.runtime.artifact import Schedules
from stepwell.runtime.files import read_source

_MOST = 2**63 - 1  # that an attribute holds


def read_overrides(given: Mapping[str, Any] | str | Path | None) -> Schedules:
    """Read the option and check its form. The fields themselves are checked by each kernel's family."""
    if given is None:
        return {}
    where = "option 'schedules'" if isinstance(given, Mapping) else str(given)
    try:
        data = given if isinstance(given, Mapping) else json.loads(read_source(Path(given)))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{where} is not valid JSON: {error}") from None
    if not isinstance(data, Mapping):
        raise InputError(f"{where} must map the names of kernels to their fields, as `program.schedules` does")
    for kernel, fields in data.items():
        if not isinstance(fields, Mapping) or not all(isinstance(name, str) and name for name in (kernel, *fields)):
            raise InputError(f"{where}: the schedule of kernel {kernel} must map names to values, not be {fields!r}")
    return {kernel: {name: _as_field(value) for name, value in fields.items()} for kernel, fields in data.items()}


def _as_field(value: Any) -> int | bool | str:
    """Convert a field's value. Anything but an integer, a flag or a name becomes text, which its check refuses."""
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, str):
        return value
    try:
        number = operator.index(value)
    except TypeError:
        return f"{value} ({type(value).__name__})"
    return number if abs(number) <= _MOST else f"{number} (too large)"
