"""Choosing scales and zero points for PyTorch 2 export quantization, and torchao's dequantization of blocks.

The scales are computed in the type in which PyTorch computes them, and returned in the one that tracing states.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from stepwell.frontends.pytorch.rewrites.registry import rewrites_if_defined
from stepwell.to_linalg.ops.quantization import is_narrow

_LEAST_TOKEN_RANGE = 1e-5  # PyTorch's, for a token of zeros
_INT8 = torch.iinfo(torch.int8)
_SUB_BYTE_RANGES = {getattr(torch, f"uint{bits}"): (0, 2**bits - 1) for bits in range(1, 5)}  # each code in a uint8


def _range_with_zero(x: Tensor, *dims: int) -> tuple[Tensor, Tensor]:
    """The least and the largest value, widened to take in 0: of all elements, or along `dims`, which are kept."""
    return x.amin(dims, keepdim=bool(dims)).clamp(max=0), x.amax(dims, keepdim=bool(dims)).clamp(min=0)


@rewrites_if_defined("quantized_decomposed.choose_qparams.tensor")
def _choose_affine(x: Tensor, low: int, high: int, eps: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    least, most = _range_with_zero(x)
    scale = ((most - least) / (high - low)).float().clamp(min=eps).reshape(1)
    return scale.double(), (low - (least / scale).round()).clamp(low, high).long()


@rewrites_if_defined("quantized_decomposed.choose_qparams_symmetric.tensor")
def _choose_symmetric(x: Tensor, low: int, high: int, eps: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    scale = (x.abs().amax() / ((high - low) / 2)).float().clamp(min=eps).reshape(1)
    return scale.double(), torch.full_like(scale, 128 if dtype == torch.uint8 else 0, dtype=torch.int64)


@rewrites_if_defined("quantized_decomposed.choose_qparams_per_token.default")
def _choose_symmetric_per_token(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    torch._check(dtype == torch.int8, lambda: f"choose_qparams_per_token takes only int8, not {dtype}")
    size = x.abs().amax(-1, keepdim=True)
    scales = (size.float() if x.dtype == torch.float16 else size).clamp(min=_LEAST_TOKEN_RANGE) / _INT8.max
    return scales.double(), torch.zeros_like(scales, dtype=torch.int64)


@rewrites_if_defined("quantized_decomposed.choose_qparams_per_token_asymmetric.default")
def _choose_affine_per_token(x: Tensor, dtype: torch.dtype) -> Any:
    return torch.ops.quantized_decomposed._choose_qparams_per_token_asymmetric_impl(x, dtype)  # which is composite


@rewrites_if_defined("torchao.dequantize_affine.default")
def _dequantize_blocks(
    codes: Tensor,
    block: Sequence[int],
    scale: Tensor,
    zero: Tensor | None,
    input_dtype: torch.dtype,
    quant_min: float | None = None,
    quant_max: float | None = None,
    output_dtype: torch.dtype = torch.float32,
) -> Tensor:
    """Dequantize with a scale for each block. torchao's own decomposition would lose the range of narrow codes."""
    fits = len(block) == codes.ndim and all(side > 0 and size % side == 0 for size, side in zip(codes.shape, block))
    torch._check(fits, lambda: f"blocks of {list(block)} do not divide a tensor of shape {list(codes.shape)}")
    counts = [1 if statically_known_true(size == side) else size // side for size, side in zip(codes.shape, block)]
    split = [size for pair in zip(counts, block) for size in pair]
    each = [size for count in counts for size in (count, 1)]
    least, most = _SUB_BYTE_RANGES.get(input_dtype, (None, None))
    low, high = least if quant_min is None else quant_min, most if quant_max is None else quant_max
    if is_narrow(low, high):
        codes = codes.clamp(low, high)
    # The difference of two bytes is exact in every type, so there is no rounding to repeat before the last.
    is_exact = codes.element_size() == 1 and (zero is None or not zero.is_floating_point())
    steps = codes.reshape(split).to(torch.float32 if is_exact else output_dtype)
    if zero is not None:
        steps = steps - zero.reshape(each).to(steps.dtype)
    return (steps * scale.reshape(each)).reshape(codes.shape).to(output_dtype)
