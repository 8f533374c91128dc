"""Other operators that only a GPU has: cuDNN's sampling of a grid, and products with a wider result."""

from typing import Any

import torch
from torch import Tensor

from stepwell.frontends.pytorch.rewrites.registry import aten, rewrites, rewrites_with_shapes

_AS_CUDNN = 0, 0, True  # bilinear, with zeros outside, and with aligned corners


@rewrites_with_shapes(aten.cudnn_grid_sampler.default)
def _sample(x: Tensor, grid: Tensor) -> Any:
    return aten.grid_sampler_2d(x, grid, *_AS_CUDNN)


@rewrites_with_shapes(aten.cudnn_grid_sampler_backward.default)
def _sample_backward(x: Tensor, grid: Tensor, gradient: Tensor) -> Any:
    return aten.grid_sampler_2d_backward(gradient, x, grid, *_AS_CUDNN, [True, True])


@rewrites(aten.mm.dtype, aten.bmm.dtype)
def _product(lhs: Tensor, rhs: Tensor, out_dtype: torch.dtype) -> Tensor:
    return lhs.to(out_dtype) @ rhs.to(out_dtype)


@rewrites(aten.addmm.dtype)
def _product_and_sum(addend: Tensor, lhs: Tensor, rhs: Tensor, out_dtype: torch.dtype, **factors: Any) -> Tensor:
    return torch.addmm(addend.to(out_dtype), lhs.to(out_dtype), rhs.to(out_dtype), **factors)
