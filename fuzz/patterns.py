"""Values that show what normal noise hides: an element that reaches results whose formulas do not name it."""

import math

import torch

OUTLIER = {torch.float16: 1e3}  # in other types it is a million


def _noise(operand, generator):
    if operand.dtype.is_floating_point:
        return torch.randn(operand.shape, generator=generator).to(operand.dtype)
    if operand.dtype == torch.bool:
        return torch.rand(operand.shape, generator=generator) < 0.7
    low, high = (0, operand.limit) if operand.limit else _range(operand.dtype)
    return torch.randint(low, high, operand.shape, generator=generator).to(operand.dtype)


def _range(dtype):
    return torch.iinfo(dtype).min, torch.iinfo(dtype).max + 1


def _anywhere(values, generator):
    return tuple(torch.randint(size, (), generator=generator).item() for size in values.shape)


def _blank(values, generator):
    """Zeros, but for a box."""
    corners = zip(_anywhere(values, generator), _anywhere(values, generator))
    box, blank = tuple(slice(min(ends), max(ends) + 1) for ends in corners), torch.zeros_like(values)
    blank[box] = values[box]
    return blank


def _with_one(values, generator, value):
    values[_anywhere(values, generator)] = value
    return values


def _one_hot(values, generator):
    return _with_one(torch.zeros_like(values), generator, 1)


def _outlier(values, generator):
    """One huge float, or else integers that are all at the ends of their range, where an instruction may saturate."""
    if values.is_floating_point():
        return _with_one(values, generator, OUTLIER.get(values.dtype, 1e6))
    if values.dtype == torch.bool:
        return values
    low, high = _range(values.dtype)
    return torch.where(values % 4 == 0, low, high - 1).to(values.dtype)


def _nan(values, generator):
    return _with_one(values, generator, math.nan) if values.is_floating_point() else values


PATTERNS = {
    "noise": lambda values, generator: values,
    "blank": _blank,
    "one-hot": _one_hot,
    "outlier": _outlier,
    "NaN": _nan,
}


def fill(operands, pattern, generator):
    """Values for operands: noise, with the pattern on one of those that are data."""
    values = [_noise(operand, generator) for operand in operands]
    candidates = [number for number, operand in enumerate(operands) if operand.is_data]
    if candidates:
        chosen = candidates[torch.randint(len(candidates), (), generator=generator)]
        values[chosen] = PATTERNS[pattern](values[chosen], generator)
    return values
