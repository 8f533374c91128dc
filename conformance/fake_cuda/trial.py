"""Compile a model whose tensors are on the fake GPU, and compare it with eager PyTorch on the CPU.

Each graph must be taken whole, and is compiled to PTX. What then runs is the same graph compiled for the CPU, which can
read the fake GPU's memory, since whole models are too slow under emulation.
"""

import copy
from contextlib import contextmanager, suppress
from dataclasses import replace
from unittest.mock import patch

import torch
from torch.utils import _pytree as pytree

import stepwell
from benchmarks import models
from conformance.fake_cuda import device
from conformance.outcomes import ERROR, EXACT, NOT_APPLICABLE, NOT_CAPTURED, PASS, UNSUPPORTED, WRONG, first_line
from conformance.zoo import trial
from stepwell.driver import compilation
from stepwell.runtime.executable import load_executable

BENCHMARKS = "benchmarks"
LIBRARIES = (BENCHMARKS, *trial.LIBRARIES)
TARGET = "cuda:sm_80"
# "whole" is `stepwell.compile`, and the others are `torch.compile`. "gradients" are those of a model in eval mode.
MODES = ("whole", "inference", "gradients", "training", "autocast")
# A gradient's error, as shares of its own norm and of the largest gradient's. Rounding moves some inputs of a ReLU
# across zero, and a gradient that should cancel, as that of a bias before a norm does, is only noise.
GRADIENT_TOLERANCES = 1e-2, 1e-5
# In a deep network those crossings can add up to more. Gradients within this many tolerances then have the outcome
# EXACT, and not WRONG, if the same model compiled in f64, where nothing crosses, is within EXACT_TOLERANCE of eager.
MOST_SLACK, EXACT_TOLERANCE = 5, 1e-10


def prepare_process():
    trial.prepare_process()
    device.install()


@contextmanager
def _running_on_the_cpu():
    """Yield a list, which gets an entry for each graph that is compiled for the GPU."""
    build, graphs = compilation.build, []

    def build_both(model, settings, *rest):
        assert settings.target == TARGET, f"a graph was compiled for {settings.target}"
        graphs.append(build(model, settings).artifact.main)
        return build(model, replace(settings, target="cpu"), *rest)

    loading = "stepwell.frontends.pytorch.segment.CompiledSegment._on_device"
    with patch.object(compilation, "build", build_both), patch(loading, lambda _, artifact: load_executable(artifact)):
        yield graphs


def _moved(tree, place):
    return pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.detach().to(place), tree)


def _step(model, call, inputs, mode):
    """The tensors that a call gives, and with a backward pass the model's buffers and its gradients, on the CPU."""
    has_backward = mode not in ("whole", "inference")
    with torch.set_grad_enabled(has_backward), torch.autocast("cuda", torch.bfloat16, enabled=mode == "autocast"):
        results = trial.tensors_in(call(*inputs[0], **inputs[1]))
    if not has_backward:
        return _moved(results, "cpu"), []
    generator, outputs = torch.Generator().manual_seed(0), [result for result in results if result.requires_grad]
    weights = [torch.randn(output.shape, generator=generator).to(output) for output in outputs]
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    gradients = torch.autograd.grad(outputs, parameters, weights, materialize_grads=True)
    return _moved(([*results, *model.buffers()], gradients), "cpu")


def _assert_close(actual, expected, slack=1):
    trial.assert_close(actual[0], expected[0])
    own, of_largest = (slack * share for share in GRADIENT_TOLERANCES)
    floor = of_largest * max((gradient.norm() for gradient in expected[1]), default=0)
    for number, (got, want) in enumerate(zip(actual[1], expected[1], strict=True)):
        error = (got - want).norm()
        assert error <= own * want.norm() + floor, f"gradient {number} of norm {want.norm():.3g} is off by {error:.3g}"


def _assert_finite(actual, expected):
    for got, want in zip(pytree.tree_leaves(actual), pytree.tree_leaves(expected), strict=True):
        assert got.isfinite().all() or not want.isfinite().all(), "a result is not finite"


def _shapes(results):
    return [tensor.shape for tensor in pytree.tree_leaves(results)]


def _eager(model, inputs, mode):
    """Eager's results on the CPU, and whether they are random."""
    twin, state = copy.deepcopy(model), torch.get_rng_state()
    return _step(twin, twin, inputs, mode), not torch.equal(state, torch.get_rng_state())


def _keep_on_the_cpu(layer):
    """Let a recurrent layer run on the CPU. Dynamo leaves it to eager PyTorch, for which the fake GPU has no cuDNN."""
    forward = layer.cpu().forward

    def on_the_cpu(*args, **kwargs):
        args, kwargs = pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, (args, kwargs))
        return pytree.tree_map_only(torch.Tensor, torch.Tensor.cuda, forward(*args, **kwargs))

    layer.forward = torch.compiler.disable(on_the_cpu)


def _on_gpu(model, inputs, mode):
    """A copy of a model on the fake GPU, and its inputs there."""
    model = copy.deepcopy(model).cuda()
    for layer in model.modules():
        if isinstance(layer, torch.nn.RNNBase) and mode != "whole":
            _keep_on_the_cpu(layer)
    return model, _moved(inputs, "cuda")


def _compiled(model, inputs, mode):
    model, on_gpu = _on_gpu(model, inputs, mode)
    if mode == "whole":
        return _step(model, stepwell.compile(model, on_gpu[0] or on_gpu[1], TARGET, threads=1), inputs, mode)
    torch.compiler.reset()
    return _step(
        model, torch.compile(model, backend="stepwell", options={"strict": True, "target": TARGET}), on_gpu, mode
    )


def _errors_against_f64(model, inputs, mode, *others):
    """How far compiled code in f64, and then some other results, are from eager in f64, as shares of its norm.

    That tells a wrong graph from a model that magnifies its own rounding.
    """
    model = copy.deepcopy(model).double()
    inputs = pytree.tree_map_only(torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, inputs)
    with _running_on_the_cpu():
        results = _eager(model, inputs, mode)[0], _compiled(model, inputs, mode), *others
    want, *rest = (torch.cat([x.double().flatten() for x in pytree.tree_leaves(each)]) for each in results)
    finite = want.isfinite()
    return [((got - want)[finite].norm() / want[finite].norm()).item() for got in rest]


def _is_captured(model, inputs, mode):
    """Whether PyTorch itself traces a model on the fake GPU, and can run what it leaves out of the graphs."""
    model, on_gpu = _on_gpu(model, inputs, mode)

    def tracing_only(graph, examples):
        values = [node.meta.get("example_value") for node in graph.graph.output_node().args[0]]
        return lambda *_: pytree.tree_map_only(
            torch.Tensor, lambda v: torch.zeros(v.shape, dtype=v.dtype, device=v.device), values
        )

    try:
        with torch.no_grad():
            if mode == "whole":
                torch.export.export(model, *on_gpu)
            else:
                torch.compiler.reset()
                torch.compile(model, backend=tracing_only)(*on_gpu[0], **on_gpu[1])
    except Exception:
        return False
    return True


def check(model, args, kwargs, mode):
    """Return the outcome of one mode, and a line of detail. Results that are random or in bf16 must only be finite."""
    model, inputs = model.train(mode in ("training", "autocast")), (args, kwargs)
    try:
        expected, is_random = _eager(model, inputs, mode)
    except Exception as error:
        return NOT_APPLICABLE, f"{type(error).__name__}: {first_line(error)}"
    try:
        with _running_on_the_cpu() as graphs:
            actual = _compiled(model, inputs, mode)
    except stepwell.UnsupportedError as error:
        return UNSUPPORTED, first_line(error)
    except Exception as error:
        detail = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
        return ERROR if _is_captured(model, inputs, mode) else NOT_CAPTURED, detail
    if not graphs:
        return NOT_CAPTURED, "PyTorch handed over no graph"
    # Sizes can be random too, as is the length of speech. A second run of eager's tells.
    shapes = _shapes(expected)
    if _shapes(actual) != shapes and _shapes(_eager(model, inputs, mode)[0]) == shapes:
        return WRONG, "the results have other shapes than eager's"
    is_compared = not is_random and mode != "autocast"
    try:
        (_assert_close if is_compared else _assert_finite)(actual, expected)
    except AssertionError as error:
        detail = " ".join(str(error).split())
        with suppress(Exception):  # not every model runs in f64
            if is_compared:
                wide_error, ours, eagers = _errors_against_f64(model, inputs, mode, actual, expected)
                detail += f"; against eager in f64, the error is {ours:.0e}, eager's own is {eagers:.0e}"
                detail += f", and compiled in f64 it is {wide_error:.0e}"
                _assert_close(actual, expected, MOST_SLACK)
                return EXACT if wide_error < EXACT_TOLERANCE else WRONG, detail
        return WRONG, detail
    return PASS, f"{len(graphs)} graphs, {'compared' if is_compared else 'finite'}"


def names(library):
    return list(models.MODELS) if library == BENCHMARKS else trial.library(library).names()


def _model_and_inputs(library, name):
    if library == BENCHMARKS:
        model, args = models.load(name, pretrained=False)
        for layer in model.modules():  # they were left with a cumulative average, at which Dynamo breaks the graph
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = 0.1
        return model, args, {}
    instance = trial.library(library).instance(name)
    return instance.model, (), instance.inputs


def run(library, name, modes=MODES):
    """Return the outcome and its detail for each mode, of a benchmark model or one of the zoo's architectures."""
    torch.manual_seed(0)
    try:
        subject = _model_and_inputs(library, name)
    except Exception as error:
        return dict.fromkeys(modes, (NOT_APPLICABLE, f"{type(error).__name__}: {first_line(error)}"))
    return {mode: check(*subject, mode) for mode in modes}
