"""Compile a language model to a `Generator`."""

import functools
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np

from stepwell.driver import compilation
from stepwell.driver.cache import Cache
from stepwell.driver.tuning.tune import schedules_for
from stepwell.driver.workers.pool import MOST_WORKERS, warm_up
from stepwell.errors import InputError, RunError, UnsupportedError
from stepwell.frontends.model import Model
from stepwell.frontends.pytorch import nodes
from stepwell.frontends.pytorch.language import pretrained
from stepwell.frontends.pytorch.language.step import for_inference
from stepwell.frontends.pytorch.language.tracing import StepTracer
from stepwell.generation.generator import Generator
from stepwell.generation.limits import Limits
from stepwell.generation.text import Text
from stepwell.options import Options, require_number
from stepwell.runtime import manifest
from stepwell.runtime.arrays import numpy_dtype
from stepwell.runtime.program import Program
from stepwell.runtime.signature import Signature

TUNED_PROMPT, TUNED_STEPS = 32, 2  # which take about equally long


def build_generator(
    source: Any, target: str, context: int | None, tokenizer: Any, options: Options, progress: compilation.Progress
) -> Generator:
    require_number("option 'context'", context, Integral, lambda count: count > 1, "an integer from 2")
    for name in ("dynamic_shapes", "transform"):
        if getattr(options, name) is not None:
            raise InputError(f"option {name!r} does not apply to a generator")
    tokenizer = None if tokenizer is None else pretrained.load_tokenizer(tokenizer)
    model = pretrained.load_model(source)
    with for_inference(model):
        tracer, check = StepTracer(model, context and int(context), options), None
        if (step := _remembered(tracer)) is None:
            warm_up(MOST_WORKERS)
            step, check = tracer.trace()

    def meanwhile() -> Any:
        if check:
            with for_inference(model):
                check()
        return pretrained.tokenizer_beside(model) if tokenizer is None else tokenizer

    with ThreadPoolExecutor(1) as helper:  # this thread only waits for the workers and for `prepare`
        checking = helper.submit(meanwhile)
        settings = compilation.settings_for(step, target, options)
        if options.tune is not None:
            checking.result()  # which would disturb the timings
            calls = functools.partial(_typical_steps, tracer.limits)
            settings = replace(settings, schedules=schedules_for(step, target, options, calls, progress))
        parts = compilation.compile_model(step, settings, progress)
        program, own_tokenizer = Program(parts, options.threads), checking.result()
    limits = replace(tracer.limits, is_recurrent=tracer.limits.is_recurrent or bool(step.state))
    stop = [token for token in pretrained.stop_tokens(model, own_tokenizer) if 0 <= token < limits.vocabulary]
    generator = Generator(program, limits, stop, _text_of(own_tokenizer))
    if check:
        _require_sizes_fit(generator)
        _remember(tracer, step)
    return generator


def _typical_steps(limits: Limits, signature: Signature) -> list[list[Any]]:
    """The inputs of a short prompt and of a few steps after it, to tune on."""
    state = [
        np.zeros(tuple(map(int, s.shape)), numpy_dtype(s.dtype)) for s in signature.inputs[3 + len(limits.windows) :]
    ]
    prompt = min(limits.chunk, limits.context - 1, TUNED_PROMPT)

    def step(count: int, position: int) -> list[Any]:
        past = (np.zeros(length, np.int8) for length in limits.lengths_at(position))
        return [np.arange(count)[None] % limits.vocabulary, np.array([count - 1]), *past, *state]

    return [step(prompt, 0), *[step(1, prompt)] * TUNED_STEPS]


def _require_sizes_fit(generator: Generator) -> None:
    """Take the shortest steps once, since those are where what tracing assumed of the sizes can fail."""
    try:
        with warnings.catch_warnings(action="ignore"), suppress(RunError):  # as on a target that cannot run here
            for prompt in ([0], [0, 0]):
                list(generator.generate(prompt, 2, stop=()))
    except InputError as error:
        raise UnsupportedError(f"the model's trace does not hold for every number of tokens: {error}") from None


def _text_of(tokenizer: Any) -> Text | None:
    if tokenizer is None:
        return None
    template = tokenizer.chat_template
    template = template.get("default") if isinstance(template, dict) else template
    return Text(tokenizer.backend_tokenizer.to_str().encode(), template, dict(tokenizer.special_tokens_map))


_TRACES = Cache("trace", "")


def _remember(tracer: StepTracer, step: Model) -> None:
    """Keep a trace in the cache, without the weights that the model holds."""
    assert step.signature
    if tracer.key and not step.state:
        constants = [data for name, data in zip(step.weight_names, step.weights) if name not in tracer.weights]
        contents = {"signature": manifest.write_signature(step.signature), "weights": step.weight_names}
        _TRACES.put(tracer.key, contents, [step.bytecode, *constants])


def _remembered(tracer: StepTracer) -> Model | None:
    """An earlier trace of the same step, with the weights that the model has now."""
    if not tracer.key or not (entry := _TRACES.get(tracer.key)):
        return None
    contents, (bytecode, *blocks) = entry
    own, constants, names = tracer.weights, iter(blocks), tuple(contents["weights"])
    weights = [nodes.as_bytes(own[name], name) if name in own else next(constants) for name in names]
    signature = manifest.read_signature(contents["signature"])
    return Model(bytes(bytecode), weights, [], signature, is_whole=True, weight_names=names)
