"""Keep the prepared form of frozen weights for as long as the weights have not changed."""

import functools
import operator
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary


@dataclass(eq=False)
class _Prepared:
    value: Any
    stamp: list[int]  # the addresses of the weights, and then their versions
    storages: list[torch.Tensor]  # held, so that a new storage cannot come to have the same address
    is_stale: bool = False


# The prepared forms that each weight went into.
_dependents = WeakIdKeyDictionary()
_version_of = operator.attrgetter("_version")


def _invalidate(weight: torch.Tensor) -> None:
    for reference in _dependents.get(weight, ()):
        reference.is_stale = True


@functools.cache
def _watch_optimizers() -> None:
    """Mark weights as changed after an optimizer's step, since a fused one leaves their versions and storages alone."""

    def after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        for group in optimizer.param_groups:
            for weight in group["params"]:
                _invalidate(weight)

    register_optimizer_step_post_hook(after_step)


def can_freeze(value: Any) -> bool:
    """Whether a value is a weight that cannot change unnoticed.

    That excludes buffers, and tensors of `inference_mode`, which counts no versions.
    """
    return isinstance(value, torch.nn.Parameter) and not value.is_inference()


class FrozenWeights:
    """The prepared weights of each live instance of a model, since one graph serves every instance of its class."""

    def __init__(self, prepare: Callable[[Sequence[torch.Tensor]], Any]) -> None:
        self._prepare = prepare
        self._instances = WeakIdKeyDictionary()

    def prepared(self, weights: Sequence[torch.Tensor]) -> Any:
        stamp = [*map(torch.Tensor.data_ptr, weights), *map(_version_of, weights)]
        known = self._instances.get(weights[0])
        if known is None or known.is_stale or known.stamp != stamp:
            known = self._instances[weights[0]] = _Prepared(
                self._prepare(weights), stamp, [weight.detach() for weight in weights]
            )
            _watch_optimizers()
            for weight in weights:
                if weight not in _dependents and weight.requires_grad and weight.is_leaf:
                    # After a backward pass the weight may be stepped by hand, through `.data`.
                    weight.register_post_accumulate_grad_hook(_invalidate)
                _dependents.setdefault(weight, weakref.WeakSet()).add(known)
        return known.value
