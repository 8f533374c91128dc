"""Find a model's layers that compute the same function of their inputs and weights, and trace each kind once.

Two layers are equal if a recording shows the same calls in both, and their settings are the same. A layer that does
anything beside computing its results and updating the cache is traced as it stands.
"""

import functools
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.nn import Module, ModuleList
from torch.utils import _pytree as pytree

from stepwell.frontends.pytorch.language.cache import StepCache
from stepwell.frontends.pytorch.language.recording import PLAIN, Recording, settings_of
from stepwell.frontends.pytorch.layers import call_layer, enter_layer


@dataclass(frozen=True)
class SharedLayer:
    kind: int  # equal for equal layers
    weights: list[str]  # the names of those that it reads, in the model
    state: list[str]  # the same for the cache's tensors


@dataclass
class _Span:
    """The part of a recording that is one call of a layer, with the numbers of the tensors that enter and leave it."""

    first: int
    inputs: list[int]
    state: dict[int, str]  # all of the cache as it was before
    last: int = 0
    outputs: list[int] = field(default_factory=list)
    kept: list[int] = field(default_factory=list)  # all of the cache afterwards
    interface: str = ""  # the nesting and the constants of its arguments and results


def _stacked_layers(module: Module) -> Iterator[Module]:
    if isinstance(module, ModuleList):
        yield from module
    else:
        for child in module.children():
            yield from _stacked_layers(child)


@contextmanager
def _wrapping(layers: Any, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Inside this, each layer's `forward` is `wrapper(layer, forward, *args, **kwargs)`."""
    own = {layer: vars(layer).get("forward") for layer in layers}
    try:
        for layer in own:
            vars(layer)["forward"] = functools.partial(wrapper, layer, layer.forward)
        yield
    finally:
        for layer, forward in own.items():
            vars(layer).pop("forward", None)
            vars(layer).update({"forward": forward} if forward else {})


def _tensors(leaves: Iterable[Any]) -> list[Tensor]:
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


def _with_tensors(leaves: list[Any], structure: Any, tensors: Iterator[Tensor]) -> Any:
    return pytree.tree_unflatten([next(tensors) if isinstance(leaf, Tensor) else leaf for leaf in leaves], structure)


def _flatten(value: Any) -> tuple[list[Any], Any]:
    return pytree.tree_flatten(value, is_leaf=lambda part: isinstance(part, StepCache))


class LayerFinder:
    """Watches a model's layers while a run of it is recorded."""

    def __init__(self, model: Module, cache: StepCache, recording: Recording, weights: Mapping[str, Tensor]) -> None:
        self._model, self._cache, self._recording, self._weights = model, cache, recording, weights
        self._spans: dict[Module, _Span | None] = {}

    def watching(self) -> Any:
        return _wrapping(_stacked_layers(self._model), self._watch)

    def _watch(self, layer: Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        number_of, calls = self._recording.number_of, self._recording.calls
        leaves, structure = _flatten((args, kwargs))
        guarded = [tensor for tensor in (*_tensors(leaves), *layer.buffers()) if not tensor.is_inference()]
        versions = [tensor._version for tensor in guarded]
        state = {number_of(tensor): name for name, tensor in self._cache.tensors().items()}
        span = _Span(len(calls), list(map(number_of, _tensors(leaves))), state)
        result = forward(*args, **kwargs)
        span.last = len(calls)
        results, result_structure = _flatten(result)
        span.outputs, span.kept = (list(map(number_of, _tensors(x))) for x in (results, self._cache.tensors().values()))
        others = [leaf for leaf in leaves + results if not isinstance(leaf, Tensor) and leaf is not self._cache]
        span.interface = f"{structure}{result_structure}{others}"
        is_untouched = list(map(id, _flatten((args, kwargs))[0])) == list(map(id, leaves))
        is_pure = is_untouched and versions == [tensor._version for tensor in guarded]
        is_simple = is_pure and all(isinstance(leaf, PLAIN) for leaf in others) and layer not in self._spans
        self._spans[layer] = span if is_simple else None
        return result

    def shared_layers(self) -> dict[Module, SharedLayer]:
        """After the run: each layer that has an equal."""
        calls = self._recording.calls
        last_read = {number: position for position, call in enumerate(calls) for number in call.read}
        described = {
            layer: found for layer, span in self._spans.items() if span and (found := self._describe(span, last_read))
        }
        keys = {layer: (text, settings_of(layer, without="layer_idx")) for layer, (text, *_) in described.items()}
        counts = Counter(keys.values())
        kinds = {key: number for number, key in enumerate(counts)}
        return {layer: SharedLayer(kinds[key], *described[layer][1:]) for layer, key in keys.items() if counts[key] > 1}

    def _describe(self, span: _Span, last_read: dict[int, int]) -> tuple[str, list[str], list[str]] | None:
        """A layer's calls with its tensors numbered anew, its weights and its state; None if it uses more."""
        local = {number: place for place, number in enumerate(dict.fromkeys(span.inputs))}
        weights, state = [], []
        lines: list[Any] = [span.interface, [local[number] for number in span.inputs]]
        for call in self._recording.calls[span.first : span.last]:
            for number in call.read:
                if number in local:
                    continue
                if number in span.state:
                    state.append(span.state[number])
                    lines.append(self._cache.kind_of(state[-1]))
                elif (name := self._recording.origins.get(number, "")) in self._weights:
                    weights.append(name)
                else:
                    return None
                local[number] = len(local)
            for number in (number for number in call.made if number not in local):
                if last_read.get(number, 0) >= span.last and number not in (*span.outputs, *span.kept):
                    return None
                local[number] = len(local)
            lines.append((call.text, [local[number] for number in call.read + call.made]))
        return repr([*lines, [local.get(number) for number in span.outputs]]), weights, state


def tracing_once(model: Module, cache: StepCache, shared: Mapping[Module, SharedLayer]) -> Any:
    """A context in which to export a model, so that only the first layer of each kind is traced."""
    traced: dict[object, tuple[str, list[Any], Any, list[Tensor]]] = {}

    def call(layer: Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        description, (leaves, structure), before = shared[layer], _flatten((args, kwargs)), cache.tensors()
        inputs = [*_tensors(leaves), *(before[name] for name in description.state)]
        # Sizes that were equal in the recording may be different symbols.
        key = (
            description.kind,
            str([(x.dtype, x.shape) if isinstance(x, Tensor) else x for x in leaves if x is not cache]),
        )
        if key not in traced:
            name = f"layer_{len(traced)}"
            entered = iter(enter_layer(name, inputs))
            args, kwargs = _with_tensors(leaves, structure, entered)
            cache.assign(dict(zip(description.state, entered)))
            results, result_structure = _flatten(forward(*args, **kwargs))
            after = cache.tensors()
            like = [*_tensors(results), *(after[name] for name in description.state)]
            traced[key] = name, results, result_structure, like
        name, results, result_structure, like = traced[key]
        weights = [operator.attrgetter(weight)(model) for weight in description.weights]
        updated = list(range(len(inputs) - len(description.state), len(inputs)))
        outputs = iter(call_layer(name, [*inputs, *weights], like, updated))
        result = _with_tensors(results, result_structure, outputs)
        cache.assign(dict(zip(description.state, outputs)))
        return result

    return _wrapping(shared, call)
