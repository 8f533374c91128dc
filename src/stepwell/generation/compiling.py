"""Compile a language model to a `Generator`."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from numbers import Integral
from typing import Any

from stepwell.driver import compilation
from stepwell.driver.cache import Cache
from stepwell.driver.workers.pool import MOST_WORKERS, warm_up
from stepwell.errors import InputError
from stepwell.frontends.model import Model
from stepwell.frontends.pytorch import nodes
from stepwell.frontends.pytorch.language import pretrained
from stepwell.frontends.pytorch.language.step import for_inference
from stepwell.frontends.pytorch.language.tracing import StepTracer
from stepwell.generation.generator import Generator
from stepwell.generation.sampling import require
from stepwell.generation.steps import Limits
from stepwell.generation.text import Text
from stepwell.options import Options
from stepwell.runtime import manifest
from stepwell.runtime.program import Program


def build_generator(
    source: Any, target: str, context: int | None, tokenizer: Any, options: Options, progress: compilation.Progress
) -> Generator:
    require("option 'context'", context, Integral, lambda count: count > 1, "an integer from 2")
    for name in ("dynamic_shapes", "transform"):
        if getattr(options, name) is not None:
            raise InputError(f"option {name!r} does not apply to a generator")
    model = pretrained.load_model(source)
    with for_inference(model):
        tracer = StepTracer(model, context and int(context), options)
        step = _remembered(tracer) or _traced(tracer)
    with ThreadPoolExecutor(1) as meanwhile:  # this thread only waits for the workers and for `prepare`
        loading = meanwhile.submit(pretrained.load_tokenizer, model, tokenizer)
        parts = compilation.compile_model(step, compilation.settings_for(step, target, options), progress)
        program, tokenizer = Program(parts, options.threads), loading.result()
    is_recurrent = tracer.is_recurrent or bool(step.state)
    limits = Limits(tracer.context, tracer.chunk, tracer.vocabulary, tracer.windows, is_recurrent)
    stop = [token for token in pretrained.stop_tokens(model, tokenizer) if 0 <= token < tracer.vocabulary]
    return Generator(program, limits, stop, _text_of(tokenizer))


def _text_of(tokenizer: Any) -> Text | None:
    if tokenizer is None:
        return None
    template = tokenizer.chat_template
    template = template.get("default") if isinstance(template, dict) else template
    return Text(tokenizer.backend_tokenizer.to_str().encode(), template, dict(tokenizer.special_tokens_map))


_TRACES = Cache("trace", "")


def _traced(tracer: StepTracer) -> Model:
    """Trace a step, and keep it in the cache without the weights that the model holds."""
    warm_up(MOST_WORKERS)
    step = tracer.trace()
    assert step.signature
    if tracer.key and not step.state:
        constants = [data for name, data in zip(step.weight_names, step.weights) if name not in tracer.traced_weights]
        contents = {"signature": manifest.write_signature(step.signature), "weights": step.weight_names}
        _TRACES.put(tracer.key, contents, [step.bytecode, *constants])
    return replace(step, signature=replace(step.signature, assemble=None))


def _remembered(tracer: StepTracer) -> Model | None:
    """An earlier trace of the same step, with the weights that the model has now."""
    if not tracer.key or not (entry := _TRACES.get(tracer.key)):
        return None
    contents, (bytecode, *blocks) = entry
    own, constants, names = tracer.traced_weights, iter(blocks), tuple(contents["weights"])
    weights = [nodes.as_bytes(own[name], name) if name in own else next(constants) for name in names]
    signature = manifest.read_signature(contents["signature"])
    return Model(bytes(bytecode), weights, [], signature, is_whole=True, weight_names=names)
