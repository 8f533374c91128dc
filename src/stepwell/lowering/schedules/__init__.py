"""Schedules as data: the fields of each family, how they are chosen, and which values are legal."""
