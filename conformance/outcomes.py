"""How a case can end."""

PASS, UNSUPPORTED, NOT_CAPTURED, NOT_APPLICABLE = "pass", "unsupported", "not captured", "not applicable"
WRONG, ERROR, CRASH = "wrong", "error", "crash"
EXACT = "exact"  # differs from the expected values, but not from the reference in float64
RANDOM = "random"  # has the expected shapes and types; its expected values are draws of NumPy's generator
FAULTS = (WRONG, ERROR, CRASH)


def first_line(error):
    return str(error).partition("\n")[0]
