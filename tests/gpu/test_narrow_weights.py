"""Weights of a few bits stay so on a GPU, and are unpacked by the kernels that read them."""

import pytest
import torch
from helpers import assert_same
from torch import nn
from torch.export import Dim

import stepwell

COLUMNS, DEPTH, BLOCK = 70, 96, 32


class Quantized(nn.Module):
    """A layer and an embedding with one weight of 4 bits, then layers with weights of 8 bits and of f16."""

    def __init__(self, dtype):
        super().__init__()
        self.register_buffer("nibbles", torch.randint(0, 256, (COLUMNS, DEPTH // 2), dtype=torch.uint8))
        self.register_buffer("block_scales", (torch.rand(COLUMNS, DEPTH // BLOCK, 1) / 20).to(dtype))
        self.register_buffer("bytes", torch.randint(-128, 128, (64, COLUMNS), dtype=torch.int8))
        self.register_buffer("halves", torch.randn(64, 64).half())

    def forward(self, x, ids):
        codes = torch.stack([self.nibbles & 15, self.nibbles >> 4], -1).view(COLUMNS, -1, BLOCK)
        weight = ((codes.to(x.dtype) - 8) * self.block_scales).flatten(1)
        hidden = (x @ weight.T) @ (self.bytes.to(x.dtype) / 1024).T
        return hidden @ self.halves.to(x.dtype), weight[ids]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_weights_stay_narrow_for_one_row_and_for_many(dtype, target):
    torch.manual_seed(0)
    model, ids = Quantized(dtype), torch.tensor([69, 0, 7])
    inputs = torch.randn(5, DEPTH).to(dtype), ids
    program = stepwell.compile(model, inputs, target=target, dynamic_shapes=({0: Dim("rows")}, None))
    for rows in (1, 37):
        x = torch.randn(rows, DEPTH).to(dtype)
        assert_same(program(x, ids), model(x, ids))

    held, panels = program.memory(*inputs).by_type, 128  # the columns, filled up to whole panels
    assert held["int4"] == panels * DEPTH // 2 and held["int8"] == 64 * COLUMNS
    assert held.get("float32", 0) <= 4 * panels * DEPTH // BLOCK
    multipliers = [fields["multiplier"] for fields in program.schedules.values() if "multiplier" in fields]
    assert len(multipliers) == 3 and ("scalar" in multipliers) == (dtype == torch.float32 or target == "vulkan")


def test_a_product_with_a_gathered_operand_is_tiled(target):
    def run(x, experts, chosen):
        return x @ experts[chosen]

    inputs = torch.randn(2, 19, 24), torch.randn(3, 24, 36), torch.tensor([2, 0])
    program = stepwell.compile(run, inputs, target=target)
    assert_same(program(*inputs), run(*inputs))
    assert "block-tiles" in [fields["family"] for fields in program.schedules.values()]
