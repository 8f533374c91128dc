"""A product's accumulators stay in registers for its whole reduction loop."""

import re

import pytest
import torch
from torch import nn

import stepwell

_LOOP = re.compile(r"^(\.LBB\d+_\d+):\n((?:\t.*\n)*?)\tj\w+\t\1\n", re.MULTILINE)
_PRODUCT = re.compile(r"\t(vfmadd|vpmaddwd|vpdpbusd)")
_VECTOR_ON_STACK = re.compile(r"[yz]mm\d+.*\(%rsp\)|\(%rsp\).*[yz]mm\d+")


class Expansions(nn.Module):
    """Shallow pointwise convolutions, whose tiles and epilogues leave no register to spare, and an attention."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Conv2d(inputs, outputs, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU6())
            for inputs, outputs in [(24, 144), (144, 320), (320, 80)]
        )

    def forward(self, image, tokens):
        for layer in self.layers:
            image = layer(image)
        return image.mean((2, 3)), (tokens @ tokens.mT).softmax(-1) @ tokens


@pytest.mark.parametrize(
    ("variant", "precision"),
    [("x86-64-v3", "source"), ("x86-64-v4", "source"), ("x86-64-v4", "int8"), ("x86-64-v4-dot", "int8")],
)
def test_no_loop_of_products_touches_the_stack(variant, precision):
    inputs = torch.randn(1, 24, 56, 56).to(memory_format=torch.channels_last), torch.randn(2, 197, 64)
    listing = str(stepwell.lower(Expansions().eval(), inputs, target=f"cpu:{variant}", precision=precision, to="asm"))
    # A softmax has multiply-adds too, but it alone shifts bits.
    loops = [body for _, body in _LOOP.findall(listing) if _PRODUCT.search(body) and "vpslld" not in body]
    assert len(loops) >= 5
    assert [line for body in loops for line in body.splitlines() if _VECTOR_ON_STACK.search(line)] == []
