"""PyTorch's products with weights of 8 and 4 bits, as a dequantization in f32 and an ordinary product."""

import functools
import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_int
from torch.utils._python_dispatch import _disable_current_modes

from stepwell.frontends.pytorch.rewrites.registry import aten, counting, rewrites

_ROW_MULTIPLE = 16  # PyTorch packs no other number of rows
_PANELS = (16, 32, 64, 128, 256)  # the rows that it may pack together, which follow from the width of its vectors


@rewrites(aten._weight_int8pack_mm.default)
def _int8_product(x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    rows = codes.shape[0]
    torch._check(scales.shape == (rows,), lambda: f"a weight of {rows} rows has scales of shape {list(scales.shape)}")
    return (x.float() @ (codes.float() * scales.float()[:, None]).t()).to(x.dtype)


@dataclass(frozen=True)
class _Layout:
    """One way to pack 4-bit codes: in panels of rows, each with all its rows for one step of the depth together.

    A byte holds two neighbouring rows, or with `has_halves` one from each half of the panel. The rows that are left
    over make a narrower panel, whose bytes always hold neighbours.
    """

    panel: int
    has_halves: bool

    def unpack(self, packed: Tensor, rows: int, depth: int) -> list[Tensor]:
        """The codes with the depth first: one matrix for the whole panels, and one for any rows that are left."""
        whole, flat = rows - rows % self.panel, packed.reshape(-1)
        runs = ((0, whole, self.panel, self.has_halves), (whole, rows, rows - whole, False))
        shifts, parts = counting(2, packed).int() * 4, []
        for start, end, width, has_halves in runs:
            if start < end:
                pairs = flat[start * depth // 2 : end * depth // 2].reshape(-1, depth, width // 2, 1)
                codes = (pairs.int() >> shifts) & 15
                parts.append(codes.permute((1, 0, 3, 2) if has_halves else (1, 0, 2, 3)).reshape(depth, end - start))
        return parts


@functools.cache
def _layout() -> _Layout | None:
    """The layout that PyTorch uses on this processor, or None if it is none that we know.

    PyTorch packs some random codes, and the layout is the one that gets them back.
    """
    depth, generator = 32, torch.Generator().manual_seed(0)
    with _disable_current_modes(), torch.device("cpu"):
        samples = [
            torch.randint(16, (rows, depth), generator=generator, dtype=torch.int32)
            for rows in range(2 * _PANELS[-1], 3 * _PANELS[-1], _ROW_MULTIPLE)
        ]
        pairs = [(codes, aten._convert_weight_to_int4pack_for_cpu(codes, 1)) for codes in samples]
        for layout in itertools.starmap(_Layout, itertools.product(_PANELS, (True, False))):
            if all(torch.cat(layout.unpack(packed, *codes.shape), 1).equal(codes.t()) for codes, packed in pairs):
                return layout
    return None


@rewrites(aten._weight_int4pack_mm_for_cpu.default)
def _int4_product(x: Tensor, packed: Tensor, group_size: int, scales_and_offsets: Tensor) -> Any:
    if (layout := _layout()) is None:
        return NotImplemented
    rows, depth, group_size = guard_int(packed.shape[0]), guard_int(x.shape[1]), guard_int(group_size)
    torch._check(
        rows > 0 and rows % _ROW_MULTIPLE == 0 and packed.shape[1] * 2 == depth,
        lambda: f"packed 4-bit weights of shape {list(packed.shape)} do not fit an input of shape {list(x.shape)}",
    )
    torch._check(
        group_size > 0 and depth % group_size == 0 and scales_and_offsets.shape == (depth // group_size, rows, 2),
        lambda: (
            f"scales and offsets of shape {list(scales_and_offsets.shape)} do not fit "
            f"{rows} rows of {depth} weights in groups of {group_size}"
        ),
    )
    products, start = [], 0
    for codes in layout.unpack(packed, rows, depth):
        width = codes.shape[1]
        own = scales_and_offsets[:, None, start : start + width]
        weights = (codes.reshape(-1, group_size, width) - 8).float() * own[..., 0].float() + own[..., 1].float()
        products.append((x.float() @ weights.reshape(depth, width)).to(x.dtype))
        start += width
    return torch.cat(products, 1) if len(products) > 1 else products[0]
