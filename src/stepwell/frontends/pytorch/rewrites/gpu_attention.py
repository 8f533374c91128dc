"""Rewrite PyTorch's several GPU kernels for attention as its CPU kernel.

That kernel has no dropout, no gradient for the bias, and no values of another size than the keys, so for those the
steps are spelled out. The key of dropout's mask takes the place of the generator's seed, and so reaches the gradient.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import optimization_hint, statically_known_true

from stepwell.frontends.pytorch.dropout import DRAW_KEY, kept_elements
from stepwell.frontends.pytorch.rewrites.registry import aten, counting, like, rewrites

_FORWARD = aten._scaled_dot_product_flash_attention_for_cpu
_BACKWARD = aten._scaled_dot_product_flash_attention_for_cpu_backward
_ROW_MULTIPLE = 32  # the memory-efficient kernel pads the rows' logarithms to this


def _wide_product(lhs: Tensor, rhs: Tensor) -> Tensor:
    """A product in f32 of operands that are rounded to the type of the right one, as matrix instructions take them."""
    return lhs.to(rhs.dtype).float() @ rhs.float()


@dataclass(frozen=True)
class _Attention:
    """One attention's arguments. Tensors are `[batch, head, position, feature]`."""

    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None
    is_causal: bool
    dropout: float
    scale: float | None

    def ending_at_last_key(self) -> "_Attention":
        """The same with the flash kernel's causal mask, in which the last query sees the last key."""
        queries, keys = self.query.shape[2], self.key.shape[2]
        if not self.is_causal or statically_known_true(queries == keys):
            return self
        bias = torch.where(self._is_later(keys - queries), -math.inf, 0).to(self.query.dtype)
        return replace(self, bias=bias, is_causal=False)

    def _suits_cpu_kernel(self) -> bool:
        return not self.dropout and statically_known_true(self.query.shape[3] == self.value.shape[3])

    def _is_later(self, shift: int = 0) -> Tensor:
        return counting(self.key.shape[2], self.key) > counting(self.query.shape[2], self.key)[:, None] + shift

    def _scaled(self, x: Tensor) -> Tensor:
        return x * self.scale if self.scale is not None else x / torch.sym_sqrt(self.query.shape[3])

    def _per_query_head(self, x: Tensor) -> Tensor:
        return x[:, :, None].expand(-1, -1, self.query.shape[1] // x.shape[1], -1, -1).flatten(1, 2)

    def _per_key_head(self, gradient: Tensor) -> Tensor:
        return torch.unflatten(gradient, 1, (self.key.shape[1], -1)).sum(2)

    def _scores(self) -> Tensor:
        scores = self._scaled(_wide_product(self.query, self._per_query_head(self.key).mT))
        scores = scores if self.bias is None else scores + self.bias
        return scores.masked_fill(self._is_later(), -math.inf) if self.is_causal else scores

    def _dropped(self, weights: Tensor, seed: Tensor) -> Tensor:
        if not self.dropout:
            return weights
        factor = 1 / (1 - self.dropout) if self.dropout < 1 else 0
        return weights * kept_elements(weights, self.dropout, seed) * factor

    def forward(self) -> tuple[Tensor, Tensor, Tensor]:
        """The output, the logarithm of each row's sum of exponentials, and the key of dropout's mask."""
        seed = DRAW_KEY(self.query.device) if self.dropout else _unused(self.query)
        if self._suits_cpu_kernel():
            tensors = self.query, self.key, self.value
            output, log_sum = _FORWARD(*tensors, 0.0, self.is_causal, attn_mask=self.bias, scale=self.scale)
            return output, log_sum, seed
        scores = self._scores()
        weights, log_sum = aten._safe_softmax(scores, -1), scores.logsumexp(-1)  # a row that sees no key gives zeros
        output = _wide_product(self._dropped(weights, seed), self._per_query_head(self.value))
        return output.to(self.query.dtype), log_sum.masked_fill(log_sum == -math.inf, 0), seed

    def backward(self, gradient: Tensor, output: Tensor, log_sum: Tensor, seed: Tensor, of_bias: bool = False) -> Any:
        """The gradients of the query, the key, the value and perhaps the bias, each in the layout of its tensor."""
        tensors = self.query, self.key, self.value
        if self._suits_cpu_kernel() and not of_bias:
            options = {"attn_mask": self.bias, "scale": self.scale}
            return tuple(
                map(like, tensors, _BACKWARD(gradient, *tensors, output, log_sum, 0.0, self.is_causal, **options))
            )
        weights = (self._scores() - log_sum[..., None]).exp()
        of_weights = self._dropped(_wide_product(gradient, self._per_query_head(self.value).mT), seed)
        of_scores = weights * (of_weights - (gradient.float() * output.float()).sum(-1, keepdim=True))
        gradients = [
            like(self.query, self._scaled(_wide_product(of_scores, self._per_query_head(self.key)))),
            like(self.key, self._scaled(self._per_key_head(_wide_product(of_scores.mT, self.query)))),
            like(self.value, self._per_key_head(_wide_product(self._dropped(weights, seed).mT, gradient))),
        ]
        if of_bias and self.bias is not None:
            gradients.append(of_scores.sum_to_size(self.bias.shape).to(self.bias.dtype))
        return tuple(gradients)


def _in_order(x: Tensor, order: list[int]) -> Tensor:
    """A copy whose dimensions lie in memory in the given order."""
    return aten.copy(torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device), x)  # type: ignore[no-any-return]


def _as_query(output: Tensor, query: Tensor) -> Tensor:
    if statically_known_true(output.shape[-1] == query.shape[-1]):
        return like(query, output)
    return _in_order(output, sorted(range(4), key=lambda dim: -optimization_hint(query.stride()[dim])))


def _unused(beside: Tensor) -> Tensor:
    """A placeholder for results that nothing reads: the state of dropout's generator, and a mask to debug with."""
    return beside.new_zeros((), dtype=torch.int64)


def _with_state(query: Tensor, key: Tensor, output: Tensor, log_sum: Tensor, seed: Tensor) -> Any:
    unused = _unused(query)
    return _as_query(output, query), log_sum, None, None, query.shape[2], key.shape[2], seed, unused, unused


@rewrites(aten._scaled_dot_product_flash_attention.default)
def flash(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float = 0,
    is_causal: bool = False,
    debug: bool = False,
    *,
    scale: float | None = None,
) -> Any:
    if debug:
        return NotImplemented
    attention = _Attention(query, key, value, None, is_causal, dropout, scale).ending_at_last_key()
    return _with_state(query, key, *attention.forward())


@rewrites(aten._scaled_dot_product_cudnn_attention.default)
def cudnn(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    keeps_log_sum: bool,
    dropout: float = 0,
    is_causal: bool = False,
    debug: bool = False,
    *,
    scale: float | None = None,
) -> Any:
    if debug:
        return NotImplemented
    output, log_sum, seed = _Attention(query, key, value, bias, is_causal, dropout, scale).forward()
    return _with_state(query, key, output, log_sum.unsqueeze(-1), seed)


@rewrites(aten._scaled_dot_product_efficient_attention.default)
def efficient(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    keeps_log_sum: bool,
    dropout: float = 0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> Any:
    output, log_sum, seed = _Attention(query, key, value, bias, is_causal, dropout, scale).forward()
    if keeps_log_sum:
        log_sum = aten.constant_pad_nd(log_sum, [0, (_ROW_MULTIPLE - 1) - (query.shape[2] - 1) % _ROW_MULTIPLE])
    return _in_order(output, [0, 2, 1, 3]), log_sum, seed, _unused(query)


@rewrites(aten._scaled_dot_product_flash_attention_backward.default)
def flash_backward(gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, *rest: Any, scale: Any = None) -> Any:
    output, log_sum, *_, dropout, is_causal, seed, _ = rest
    attention = _Attention(query, key, value, None, is_causal, dropout, scale).ending_at_last_key()
    return attention.backward(gradient, output, log_sum, seed)


@rewrites(aten._scaled_dot_product_cudnn_attention_backward.default)
def cudnn_backward(gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, *rest: Any, scale: Any = None) -> Any:
    output, log_sum, seed, _, bias, *_, dropout, is_causal = rest
    attention = _Attention(query, key, value, bias, is_causal, dropout, scale)
    return attention.backward(gradient, output, log_sum.squeeze(-1), seed)


@rewrites(aten._scaled_dot_product_efficient_attention_backward.default)
def efficient_backward(
    gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, *rest: Any, scale: Any = None
) -> Any:
    bias, output, log_sum, seed, _, dropout, wanted, *is_causal = rest
    attention = _Attention(query, key, value, bias, any(is_causal), dropout, scale)
    return (*attention.backward(gradient, output, log_sum[..., : output.shape[2]], seed, wanted[3]), None)[:4]
