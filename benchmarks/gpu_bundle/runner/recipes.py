"""A tensor as a few numbers of JSON, from which a seed makes another like it."""

import torch

MOST_CARRIED = 4096  # An integer tensor of up to this many elements keeps its values, since they may be indices.


def recipe_of(tensor, least_deviation=0.0):
    """Describe a tensor. Floats that deviate less than `least_deviation`, as an untrained bias does, get that much."""
    recipe = {"shape": list(tensor.shape), "dtype": str(tensor.dtype).removeprefix("torch.")}
    if tensor.numel() <= (1 if tensor.is_floating_point() else MOST_CARRIED):
        return recipe | {"values": tensor.flatten().tolist()}
    if not tensor.is_floating_point():
        return recipe | {"low": int(tensor.min()), "high": int(tensor.max())}
    deviation, mean = map(float, torch.std_mean(tensor.detach().float()))
    if deviation < least_deviation:
        return recipe | {"mean": mean, "deviation": least_deviation}
    return recipe | {"mean": mean, "deviation": deviation, "low": tensor.min().item(), "high": tensor.max().item()}


def make_tensor(recipe, generator, shuffled=False):
    """Make a tensor on the CPU. With `shuffled`, values that the recipe carries come in a new order."""
    shape, dtype = recipe["shape"], getattr(torch, recipe["dtype"])
    if "values" in recipe:
        values = torch.tensor(recipe["values"], dtype=dtype)
        return (values[torch.randperm(len(values), generator=generator)] if shuffled else values).reshape(shape)
    if not dtype.is_floating_point:
        return torch.randint(recipe["low"], recipe["high"] + 1, shape, generator=generator, dtype=dtype)
    values = torch.empty(shape).normal_(recipe["mean"], recipe["deviation"], generator=generator)
    return (values.clamp_(recipe["low"], recipe["high"]) if "low" in recipe else values).to(dtype)
