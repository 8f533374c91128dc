"""Study a language model in eager PyTorch, and then trace its step."""

import warnings
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim

from stepwell.errors import CompileError, InputError, StepwellError, UnsupportedError
from stepwell.frontends.model import Model
from stepwell.frontends.pytorch.export import import_model
from stepwell.frontends.pytorch.language.cache import StepCache
from stepwell.frontends.pytorch.language.equal_layers import LayerFinder, SharedLayer, tracing_once
from stepwell.frontends.pytorch.language.fingerprint import Fingerprint
from stepwell.frontends.pytorch.language.recording import Recording
from stepwell.frontends.pytorch.language.step import InFloat32, Step
from stepwell.frontends.pytorch.layers import UnshareableLayerError
from stepwell.options import Options

DEFAULT_CONTEXT = 2048
CHUNK = 256  # the most tokens in one step: enough for products to run at full speed, with small intermediates
_SAMPLE = 8  # the positions in a cache for an eager run, and the least upper bound of an open size
# f16 keeps three more bits of each key. Processors that multiply narrow floats take bf16.
_CACHE_TYPES = {"source": torch.float32, "bf16": torch.bfloat16, "int8": torch.float16, "int4": torch.float16}


class StepTracer:
    """All but `key` and the plain attributes must be used inside `for_inference`."""

    def __init__(self, model: Any, context: int | None, options: Options) -> None:
        self._model, self._options = model, options
        named = (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
        self.weights: dict[str, Tensor] = dict(named)
        self.traced_weights = {repr(f"model.{name}"): weight for name, weight in named}  # as a `Model` names them
        if away := next((name for name, weight in self.weights.items() if weight.device.type != "cpu"), None):
            raise InputError(f"the model must be on the CPU, and its {away} is on {self.weights[away].device}")
        self._step = self._new_step(_SAMPLE, _CACHE_TYPES[options.precision])
        cache = self._step.cache
        self.vocabulary = self._eagerly(self._step, [0], 0).shape[-1]  # which allocates the cache
        self.context = self._checked_context(context)
        self.is_recurrent, self.windows = cache.is_recurrent, cache.windows
        # For several tokens, transformers' recurrent layers loop in Python, forget their state or pad to a long chunk.
        self.chunk = 1 if cache.has_recurrent_states else CHUNK

        recording, fingerprint = Recording(self.weights | cache.tensors()), Fingerprint()
        self._finder = LayerFinder(model, cache, recording, self.weights)
        with self._finder.watching(), fingerprint.watching():
            self._eagerly(self._step, [0, 0][: self.chunk], 1, recording)
        self.key = (
            None
            if options.decompositions
            else fingerprint.key(model, self.weights, recording, self.context, cache.dtype)
        )

    def _new_step(self, length: int, dtype: torch.dtype) -> Step:
        return Step(self._model, StepCache(self._model.config, length, dtype))

    def _eagerly(self, step: Step, ids: list[int], position: int, recording: Recording | None = None) -> Tensor:
        try:
            with InFloat32(self._model), recording or nullcontext():  # the inner one sees the weights as they are
                return step.read(ids, position)
        except StepwellError:
            raise
        except Exception as error:
            name = type(self._model).__name__
            raise CompileError(
                f"{name} does not run on a generator's cache: {type(error).__name__}: {error}"
            ) from error

    def _checked_context(self, context: int | None) -> int:
        limit = getattr(self._model.config.get_text_config(decoder=True), "max_position_embeddings", None)
        limit = limit if isinstance(limit, int) and limit > 0 else None
        if context is None:
            return min(limit or DEFAULT_CONTEXT, DEFAULT_CONTEXT)
        if limit and context > limit:
            try:
                self._eagerly(self._new_step(context, torch.float16), [0], context - 1)
            except CompileError:
                raise InputError(f"option 'context' must be at most {limit} for this model, not {context}") from None
            warnings.warn(f"The context of {context} is beyond the {limit} that the model was made for.", stacklevel=1)
        return context

    def trace(self) -> Model:
        self._require_state_in_cache()
        try:
            model = self._export(self._finder.shared_layers())
        except UnshareableLayerError:
            model = self._export({})
        assert model.signature
        if len(model.signature.symbols) != (self.chunk > 1) + 2 + len(self.windows):
            raise UnsupportedError("the model ties the number of its tokens to their position, so it has no one step")
        return model

    def _require_state_in_cache(self) -> None:
        """Check that the cache carries all that one token leaves for the next, even while another cache is in use."""
        ids = [number * (self.vocabulary - 1) // 6 for number in range(1, 6)]
        own, other = (self._new_step(_SAMPLE, torch.float32) for _ in range(2))
        self._eagerly(own, ids[:2], 0)
        self._eagerly(other, ids[:1], 0)
        count = min(self.chunk, 2)
        for position in range(2, len(ids) - count):
            self._eagerly(own, ids[position : position + 1], position)
        stepped = self._eagerly(own, ids[-count:], len(ids) - count)
        with InFloat32(self._model):
            whole = self._model(input_ids=torch.tensor([ids]), use_cache=False)[0][0, -1:].float()
        finite = whole.isfinite()
        if finite.any() and not (stepped - whole)[finite].abs().max() <= 1e-3 * whole[finite].abs().max():
            raise UnsupportedError(
                f"{type(self._model).__name__} gives other logits from a cache than from all of its tokens at once: "
                "it is not causal, or it keeps state outside the cache"
            )

    def _export(self, shared: Mapping[torch.nn.Module, SharedLayer]) -> Model:
        def up_to(most: int, least: int = 0) -> Any:
            return Dim.DYNAMIC(min=least, max=max(most, _SAMPLE))

        cache = self._step.cache
        small = cache.tensors()
        state = {
            name: tensor.new_empty(*tensor.shape[:-2], self.context, tensor.shape[-1])
            if name.endswith(("keys", "values"))
            else tensor
            for name, tensor in small.items()
        }
        lengths = [self.context, *self.windows]
        # The sizes of the examples differ from each other, so that tracing takes none for equal.
        ids, rows = torch.zeros(1, min(self.chunk, 3), dtype=torch.int64), torch.zeros(2, dtype=torch.int64)
        past = [torch.zeros(7 if number == 0 else 5, dtype=torch.int8) for number in range(len(lengths))]
        shapes = (
            {1: up_to(self.chunk, 1)} if self.chunk > 1 else None,
            {0: up_to(self.chunk)},
            [{0: up_to(length - 1)} for length in lengths],
            dict.fromkeys(state),
        )
        try:
            with tracing_once(self._model, cache, shared):
                options = replace(self._options, dynamic_shapes=shapes)
                return import_model(self._step, (ids, rows, past, state), options, writes_early=True)
        finally:
            cache.assign(small)
