"""Compile one architecture with fixed and with open sizes, compare it with eager PyTorch, and time them."""

import contextlib
import copy
import gc
import importlib
import logging
import statistics
import time
import warnings

import torch
from torch.utils import _pytree as pytree

import stepwell
from conformance.outcomes import ERROR, NOT_APPLICABLE, NOT_CAPTURED, PASS, UNSUPPORTED, WRONG, first_line

LIBRARIES = {"timm": "timm_families", "transformers": "transformers_architectures"}
TOLERANCE = 1e-4  # of the largest value in a tensor
ROUNDS = 9
MOST_SECONDS = 2  # after which no further round starts


def library(name):
    return importlib.import_module(f"conformance.zoo.{LIBRARIES[name]}")


def tensors_in(result):
    return [leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, torch.Tensor)]


def assert_close(actual, expected):
    for got, want in zip(tensors_in(actual), tensors_in(expected), strict=True):
        finite = want[want.isfinite()]
        scale = finite.abs().max().item() if want.is_floating_point() and finite.numel() else 0
        torch.testing.assert_close(got, want, rtol=0, atol=TOLERANCE * scale, equal_nan=True)


def _errors_against_f64(model, inputs, actual):
    """Say how far a result and eager's are from eager's in f64, which tells a fault from a model's own rounding."""
    wide = {name: x.double() if x.is_floating_point() else x for name, x in inputs.items()}
    exact = tensors_in(copy.deepcopy(model).double()(**wide))

    def error(result):
        pairs = [(got, want) for got, want in zip(tensors_in(result), exact, strict=True) if want.any()]
        return max(
            ((got.double() - want.double()).abs().max() / want.double().abs().max()).item() for got, want in pairs
        )

    return f"Against eager in f64, the error is {error(actual):.0e}, and eager's own is {error(model(**inputs)):.0e}."


def _is_repeatable(instance):
    try:
        assert_close(instance.model(**instance.inputs), instance.model(**instance.inputs))
    except AssertionError:
        return False
    return True


def _export_runs(instance, dynamic_shapes, *calls):
    """Whether PyTorch exports a model, and its own program then takes some inputs."""
    try:
        program = torch.export.export(instance.model, (), instance.inputs, dynamic_shapes=dynamic_shapes)
        for inputs in calls:
            program.module()(**inputs)
    except Exception:
        return False
    return True


def _check(instance, dynamic_shapes):
    """Return the outcome, a line of detail, and the program if it is right."""
    try:
        program = stepwell.compile(instance.model, instance.inputs, dynamic_shapes=dynamic_shapes, threads=1)
    except Exception as error:
        if not _export_runs(instance, dynamic_shapes):
            return NOT_CAPTURED, first_line(error), None
        outcome = UNSUPPORTED if isinstance(error, stepwell.UnsupportedError) else ERROR
        return outcome, f"{type(error).__name__}: {first_line(error)}", None
    detail = ""
    for inputs in [instance.inputs, *[instance.other_inputs] * bool(dynamic_shapes)]:
        try:
            assert_close(program(**inputs), instance.model(**inputs))
        except AssertionError as error:
            detail = " ".join(str(error).split())
            with contextlib.suppress(Exception):  # not every model runs in f64
                detail = _errors_against_f64(instance.model, inputs, program(**inputs))
            return WRONG, detail, None
        except Exception as error:
            detail = f"{type(error).__name__}: {first_line(error)}"
            # Tracing may fix a size, or assume something of it. A program then refuses any other.
            is_refused = inputs is instance.other_inputs and isinstance(error, stepwell.InputError)
            if not is_refused or ("must have shape" not in detail and _export_runs(instance, dynamic_shapes, inputs)):
                return ERROR, detail, None
    return PASS, detail, program


def _milliseconds(rivals, inputs):
    """The median time of each rival, when they take turns. Only this thread's time counts, so others may be busy."""
    times, end = {name: [] for name in rivals}, time.thread_time() + MOST_SECONDS
    while len(times["eager"]) < ROUNDS and time.thread_time() < end:
        for name, rival in rivals.items():
            rival(**inputs)
            start = time.thread_time()
            rival(**inputs)
            times[name].append(1e3 * (time.thread_time() - start))
    return {name: statistics.median(each) for name, each in times.items()}


def prepare_process():
    warnings.simplefilter("ignore")
    logging.disable()
    gc.set_threshold(50_000)  # tracing makes many small objects
    torch.set_num_threads(1)


@torch.no_grad()
def run(library_name, name):
    """Return the outcome and its detail for "fixed" and for "open" sizes, and the times in "ms"."""
    torch.manual_seed(0)
    try:
        instance = library(library_name).instance(name)
    except Exception as error:
        return dict.fromkeys(("fixed", "open"), (NOT_APPLICABLE, f"{type(error).__name__}: {first_line(error)}"))
    if not _is_repeatable(instance):
        return dict.fromkeys(("fixed", "open"), (NOT_APPLICABLE, "eager's results are random"))
    result, rivals = {}, {"eager": instance.model}
    for sizes, dynamic_shapes in (("fixed", None), ("open", instance.dynamic_shapes)):
        if sizes == "open" and result["fixed"][0] == NOT_CAPTURED:
            return result | {"open": result["fixed"]}
        *result[sizes], program = _check(instance, dynamic_shapes)
        rivals |= {sizes: program} if program else {}
    return result | {"ms": _milliseconds(rivals, instance.inputs)}
