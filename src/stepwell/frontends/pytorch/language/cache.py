"""The cache that a language model is given in a step: plain tensors, and a position that may be symbolic.

An attention layer keeps its keys and values at their positions in tensors as long as the context. It is handed only
the positions that it can see. A recurrent layer is transformers' own.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils

from stepwell.errors import UnsupportedError


@torch.library.custom_op("stepwell::write_positions", mutates_args=())
def write_positions(cache: Tensor, new: Tensor, start: int) -> Tensor:
    """A cache with new rows from `start` on. Unlike a slice, it makes tracing assume nothing about the sizes."""
    return cache.slice_scatter(new, -2, start, start + new.shape[-2])


@torch.library.custom_op("stepwell::read_positions", mutates_args=())
def read_positions(cache: Tensor, start: int, count: int) -> Tensor:
    return cache.narrow(-2, start, count).clone(memory_format=torch.contiguous_format)


write_positions.register_fake(lambda cache, new, start: torch.empty_like(cache))
read_positions.register_fake(lambda cache, start, count: cache.new_empty(*cache.shape[:-2], count, cache.shape[-1]))


class _AttentionLayer(cache_utils.DynamicLayer):  # type: ignore[misc]
    def __init__(self, owner: "StepCache", window: int | None) -> None:
        cache_utils.DynamicLayer.__init__(self)
        self.owner, self.sliding_window, self.is_sliding, self.is_initialized = owner, window, window is not None, True
        self.buffers: dict[str, Tensor] = {}

    @property
    def _seen(self) -> Any:
        """How many of the earlier positions the first new token attends to."""
        return self.owner.seen.get(self.sliding_window, self.owner.position)

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return self._extended("keys", key_states), self._extended("values", value_states)

    def _extended(self, name: str, new: Tensor) -> Tensor:
        owner = self.owner
        if name not in self.buffers:
            self.buffers[name] = torch.zeros(*new.shape[:-2], owner.length, new.shape[-1], dtype=owner.dtype)
        self.buffers[name] = write_positions(self.buffers[name], new.to(owner.dtype), owner.position)
        visible: Tensor = read_positions(self.buffers[name], owner.position - self._seen, self._seen + new.shape[-2])
        return visible.to(new.dtype)

    def get_mask_sizes(self, query_length: Any) -> tuple[Any, Any]:
        return self._seen + query_length, self.owner.position - self._seen

    def get_seq_length(self) -> Any:
        return self.owner.position


class _RecurrentLayer(cache_utils.LinearAttentionLayer):  # type: ignore[misc]
    def __init__(self, owner: "StepCache", states: int) -> None:
        cache_utils.LinearAttentionLayer.__init__(self, number_of_states=states)
        self.owner = owner

    @property
    def cumulative_length_linear(self) -> Tensor:
        """The base class counts tokens in this tensor. It is new each time, since the step is told its position."""
        return torch.full((), self.owner.position, dtype=torch.int64)

    @cumulative_length_linear.setter
    def cumulative_length_linear(self, count: Tensor) -> None:
        pass

    def get_seq_length(self) -> Any:
        return self.owner.position


class _HybridLayer(_RecurrentLayer, _AttentionLayer):
    def __init__(self, owner: "StepCache", window: int | None, states: int) -> None:
        _AttentionLayer.__init__(self, owner, window)
        _RecurrentLayer.__init__(self, owner, states)


class StepCache(cache_utils.Cache):  # type: ignore[misc]
    """A cache of `length` positions, whose keys and values have the type `dtype`. Its first use allocates it."""

    def __init__(self, config: Any, length: int, dtype: torch.dtype) -> None:
        super().__init__(layers=[self._own(layer) for layer in cache_utils.DynamicCache(config=config).layers])
        self.length, self.dtype = length, dtype
        self.position: Any = 0
        self.seen: Mapping[int | None, Any] = {}  # by window: how many earlier positions lie inside it

    def _own(self, layer: Any) -> Any:
        window, states = getattr(layer, "sliding_window", None), getattr(layer, "number_of_states", 0)
        match type(layer).__name__:
            case "DynamicLayer" | "DynamicSlidingWindowLayer":
                return _AttentionLayer(self, window)
            case "LinearAttentionLayer":
                return _RecurrentLayer(self, states)
            case "LinearAttentionAndFullAttentionLayer" | "LinearAttentionAndSlidingWindowAttentionLayer":
                return _HybridLayer(self, window, states)
            case "DummyLayer":
                return layer
        raise UnsupportedError(f"a generator cannot hold this model's cache, which has a {type(layer).__name__}")

    @property
    def windows(self) -> list[int]:
        return sorted({layer.sliding_window for layer in self.layers if getattr(layer, "is_sliding", False)})

    @property
    def has_recurrent_states(self) -> bool:
        """Whether any state is more than the last few inputs of a convolution."""
        return any(".recurrent_states." in name for name in self.tensors())

    def _slots(self) -> dict[str, tuple[dict[Any, Tensor], Any]]:
        """For each tensor by name, the dictionary that holds it and its key there."""
        return {
            f"layers.{number}.{kind}.{key}".replace(".buffers", ""): (getattr(layer, kind), key)
            for number, layer in enumerate(self.layers)
            for kind in ("buffers", "conv_states", "recurrent_states")
            for key, tensor in getattr(layer, kind, {}).items()
            if tensor is not None
        }

    def tensors(self) -> dict[str, Tensor]:
        return {name: holder[key] for name, (holder, key) in self._slots().items()}

    def assign(self, tensors: Mapping[str, Tensor]) -> None:
        slots = self._slots()
        for name, tensor in tensors.items():
            holder, key = slots[name]
            holder[key] = tensor

    def kind_of(self, name: str) -> tuple[Any, ...]:
        """What is equal for two tensors that play the same part in different layers."""
        _, number, *role = name.split(".")
        return getattr(self.layers[int(number)], "sliding_window", None), *role
