"""Rewrite PyTorch's several GPU kernels for attention as its CPU kernel, which they equal when there is no dropout."""

from typing import Any

import torch
from torch import Tensor

from stepwell.frontends.pytorch.rewrites.registry import aten, like, rewrites

_FORWARD = aten._scaled_dot_product_flash_attention_for_cpu
_BACKWARD = aten._scaled_dot_product_flash_attention_for_cpu_backward
_ROW_MULTIPLE = 32  # the memory-efficient kernel pads the rows' logarithms to this


def _heads_inside(x: Tensor) -> Tensor:
    return like(x.transpose(1, 2).contiguous().transpose(1, 2), x)


def _as_query(output: Tensor, query: Tensor) -> Tensor:
    return like(query, output) if output.shape[-1] == query.shape[-1] else _heads_inside(output)


def _unused(beside: Tensor) -> Tensor:
    """A placeholder for results that nothing reads: the state of dropout's generator, and a mask to debug with."""
    return beside.new_zeros((), dtype=torch.int64)


def _with_state(query: Tensor, key: Tensor, output: Tensor, log_sum: Tensor) -> Any:
    state = _unused(query)
    return _as_query(output, query), log_sum, None, None, query.shape[2], key.shape[2], state, state, state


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
    if dropout or debug or (is_causal and query.shape[2] != key.shape[2]):  # its mask would start at the other corner
        return NotImplemented
    return _with_state(query, key, *_FORWARD(query, key, value, 0.0, is_causal, scale=scale))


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
    if dropout or debug:
        return NotImplemented
    output, log_sum = _FORWARD(query, key, value, 0.0, is_causal, attn_mask=bias, scale=scale)
    return _with_state(query, key, output, log_sum.unsqueeze(-1))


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
    if dropout:
        return NotImplemented
    output, log_sum = _FORWARD(query, key, value, 0.0, is_causal, attn_mask=bias, scale=scale)
    if keeps_log_sum:
        log_sum = aten.constant_pad_nd(log_sum, [0, (_ROW_MULTIPLE - 1) - (query.shape[2] - 1) % _ROW_MULTIPLE])
    return _heads_inside(output), log_sum, _unused(query), _unused(query)


def _gradients(tensors: tuple[Tensor, ...], log_sum: Tensor, is_causal: bool, bias: Tensor | None, scale: Any) -> Any:
    """The gradients of the query, the key and the value, each in the layout of its tensor.

    `tensors` are the output's gradient, the query, the key, the value and the output.
    """
    gradients = _BACKWARD(*tensors, log_sum, 0.0, is_causal, attn_mask=bias, scale=scale)
    return tuple(map(like, tensors[1:4], gradients))


@rewrites(aten._scaled_dot_product_flash_attention_backward.default)
def flash_backward(*args: Any, scale: float | None = None) -> Any:
    log_sum, (dropout, is_causal) = args[5], args[10:12]
    if dropout or (is_causal and args[1].shape[2] != args[2].shape[2]):
        return NotImplemented
    return _gradients(args[:5], log_sum, is_causal, None, scale)


@rewrites(aten._scaled_dot_product_cudnn_attention_backward.default)
def cudnn_backward(*args: Any, scale: float | None = None) -> Any:
    log_sum, bias, (dropout, is_causal) = args[5], args[8], args[13:15]
    return NotImplemented if dropout else _gradients(args[:5], log_sum.squeeze(-1), is_causal, bias, scale)


@rewrites(aten._scaled_dot_product_efficient_attention_backward.default)
def efficient_backward(*args: Any, scale: float | None = None) -> Any:
    bias, output, log_sum, _, _, dropout, wanted, *is_causal = args[4:]
    if dropout or wanted[3]:
        return NotImplemented
    return *_gradients((*args[:4], output), log_sum[..., : output.shape[2]], any(is_causal), bias, scale), None
