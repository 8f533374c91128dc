"""What the zoo needs of a library's architecture: a small model with telling weights, and inputs of two sizes."""

from dataclasses import dataclass

import torch
from torch import nn

MOST_PARAMETERS = 100_000_000


@dataclass
class Instance:
    model: nn.Module
    inputs: dict  # by name
    other_inputs: dict  # larger along each dimension that is open

    @property
    def dynamic_shapes(self):
        """Every dimension in which the two sets of inputs differ. PyTorch may still find that one is fixed."""
        return {
            name: {
                dim: torch.export.Dim.AUTO
                for dim in range(x.ndim)
                if x.shape[dim] != self.other_inputs[name].shape[dim]
            }
            for name, x in self.inputs.items()
        }


def require_small(build):
    with torch.device("meta"):
        count = sum(parameter.numel() for parameter in build().parameters())
    if count > MOST_PARAMETERS:
        raise ValueError(f"it still has {count // 10**6} million parameters")


@torch.no_grad()
def enliven(model):
    """Give real values to the weights that start as constants, so that no branch hides behind a zero or a one."""
    for parameter in model.parameters():
        if parameter.is_floating_point() and parameter.numel() and parameter.min() == parameter.max():
            if parameter.squeeze().ndim > 1:
                parameter.normal_(0, parameter[0].numel() ** -0.5 if len(parameter) > 1 else 0.1)
            else:
                parameter.add_(torch.empty_like(parameter).uniform_(0.05, 0.3))
    for layer in model.modules():  # a stack of layers that start too small would let its input fade out
        if isinstance(layer, nn.BatchNorm2d) and layer.affine and layer.weight.abs().max() < 0.1:
            layer.weight.uniform_(0.5, 1.5)
        if isinstance(layer, nn.Conv2d) and layer.weight.std() < layer.weight[0].numel() ** -0.5 / 2:
            nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
    for name, buffer in model.named_buffers():
        if name.endswith("running_mean"):
            buffer.normal_(0, 0.1)
        elif name.endswith("running_var"):
            buffer.uniform_(0.5, 1.5)
    return model.eval()


@torch.no_grad()
def first_that_runs(model, candidates):
    """Make an instance from the first pair of sets of inputs on which eager PyTorch runs."""
    errors = []
    for inputs, other_inputs in candidates:
        try:
            model(**inputs)
            model(**other_inputs)
        except Exception as error:
            errors.append(error)
        else:
            return Instance(model, inputs, other_inputs)
    raise errors[0] if errors else ValueError("its inputs are not text, images or sound")
