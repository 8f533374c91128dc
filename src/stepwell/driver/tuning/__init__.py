"""Search for faster schedules by timing them on this machine."""
