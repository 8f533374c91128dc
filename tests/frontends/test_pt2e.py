"""The operators of `quantized_decomposed`, and networks from PyTorch 2 export quantization, against eager."""

import pytest
import torch
import torch.ao.quantization.fx._decomposed
from helpers import Function, assert_same, check, run_script, strict
from torch import nn
from torchao.quantization.pt2e import quantize_pt2e
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

import stepwell

ops = torch.ops.quantized_decomposed
BYTES = (-128, 127, torch.int8)
NIBBLES = (-8, 7, torch.int8)


def ties(*shape):
    """Multiples of 0.05, so that with a scale of 0.1 half of them lie between two codes."""
    return torch.randint(-400, 400, shape) * 0.05


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_per_tensor(dtype):
    def function(x, scale, zero, low, high):
        results = []
        for limits in (BYTES, (0, 255, torch.uint8), NIBBLES, (-300, 300, torch.int16), (-(2**31), 99, torch.int32)):
            codes = ops.quantize_per_tensor(x, 0.1, 3, *limits)
            results += [codes, ops.dequantize_per_tensor(codes, 0.1, 3, *limits, out_dtype=dtype)]
        codes = ops.quantize_per_tensor.tensor(x, scale, zero, *BYTES)
        bounded = ops.quantize_per_tensor.tensor2(x, scale.float(), zero, low, high, torch.int8)
        return (
            *results,
            codes,
            bounded,
            ops.dequantize_per_tensor.tensor(codes, scale, zero, *BYTES),
            ops.dequantize_per_tensor.tensor2(bounded, scale, zero, low, high, torch.int8),
            ops.convert_element_type.no_fuse(x, torch.float16),
        )

    parameters = torch.tensor([0.1], dtype=torch.float64), torch.tensor([-5]), torch.tensor(-20), torch.tensor([33])
    check(function, ties(7, 37).to(dtype), *parameters)


@pytest.mark.parametrize(
    ("dtype", "scale_dtype", "zero_dtype"),
    [
        (torch.float32, torch.float32, torch.int64),
        (torch.float32, torch.float64, torch.int32),
        (torch.float32, torch.float32, torch.float32),
        (torch.bfloat16, torch.bfloat16, torch.int32),
        (torch.float16, torch.float32, torch.int64),
    ],
)
def test_per_channel_token_and_group(dtype, scale_dtype, zero_dtype):
    def function(x, scales, zeros):
        each = scales[:, 0], zeros[:, 0]
        channels = ops.quantize_per_channel(x.t(), *each, -1, *BYTES)
        each_token = scales[:, :1], zeros[:, :1]
        tokens = ops.quantize_per_token(x, *each_token, *BYTES)
        groups = ops.quantize_per_channel_group(x, scales, zeros, *NIBBLES, 12)
        short = ops.quantize_per_channel_group(x, *each_token, *BYTES, 64)
        return (
            (channels, tokens, groups, short),
            ops.dequantize_per_channel(channels, *each, 1, *BYTES, out_dtype=dtype),
            ops.dequantize_per_channel(channels, each[0], None, 1, *BYTES, out_dtype=dtype),
            ops.dequantize_per_token(tokens, *each_token, *BYTES, dtype),
            ops.dequantize_per_channel_group(groups, scales, zeros, *NIBBLES, 12, dtype),
            ops.dequantize_per_channel_group(groups, scales, None, *NIBBLES, 12, dtype),
            ops.dequantize_per_channel_group(short, *each_token, *BYTES, 64, dtype),
        )

    scales, zeros = torch.randint(1, 30, (7, 3)).double() / 10, torch.randint(-3, 4, (7, 3))
    check(function, ties(7, 36).to(dtype), scales.to(scale_dtype), zeros.to(zero_dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_choosing_parameters(dtype):
    def function(x):
        chosen = [
            ops.choose_qparams.tensor(x, -128, 127, 1e-4, torch.int8),
            ops.choose_qparams.tensor(x.abs() + 1, 0, 255, 1e-4, torch.uint8),
            ops.choose_qparams.tensor(x * 0, 0, 255, 1e-4, torch.uint8),
            ops.choose_qparams_symmetric.tensor(x, -127, 127, 1e-4, torch.int8),
            ops.choose_qparams_symmetric.tensor(x, 0, 255, 1e-4, torch.uint8),
            ops.choose_qparams_per_token(x, torch.int8),
            ops.choose_qparams_per_token_asymmetric(x, torch.int8),
        ]
        return [(scale.double(), zero.long()) for scale, zero in chosen]  # eager's types are not those of tracing

    x = torch.randn(2, 5, 37) + torch.randn(2, 5, 1) * 2
    check(function, (x * (torch.arange(5) != 3)[:, None]).to(dtype))


class GroupedLinear(nn.Module):
    """A linear layer with 4-bit weights in groups, whose input is quantized token by token."""

    def __init__(self, depth=96, columns=19, group=32):
        super().__init__()
        self.group = group
        self.register_buffer("codes", torch.randint(-8, 8, (columns, depth), dtype=torch.int8))
        self.register_buffer("scales", torch.rand(columns, depth // group))
        self.register_buffer("zeros", torch.randint(-8, 8, (columns, depth // group)))

    def forward(self, x):
        chosen = ops.choose_qparams_per_token_asymmetric(x, torch.int8)
        x = ops.dequantize_per_token(ops.quantize_per_token(x, *chosen, *BYTES), *chosen, *BYTES, torch.float32)
        weight = ops.dequantize_per_channel_group(self.codes, self.scales, self.zeros, *NIBBLES, self.group, x.dtype)
        return nn.functional.linear(x, weight)


def test_grouped_weights_with_open_sizes():
    model, x = GroupedLinear(), torch.randn(2, 5, 96)
    program = stepwell.compile(model, (x,), dynamic_shapes=({1: torch.export.Dim("tokens")},))
    compiled = strict(model, dynamic=True)
    for tokens in (1, 7):
        x = torch.randn(2, tokens, 96)
        assert_same([program(x), compiled(x)], [model(x)] * 2)
    assert "arith.maxsi" in str(stepwell.lower(model, (x,)))  # the clamp that shows the range of the codes


def quantized_network(is_dynamic=False):
    """A convolution and a linear layer after `convert_pt2e`, and an input for them."""
    model = nn.Sequential(nn.Conv2d(8, 17, 3, padding=1), nn.ReLU(), nn.Flatten(2), nn.Linear(35, 33)).eval()
    x = torch.randn(2, 8, 5, 7)
    config = x86.get_default_x86_inductor_quantization_config(is_dynamic=is_dynamic)
    quantizer = x86.X86InductorQuantizer().set_global(config)
    observed = quantize_pt2e.prepare_pt2e(torch.export.export(model, (x,)).module(), quantizer)
    observed(x)
    return quantize_pt2e.convert_pt2e(observed), x


def assert_nearly_same(actual, expected):
    """Allow for a few codes that round the other way, since integer sums are exact and eager's are not."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0.01 * expected.abs().max().item())
    assert (actual - expected).abs().median() < 1e-5


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_network(is_dynamic):
    model, x = quantized_network(is_dynamic)
    with torch.no_grad():
        for compiled in (stepwell.compile(model, (x,)), strict(model)):
            assert_nearly_same(compiled(x), model(x))
    program = stepwell.compile(torch.export.export(model, (x,)), target="cpu:x86-64-v4-dot")
    multipliers = [schedule.get("multiplier") for schedule in program.schedules.values()]
    assert multipliers.count("vpdpbusd") == 2
    assert not any(name.startswith("window") for name in program.schedules)  # the weights' zero points are all 0


def test_saved_program_in_a_process_that_has_not_quantized(tmp_path):
    model, x = GroupedLinear(), torch.randn(3, 96)
    torch.export.save(torch.export.export(model, (x,)), tmp_path / "model.pt2")
    torch.save((x, model(x)), tmp_path / "example.pt")
    script = f"""
        import sys, torch, stepwell
        x, y = torch.load("{tmp_path}/example.pt")
        print(stepwell.compile("{tmp_path}/model.pt2")(x).allclose(y, atol=1e-3), "torchao" in sys.modules)
    """
    assert run_script(script, tmp_path).split() == ["True", "False"]


def test_zero_point_that_is_no_byte():
    def function(codes, zeros):
        return ops.dequantize_per_channel(codes, torch.ones(3), zeros, 0, *BYTES)

    codes = torch.ones(3, 5, dtype=torch.int8)
    program = check(function, codes, torch.tensor([-128, 0, 127]), levels=[2])
    with pytest.raises(stepwell.RunError, match="a zero point is out of the range of int8"):
        program(codes, torch.tensor([0, 128, 0]))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: ops.quantize_per_channel(x, x[0], x[0].long(), 0, *BYTES), "has 6 scales, where it needs 4"),
        (lambda x: ops.quantize_per_channel(x, x[0], x[0].long(), -3, *BYTES), "axis -3"),
        (lambda x: ops.quantize_per_token(x, x[:3, :1], x[:, :1], *BYTES), r"scales of shape \[3, 1\]"),
        (
            lambda x: ops.quantize_per_channel_group(x, x[:, :2], x[:, :3], *BYTES, 3),
            "has 12 zero points, where it needs 8",
        ),
        (lambda x: ops.quantize_per_tensor(x, 0.1, 0, 0, 255, torch.int8), "from 0 to 255, which int8 cannot hold"),
        (lambda x: ops.quantize_per_tensor(x, 0.1, 0, -448, 448, torch.float8_e4m3fn), "float8_e4m3fn"),
    ],
)
def test_operator_that_is_not_valid(function, message):
    with pytest.raises(stepwell.CompileError, match=message):
        stepwell.compile(Function(function), (torch.rand(4, 6),))
