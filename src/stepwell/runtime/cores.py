"""How many cores this process may use."""

import loky


def available_cores() -> int:
    """The fewest that the machine, the affinity mask and the cgroup's quota allow."""
    return int(loky.cpu_count())
