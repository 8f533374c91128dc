"""The error of the vector math in ULP, over every STEP-th f32: `python -m benchmarks.math_error [STEP]`."""

import sys

import torch

import stepwell

FUNCTIONS = {
    "exp": torch.exp,
    "log": torch.log,
    "tanh": torch.tanh,
    "erf": torch.erf,
    "sin": torch.sin,
    "cos": torch.cos,
}
CHUNK = 1 << 22


def greatest_error(function, step):
    """Over every `step`-th bit pattern, against the same function in f64. Special values must match exactly."""
    program = stepwell.compile(function, (torch.zeros(9),), dynamic_shapes=({0: torch.export.Dim("n")},))
    worst = 0.0
    for start in range(-(2**31), 2**31, CHUNK * step):
        x = torch.arange(start, min(start + CHUNK * step, 2**31), step).int().view(torch.float32)
        actual, exact = program(x), function(x.double())
        rounded = exact.float()
        finite = rounded.isfinite()
        torch.testing.assert_close(actual[~finite], rounded[~finite], rtol=0, atol=0, equal_nan=True)
        unit = torch.exp2((exact.abs().clamp(min=2.0**-126).log2().floor()) - 23)
        errors = torch.where(finite, (actual.double() - exact).abs() / unit, 0)
        worst = max(worst, errors.nan_to_num(nan=torch.inf).max().item())
    return worst


if __name__ == "__main__":
    for name, function in FUNCTIONS.items():
        print(
            f"{name}: {greatest_error(lambda x: function(x), int(sys.argv[1]) if sys.argv[1:] else 61):.2f} ULP",
            flush=True,
        )
