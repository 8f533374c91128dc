"""One case of a bundle, with its weights made from the seed: its programs, and the same model in PyTorch."""

import functools
import importlib.util
import json
import sys
from dataclasses import replace

import torch
from torch.overrides import TorchFunctionMode

from benchmarks.gpu_bundle.runner import layout
from benchmarks.gpu_bundle.runner.recipes import make_tensor
from stepwell.runtime import container
from stepwell.runtime.program import Program, caller_of
from stepwell.runtime.saved import Saved


class _Calibrating(TorchFunctionMode):
    """Makes each batch norm store the statistics of its input, as training would leave them.

    Statistics that do not belong to the weights would let the activations of a deep model grow until they overflow.
    """

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if function is torch.ops.aten.batch_norm.default:
            x, _, _, mean, variance = arguments[:5]
            others = [dim for dim in range(x.dim()) if dim != 1]
            measured, centre = torch.var_mean(x, others)
            mean.copy_(centre)
            variance.copy_(measured + measured.mean() / 10)  # or a channel that was nearly constant would be amplified
        return function(*arguments, **keywords or {})


class _Model(torch.nn.Module):
    """A case as a module, since `torch.compile` knows that a module's weights stay where they are."""

    def __init__(self, function, weights):
        super().__init__()
        self.function = function
        self.weights = torch.nn.ParameterList(torch.nn.Parameter(weight, requires_grad=False) for weight in weights)

    def forward(self, *inputs):
        return self.function(*self.parameters(), *inputs)  # PyTorch 2.11 cannot trace `*self.weights`


def _import_reference(path):
    """Import a case's source as a module with a name, by which `torch.compile` looks for its globals."""
    spec = importlib.util.spec_from_file_location("bundle_reference", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _widened(tensor):
    return tensor.to(torch.float64 if tensor.is_floating_point() else tensor.dtype, copy=True)


class LoadedCase:
    """`entry` is the case's entry in the bundle's index, and `device` is where PyTorch computes."""

    def __init__(self, bundle, entry, device, seed):
        self.entry, self.device, self._folder = entry, device, bundle / layout.CASES / entry["name"]
        recipes = json.loads((self._folder / layout.TENSORS).read_text())
        self.calls = recipes["calls"]  # for each, the recipes of its inputs
        self._generator = torch.Generator().manual_seed(seed)
        self._weights = [make_tensor(recipe, self._generator).to(device) for recipe in recipes["weights"]]
        define = _import_reference(self._folder / layout.REFERENCE).define
        self._function, self._wide_function = define(device, None), define(device, torch.float64)
        self.eager = functools.partial(self._function, *self._weights)
        if entry["has_batch_norms"]:
            self._calibrate()

    def _calibrate(self):
        wide = list(map(_widened, self._weights))
        with _Calibrating():
            self._wide_function(*wide, *map(_widened, self.new_inputs(self.calls[0])))
        for weight, calibrated in zip(self._weights, wide):
            weight.copy_(calibrated)

    def new_inputs(self, call):
        return [make_tensor(recipe, self._generator, shuffled=True).to(self.device) for recipe in call]

    def exact(self, inputs):
        """The results in double precision, and then the inputs as the model leaves them."""
        wide = list(map(_widened, inputs))
        return [*self._wide_function(*map(_widened, self._weights), *wide), *wide]

    def module(self):
        return _Model(self._function, self._weights)

    def program(self, listed):
        """Load one of the entry's programs onto its device, and give it the weights."""
        path = self._folder / listed["file"]
        contents, blocks = container.read(path)
        parts = Saved.unpack(contents | contents["whole"], blocks, str(path))
        seeded = [self._weights[number].cpu().reshape(-1).view(torch.uint8).numpy() for number in contents["seeded"]]
        program = Program(replace(parts, weights=[*seeded, *parts.weights]), threads=None)
        caller_of(program)  # which fails if this machine cannot run it
        return program
