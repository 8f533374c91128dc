"""The shared steps that a target composes: schedules, tiles, vectors, multipliers, buffers and the memory plan."""
