"""One step of a language model as a module: it reads some tokens, updates a cache, and chooses the next token."""

import inspect
import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from stepwell.errors import CompileError, UnsupportedError
from stepwell.frontends.pytorch.language.cache import StepCache
from stepwell.frontends.pytorch.language.recording import Recording
from stepwell.generation.limits import past_lengths

_CACHE_PARAMETERS = ("cache", "past_key_values", "cache_params")


class Step(torch.nn.Module):
    def __init__(self, model: Any, cache: StepCache) -> None:
        super().__init__()
        self.model, self.cache = model, cache
        parameters = inspect.signature(model.forward).parameters
        self._can_skip_rows = "logits_to_keep" in parameters
        self._cache_parameter = next((name for name in _CACHE_PARAMETERS if name in parameters), "")
        if not self._cache_parameter:
            raise UnsupportedError(
                f"{type(model).__name__} takes none of transformers' caches, which a generator needs"
            )

    def forward(self, ids: Tensor, rows: Tensor, past: list[Tensor], state: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Return the logits after the tokens that `rows` picks from `ids`, and the likeliest token of each row.

        Only the lengths of `past` count, which `past_lengths` gives.
        """
        self.cache.assign(state)
        with InFloat32(self.model):
            logits = self._logits(ids, rows, [each.shape[0] for each in past])
        for name, new in self.cache.tensors().items():
            if new is not state[name]:
                state[name].copy_(new)
        return logits, _likeliest(logits)

    def read(self, ids: Sequence[int], position: int, recording: Recording | None = None) -> Tensor:
        """Run in eager PyTorch on the cache as it stands, and return the logits after the last of some tokens."""
        try:
            with InFloat32(self.model), recording or nullcontext():  # the inner one sees the weights as they are
                return self._logits(torch.tensor([ids]), torch.tensor([len(ids) - 1]), self.lengths_at(position))
        except Exception as error:
            name, cause = type(self.model).__name__, f"{type(error).__name__}: {error}"
            raise CompileError(f"{name} does not run on a generator's cache: {cause}") from error

    def lengths_at(self, position: int) -> list[int]:
        return past_lengths(position, self.cache.windows)

    def _logits(self, ids: Tensor, rows: Tensor, lengths: list[Any]) -> Tensor:
        cache = self.cache
        cache.position, cache.seen = lengths[0], dict(zip(cache.windows, lengths[1:]))
        arguments = {self._cache_parameter: cache} | ({"logits_to_keep": rows} if self._can_skip_rows else {})
        logits: Tensor = self.model(input_ids=ids, use_cache=True, **arguments)[0][0]
        return (logits if self._can_skip_rows else logits[rows]).float()


def _likeliest(logits: Tensor) -> Tensor:
    """The first column with each row's largest logit, or the number of columns if the row has a NaN."""
    count = logits.shape[-1]
    return torch.where(logits == logits.amax(-1, keepdim=True), torch.arange(count, dtype=torch.int32), count).amin(-1)


class InFloat32(TorchFunctionMode):
    """Widen a model's weights of 16 bits wherever it uses them, so that it computes in f32 and stores no wide copy."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        tensors = itertools.chain(model.parameters(), model.buffers())
        self._narrow = {id(tensor) for tensor in tensors if tensor.dtype in (torch.float16, torch.bfloat16)}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self._narrow or getattr(func, "namespace", "") == "stepwell":
            return func(*args, **kwargs or {})
        if getattr(func, "__name__", "") == "__get__":  # an attribute, such as `shape`, `dtype` or `T`
            value = func(*args)
            if id(args[0]) not in self._narrow:
                return value
            return (
                torch.float32 if isinstance(value, torch.dtype) else value.float() if torch.is_tensor(value) else value
            )
        args, kwargs = pytree.tree_map(lambda x: x.float() if id(x) in self._narrow else x, (args, kwargs or {}))
        return func(*args, **kwargs)


@contextmanager
def for_inference(model: Any) -> Iterator[None]:
    """Put a model in evaluation mode, and have it multiply its experts by groups, which can be traced. Then undo it."""
    modes = {module: module.training for module in model.modules()}
    configs = {id(config): config for module in modes if (config := getattr(module, "config", None))}.values()
    looping = [config for config in configs if getattr(config, "_experts_implementation", "") == "eager"]
    try:
        model.eval()
        for config in looping:
            config._experts_implementation = "grouped_mm"
        with torch.inference_mode(False), torch.no_grad():
            yield
    finally:
        for config in looping:
            config._experts_implementation = "eager"
        for module, is_training in modes.items():
            module.training = is_training
