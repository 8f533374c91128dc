"""Bound each element's error by the inputs that it depends on.

The reference runs again in f64, with each operand moved by a small random share of itself. How far an element then
moves is how far rounding may move it. One that depends only on zeros does not move, and must be exact.
"""

import torch

# The share by which operands move: many roundings of the wide types, and a few of the narrow ones.
SHARES = {torch.float64: 1e-13, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
MARGIN = 4  # times the largest movement
MOST_TRIALS = 12  # one trial may by chance leave an element almost where it was
# Rounding may move an operand by any smaller amount too, and a large step can jump over a dip such as SiLU's.
SMALLER_TRIALS = [4.0**-power for power in range(1, 9)]
FLUSHED = 1e-30  # a result this small may have passed through a denormal
LEAST_HALF = 1e-6  # f16 has few bits below this


def _movements(operands, values, share, generator):
    for operand, value in zip(operands, values):
        if value.is_floating_point():
            size = value.double().nan_to_num(0).abs()
            size = size.max() if operand.is_shared_scale else size
            yield share * size * torch.randn(value.shape, generator=generator, dtype=torch.float64)
        else:
            yield None


def _trials(operands, values, share):
    """Yield the values, moved in one way after another that rounding might.

    The last trials move one operand alone, and put at 0 what its shared scale rounds to 0. That cancels a huge term
    exactly, which no random movement does, and can leave a result in a dip.
    """
    generator = torch.Generator().manual_seed(0)

    def moved_by(fractions):
        for fraction in fractions:
            steps = list(_movements(operands, values, share * fraction, generator))
            for sign in (1, -1):  # both ways, so that an element on the edge of a ReLU or a tie crosses it
                yield [value if step is None else value.double() + sign * step for value, step in zip(values, steps)]

    yield from moved_by([1] * MOST_TRIALS + SMALLER_TRIALS)
    for number, (operand, value) in enumerate(zip(operands, values)):
        if operand.is_shared_scale and value.is_floating_point():
            is_small = value.abs() < share / 2 * value.nan_to_num(0).abs().max()
            for moved in moved_by([1] * MOST_TRIALS):
                yield [*values[:number], moved[number].masked_fill(is_small, 0), *values[number + 1 :]]


def first_fault(results, reference, operands, values, share):
    """Describe the first element that is out of its bound, or return None. `reference` maps values to results."""
    expected = reference(values)
    if [result.shape for result in results] != [result.shape for result in expected]:
        return f"the shapes are {[tuple(r.shape) for r in results]}, not {[tuple(r.shape) for r in expected]}"
    floor = LEAST_HALF if any(value.dtype == torch.float16 for value in values) else FLUSHED
    is_rounded = torch.cat([torch.full((result.numel(),), result.is_floating_point()) for result in results])
    actual, expected = _flat(results), _flat(expected)
    is_equal = (actual == expected) | (actual.isnan() & expected.isnan())
    error = (actual - expected).abs()
    bound = torch.where(is_rounded & expected.isfinite() & (expected != 0), share * expected.abs() + floor, 0)
    for moved in _trials(operands, values, share):
        if (is_equal | (error <= bound)).all():
            break
        distance = (_flat(reference(moved)) - expected).abs()
        bound = torch.fmax(bound, MARGIN * distance.where(is_rounded, 0))  # a position or a flag must be exact
    wrong = (~is_equal & ~(error <= bound)).nonzero().flatten().tolist()
    if not wrong:
        return None
    first = wrong[0]
    return (
        f"{len(wrong)} of {len(actual)} elements are wrong: "
        f"number {first} is {actual[first]:.9g}, not {expected[first]:.9g} ± {bound[first]:.2g}"
    )


def _flat(results):
    return torch.cat([result.double().flatten() for result in results])
