"""What upstream's torch-mlir writes, against PyTorch."""

import re

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch_mlir import fx

import stepwell


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(3, 20, 3, 2, 1),
            nn.BatchNorm2d(20),
            nn.ReLU(),
            nn.MaxPool2d(3, 2, 1),
            nn.Conv2d(20, 20, 3, padding=1, groups=20),
            nn.Conv2d(20, 12, 3, padding=1, groups=2),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(12, 9),
        )

    def forward(self, x):
        return self.layers(x)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(11, 8), nn.LayerNorm(8)

    def forward(self, ids, pixels):
        x = functional.gelu(self.norm(self.table(ids)))
        heads = x.unflatten(2, (2, 4)).transpose(1, 2)
        first = x[..., 0]
        return (
            functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True, scale=0.3),
            torch.cat([x.softmax(-1), x[..., ::3] ** 2], -1),
            first.cumsum(1),
            *first.sort(1, descending=True),
            first.scatter_add(1, ids % 3, first),
            pixels + pixels,
        )


def saved(folder, model, inputs, dialect, **options):
    (folder / "m.mlir").write_text(str(fx.export_and_import(model, *inputs, output_type=dialect, **options)))
    return folder / "m.mlir"


@pytest.mark.parametrize("dialect", ["raw", "linalg-on-tensors", "tosa", "stablehlo"])
def test_a_convolutional_network(tmp_path, dialect):
    model, x = Convolutional().eval(), torch.randn(2, 3, 19, 23)
    path = saved(tmp_path, model, (x,), dialect)
    torch.testing.assert_close(stepwell.compile(path)(x), model(x))
    if dialect != "tosa":  # which has a convolution for each group
        ours, theirs = (str(stepwell.lower(source, (x,), to="kernels")) for source in (path, model))
        launches = [len(re.findall("stepwell.launch", text.partition("@prepare")[0])) for text in (ours, theirs)]
        assert launches[0] <= launches[1]


def test_attention_scan_sort_and_scatter(tmp_path):
    model, inputs = Mixed().eval(), (torch.randint(11, (3, 5)), torch.tensor([100, 200], dtype=torch.uint8))
    program = stepwell.compile(saved(tmp_path, model, inputs, "torch", decomposition_table={}))
    torch.testing.assert_close(program(*inputs), model(*inputs))
    with pytest.raises(RuntimeError, match="index"):
        program(inputs[0] + 11, inputs[1])


def test_an_open_batch(tmp_path):
    model, x = Convolutional().eval(), torch.randn(3, 3, 19, 23)
    program = stepwell.compile(saved(tmp_path, model, (x,), "torch", dynamic_shapes=({0: torch.export.Dim("n")},)))
    for count in (1, 3):
        torch.testing.assert_close(program(x[:count]), model(x[:count]))
