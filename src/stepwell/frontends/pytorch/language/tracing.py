"""Study a language model in eager PyTorch, and then trace its step."""

import functools
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim

from stepwell.errors import CompileError, InputError, UnsupportedError
from stepwell.frontends.model import Model
from stepwell.frontends.pytorch.export import import_exported
from stepwell.frontends.pytorch.language import checks
from stepwell.frontends.pytorch.language.cache import StepCache
from stepwell.frontends.pytorch.language.equal_layers import LayerFinder, SharedLayer, tracing_once
from stepwell.frontends.pytorch.language.fingerprint import Fingerprint
from stepwell.frontends.pytorch.language.recording import Recording
from stepwell.frontends.pytorch.language.step import Step
from stepwell.frontends.pytorch.layers import UnshareableLayerError
from stepwell.frontends.pytorch.tracing import trace
from stepwell.generation.limits import Limits, holds_positions
from stepwell.options import Options

DEFAULT_CONTEXT = 2048
CHUNK = 256  # the most tokens in one step: enough for products to run at full speed, with small intermediates
_LEAST_BOUND = 8  # of an open size, which must hold the example's
# f16 keeps three more bits of each key. Processors that multiply narrow floats take bf16.
_CACHE_TYPES = {"source": torch.float32, "bf16": torch.bfloat16, "int8": torch.float16, "int4": torch.float16}


class StepTracer:
    """Finds a model's `limits`, and the `key` of its trace. It and its checks must run inside `for_inference`."""

    def __init__(self, model: Any, context: int | None, options: Options) -> None:
        self._model, self._options = model, options
        weights = dict([*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)])
        if away := next((name for name, weight in weights.items() if weight.device.type != "cpu"), None):
            raise InputError(f"the model must be on the CPU, and its {away} is on {weights[away].device}")
        self.weights: dict[str, Tensor] = {repr(f"model.{name}"): w for name, w in weights.items()}  # as in a `Model`
        self._step = self._new_step(_CACHE_TYPES[options.precision])
        cache, vocabulary = self._step.cache, self._step.read([0], 0).shape[-1]  # which allocates the cache
        # For several tokens, transformers' recurrent layers loop in Python, forget their state or pad to a long chunk.
        chunk = 1 if cache.has_recurrent_states else CHUNK
        is_recurrent = not all(map(holds_positions, cache.tensors()))
        self.limits = Limits(self._checked_context(context), chunk, vocabulary, cache.windows, is_recurrent)

        recording, fingerprint = Recording(weights | cache.tensors()), Fingerprint()
        self._finder = LayerFinder(model, cache, recording, weights)
        with self._finder.watching(), fingerprint.watching():
            self._step.read([0, 0][:chunk], 1, recording)
        self.key = (
            None if options.decompositions else fingerprint.key(model, weights, recording, self.limits, cache.dtype)
        )

    def _new_step(self, dtype: torch.dtype, length: int = checks.POSITIONS) -> Step:
        return Step(self._model, StepCache(self._model.config, length, dtype))

    def _checked_context(self, context: int | None) -> int:
        limit = getattr(self._model.config.get_text_config(decoder=True), "max_position_embeddings", None)
        limit = limit if isinstance(limit, int) and limit > 0 else None
        if context is None:
            return min(limit or DEFAULT_CONTEXT, DEFAULT_CONTEXT)
        if limit and context > limit:
            try:
                self._new_step(torch.float16, context).read([0], context - 1)
            except CompileError:
                raise InputError(f"option 'context' must be at most {limit} for this model, not {context}") from None
            warnings.warn(f"The context of {context} is beyond the {limit} that the model was made for.", stacklevel=1)
        return context

    def trace(self) -> tuple[Model, Callable[[], None]]:
        """Return the step, and the check of it against the model, which may run while the step is compiled."""
        limits = self.limits
        checks.require_state_in_cache(functools.partial(self._new_step, torch.float32), limits.vocabulary, limits.chunk)
        try:
            model, traced = self._export(self._finder.shared_layers())
        except UnshareableLayerError:
            model, traced = self._export({})
        assert model.signature
        # A step is called with no check of its sizes, so tracing must not have narrowed any.
        bounds = [(1, limits.chunk), (0, limits.chunk), *((0, most) for most in limits.lengths_at(limits.context - 1))]
        ranges = {symbol.input: (symbol.low, symbol.high) for symbol in model.signature.symbols}
        for number, (least, most) in list(enumerate(bounds))[limits.chunk == 1 :]:
            low, high = ranges.get(number, (most + 1, 0))
            if low > least or high < most:
                what = "the number of its tokens" if number < 2 else "its position"
                raise UnsupportedError(f"the model's Python code branches on {what}, so one step cannot serve them all")
        if model.signature.is_random:
            raise UnsupportedError("the model draws random numbers, which a generator cannot")
        new_step = functools.partial(self._new_step, self._step.cache.dtype)
        return model, functools.partial(traced.require_same, new_step, limits.vocabulary, limits.chunk, limits.context)

    def _export(self, shared: Mapping[torch.nn.Module, SharedLayer]) -> tuple[Model, checks.TracedStep]:
        def up_to(most: int) -> Any:
            return Dim.DYNAMIC(max=max(most, _LEAST_BOUND))

        cache, limits = self._step.cache, self.limits
        small, lengths = cache.tensors(), limits.lengths_at(limits.context - 1)
        state = {
            name: tensor.new_empty(*tensor.shape[:-2], limits.context, tensor.shape[-1])
            if holds_positions(name)
            else tensor
            for name, tensor in small.items()
        }
        # The sizes of the examples differ from each other, so that tracing takes none for equal.
        ids, rows = torch.zeros(1, min(limits.chunk, 3), dtype=torch.int64), torch.zeros(2, dtype=torch.int64)
        past = [torch.zeros(7 if number == 0 else 5, dtype=torch.int8) for number in range(len(lengths))]
        shapes = (
            {1: up_to(limits.chunk)} if limits.chunk > 1 else None,
            {0: up_to(limits.chunk)},
            [{0: up_to(length)} for length in lengths],
            dict.fromkeys(state),
        )
        options = replace(self._options, dynamic_shapes=shapes)
        try:
            with tracing_once(self._model, cache, shared):
                program, names = trace(self._step, (ids, rows, past, state), options)
        finally:
            cache.assign(small)
        traced = checks.TracedStep(program)
        return import_exported(program, names, options, writes_early=True), traced
