"""Other schedules for a program's largest kernel, so that one run on a GPU also says which way to tune it."""

import math

from stepwell.errors import InputError
from stepwell.targets import find_target


def candidates(artifact, target, compile_with):
    """Yield the tuner's changes to the schedule, in its order, each with the program that `compile_with` makes of it.

    A change is left out if the device cannot hold it, or if it ends in the same schedule as an earlier one.
    """
    launches = [launch for launch in artifact.main.launches if launch.kernel in artifact.schedules]
    kernel = max(launches, key=lambda launch: math.prod(map(int, launch.loops.split("x")))).kernel
    seen = [artifact.schedules]
    for changes in find_target(target).neighbouring_schedules(artifact.schedules[kernel]):
        try:
            parts = compile_with({kernel: changes})
        except InputError:
            continue
        if parts.artifact.schedules not in seen:
            seen.append(parts.artifact.schedules)
            yield changes, parts
