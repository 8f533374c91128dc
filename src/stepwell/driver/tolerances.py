"""How far apart the results of two programs of one model may be, when they only sum in another order."""

# As a share of a result's largest value. Integers must be equal.
TOLERANCES = {"float64": 1e-9, "float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}
