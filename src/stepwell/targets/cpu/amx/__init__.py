"""Intel's matrix unit, AMX: its multiplier, and what runs in its place where the system refuses it."""
