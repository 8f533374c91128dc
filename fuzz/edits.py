"""Change the fields of schedules at random. Whatever a family's validator lets through must give right results."""

from contextlib import suppress
from unittest.mock import patch

from stepwell import InputError
from stepwell.ir.loops import poly
from stepwell.lowering.schedules.families import checked_schedule, default_fields
from stepwell.lowering.schedules.fields import Fields
from stepwell.targets.gpu.families import GpuFamily

TRIES = 8  # for each kernel
MOST_GPU_THREADS = 1 << 21  # in one launch, which are a few seconds under emulation
_NAMES = (
    "none",
    "fma",
    "pmaddwd",
    "vpdpbusd",
    "sdot",
    "vdpbf16ps",
    "amx",
    "smmla",
    "bfdot",
    "bfmmla",
    "rows",
    "elementwise",
)


def other_value(choose, value):
    """A value for a field: mostly one near its own, and now and then one that is far off or of another type."""
    if choose.random() < 0.05:
        return choose.choice((0, -1, 2**31, 2**70, 1.5, None, True, "many", [1]))
    if isinstance(value, bool):
        return not value
    if isinstance(value, str):
        return choose.choice(_NAMES)
    return choose.choice((1, 2, 3, 4, 8, 16, 24, value - 1, value + 1, value // 2, value * 2, value * 3))


def editing_schedules(choose):
    """While this is entered, a compilation in this process makes some legal edits to each schedule that it chooses."""

    def edited_fields(family):
        fields = default_fields(family)
        for name in choose.choices(list(fields), k=TRIES):
            edited = fields | {name: other_value(choose, fields[name])}
            with suppress(InputError):
                checked_schedule(family, Fields("kernel", edited))
                fields = edited
        return fields

    return patch("stepwell.lowering.choose_schedules.default_fields", edited_fields)


def editing_gpu_schedules(choose):
    """The same for a GPU, whose families list all their legal schedules. Each is as likely as any other.

    One that gives each result a whole block is drawn only for few results, since an emulator runs every thread.
    """

    def edited_fields(family):
        threads = [poly.estimate(schedule.blocks) * schedule.threads for schedule in family.schedules]
        most = max(MOST_GPU_THREADS, threads[0])
        return dict(choose.choice([s for s, count in zip(family.schedules, threads) if count <= most]).describe())

    return patch.object(GpuFamily, "choose", edited_fields)
