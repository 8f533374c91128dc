"""The exported text is compiled by XLA, which shares nothing with Stepwell, and then by Stepwell again."""

import re

import jax
import numpy as np
import pytest
import torch
from helpers import assert_same
from jax.extend.backend import get_backend, get_compile_options
from random_programs import RandomProgram
from torch import nn
from torch.nn import functional as F
from torch.utils import _pytree as pytree
from torch_mlir import ir

import stepwell
from stepwell.ir.mlir.context import building, run_passes


def run_in_xla(text, inputs):
    backend = get_backend("cpu")
    executable = backend.compile_and_load(text, backend.devices()[:1], get_compile_options(1, 1))
    with jax.enable_x64():
        return [np.array(result) for result in executable.execute([jax.device_put(np.asarray(x)) for x in inputs])]


def specialized(text, inputs):
    """XLA takes fixed shapes, which upstream's passes give."""
    types = ",".join(
        f"tensor<{'x'.join(map(str, x.shape))}x{'f32' if x.is_floating_point() else 'i64'}>" for x in inputs
    )
    with building():
        module = ir.Module.parse(text)
        run_passes(
            module,
            "func.func(stablehlo-legalize-composite-to-call),inline",
            f"stablehlo-refine-arguments{{types={types}}},stablehlo-refine-shapes",
            "func.func(stablehlo-canonicalize-dynamism)",
        )
        return str(module)


def operations(text):
    return set(re.findall(r"stablehlo\.([a-z_]+)", text))


@pytest.fixture
def check(tmp_path):
    def run(source, inputs, expected=None):
        with torch.no_grad():
            expected = pytree.tree_leaves(source(*inputs) if expected is None else expected)
        text = str(stepwell.lower(source, inputs, to="stablehlo"))
        assert_same(list(map(torch.from_numpy, run_in_xla(text, inputs))), expected)
        (tmp_path / "model.mlir").write_text(text)
        program = stepwell.compile(tmp_path / "model.mlir")
        assert_same(pytree.tree_leaves(program(*map(torch.as_tensor, inputs))), expected)
        return text, program

    return run


def launches(program):
    return len(program._artifact.main.launches)


def convolutional_network():
    network = nn.Sequential(
        nn.Conv2d(3, 20, 3, stride=2, padding=1),
        nn.BatchNorm2d(20),
        nn.ReLU(),
        nn.MaxPool2d(3, 2, 1),
        nn.Conv2d(20, 20, 3, padding=2, dilation=2, groups=20),
        nn.Conv2d(20, 12, 1, groups=2),
        nn.AvgPool2d(2),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(12, 5),
    )
    with torch.no_grad():
        for tensor in (network[1].weight, network[1].bias, network[1].running_mean, network[1].running_var):
            tensor.uniform_(0.5, 1.5)
    return network.eval()


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(50, 32)
        self.layer = nn.TransformerEncoderLayer(32, 4, 48, activation="gelu", batch_first=True)

    def forward(self, tokens):
        return self.layer(self.embedding(tokens))


def test_convolutional_network(check):
    model, inputs = convolutional_network(), (torch.randn(1, 3, 23, 18),)
    text, program = check(model, inputs)
    assert text.count("stablehlo.convolution") == 3
    assert {"reduce_window", "dot_general"} <= operations(text)
    assert operations(text).isdisjoint({"gather", "pad", "while"})
    assert launches(program) <= launches(stepwell.compile(model, inputs)) + 1


def test_transformer(check):
    model, inputs = Transformer().eval(), (torch.randint(50, (2, 7)),)
    text, program = check(model, inputs)
    assert text.count("stablehlo.dot_general") == 6
    assert text.count('"stablehlo.gather"') == 1
    assert 'stablehlo.composite "chlo.erf"' in text
    assert list(program.signature) == ["tokens"]
    assert launches(program) <= launches(stepwell.compile(model, inputs)) + 1


def views(x):
    return [
        x.permute(2, 0, 1),
        x[1:, ::2, 3],
        x.flip(0, 2),
        x[:, :1].expand(3, 4, 7),
        F.pad(x, (1, 2, -1, 0), value=3.0),
        torch.cat([x, x[:, :2] * 2, x], 1),
        x.transpose(0, 1).reshape(15, 7),
        x[:, :0],
    ]


def irregular_views(x):
    positions = x.argsort(1)
    return [
        x.diagonal(1, 1, 2),
        x.unfold(2, 3, 2),
        x.repeat(2, 1, 2),
        x.roll(2, 1),
        x.tril(),
        F.pad(x, (2, 1), mode="reflect"),
        F.interpolate(x[None], scale_factor=1.5, mode="bilinear"),
        x.gather(1, positions),
        x[:, positions[0, :, 0] - 5],
    ]


def functions(x):
    small = x.tanh()
    names = "acos asin asinh atan atanh ceil cos cosh erf erfc exp exp2 expm1 floor log1p round sigmoid sign sinh trunc"
    return [
        *(getattr(small, name)() for name in names.split()),
        *(getattr(x.abs() + 1, name)() for name in "acosh log log2 log10 rsqrt sqrt".split()),
        x.copysign(-small),
        x.atan2(small),
        x % 0.7,
        x.abs() ** small,
        (x.half() * 3).float(),
        x.double().erf(),
        x.log().isnan(),
    ]


def integers(x):
    whole, byte = (x * 40).int(), (x * 40).abs().to(torch.uint8) + 100
    flag = x > 0
    return [
        whole // 7,
        whole % -7,
        whole >> 2,
        whole.to(torch.int8),
        byte // 3,
        byte > 130,
        byte.amax(1),
        byte.argmax(1),
        byte.float(),
        flag ^ (x < 1),
        flag > (x < 1),
        flag.any(1),
        flag.sum(),
        whole[0] @ whole[1].T,
    ]


def reductions(x):
    holes = torch.where(x > 1.5, torch.nan, x.round())
    return [
        x.sum((0, 2)),
        x.prod(1),
        x.var(2),
        x.log_softmax(1),
        *holes.max(2),
        holes.argmin(),
        x.cumsum(1),
        *x.cummax(2),
        *x.sort(1, descending=True),
        *x.topk(2),
        x[:, :0].sum(1),
    ]


def windows(x):
    weight = x[:, :3, :4].contiguous()
    return [
        F.conv1d(x[:, :3], weight, stride=2, padding=3),
        F.conv_transpose1d(x[:, :3], weight, stride=2, padding=1),
        *F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True),
        F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
        F.adaptive_avg_pool2d(x, (2, 3)),
    ]


def scatters(x):
    positions = x.argsort(1)
    return [
        x.scatter(1, positions, x * 2),
        x.scatter_add(1, positions // 2, x),
        x.scatter_reduce(1, positions // 2, -x, "amax"),
        x.index_add(1, positions[0, :, 0] // 2, x),
    ]


def control_flow(x):
    chosen = torch.cond(x.sum() > 0, lambda: x + 1, lambda: x * 2)
    return torch.while_loop(lambda n, y: n < 3, lambda n, y: (n + 1, y * x), (torch.tensor(0), chosen))


@pytest.mark.parametrize(
    ("function", "present", "absent"),
    [
        (views, {"transpose", "slice", "reverse", "pad", "concatenate", "broadcast_in_dim"}, {"gather", "select"}),
        (irregular_views, {"gather"}, {"while"}),
        (functions, {"composite"}, {"gather"}),
        (integers, {"dot_general"}, {"gather", "while"}),
        (reductions, {"reduce", "reduce_window", "sort"}, {"while"}),
        (windows, {"convolution", "reduce_window"}, set()),
        (scatters, {"scatter"}, {"while"}),
        (control_flow, {"if", "while"}, set()),
    ],
)
def test_operators(check, function, present, absent):
    found = operations(check(function, (torch.randn(3, 5, 7),))[0])
    assert present <= found
    assert absent.isdisjoint(found)


@pytest.mark.parametrize("seed", range(3))
def test_random_programs(check, seed):
    model = RandomProgram(seed)
    check(model, model.inputs)


def test_unsigned_inputs_and_results_keep_their_types(check):
    text, _ = check(lambda pixels: pixels // 3, (torch.tensor([0, 127, 255], dtype=torch.uint8),))
    assert '(%arg0: tensor<3xui8> {stepwell.name = "pixels"}) -> (tensor<3xui8>' in text


def test_an_updated_input_is_one_more_result():
    def step(x, total):
        return x * total.add_(x)

    x, total = np.float32([1, 2]), np.float32([3, 4])
    text = str(stepwell.lower(step, (x, total), to="stablehlo"))
    np.testing.assert_array_equal(run_in_xla(text, (x, total)), [[4, 12], [4, 6]])
    assert '"updated_total"' in text


def test_an_index_out_of_range_is_clamped():
    text = str(stepwell.lower(lambda x, i: x[i], (torch.arange(3.0), torch.tensor([0])), to="stablehlo"))
    assert run_in_xla(text, (np.float32([5, 6, 7]), np.int64([99])))[0] in (5, 6, 7)


def test_what_cannot_be_exported_is_refused():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("count", torch.zeros(1))

        def forward(self, x):
            return x + self.count.add_(1)

    with pytest.raises(stepwell.UnsupportedError, match="updates its own buffers"):
        stepwell.lower(Counter(), (torch.ones(1),), to="stablehlo")
    with pytest.raises(stepwell.UnsupportedError, match="size that depends on data"):
        stepwell.lower(lambda x: x.nonzero(), (torch.ones(3),), to="stablehlo")


def test_onnx_source(check, tmp_path):
    for model, x in ((convolutional_network(), torch.randn(2, 3, 23, 18)), (Transformer(), torch.randint(50, (2, 7)))):
        torch.onnx.export(model.eval(), (x,), tmp_path / "model.onnx", input_names=["x.1"], dynamo=False)
        text, program = check(tmp_path / "model.onnx", (x,), model(x).detach())
        assert list(program.signature) == ["x.1"]
        assert "while" not in operations(text)


def test_a_stablehlo_source_keeps_its_own_operations(check):
    weight, x = np.random.default_rng(0).standard_normal((40, 40), np.float32), torch.randn(3, 40)
    function = jax.jit(lambda x: jax.lax.clamp(-1.0, x @ weight, 1.0))
    text, _ = check(function, (x.numpy(),), torch.from_numpy(np.array(function(x.numpy()))))
    assert "clamp" in operations(text)


def test_open_dimensions_stay_open(tmp_path):
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.transformer, self.network = Transformer(), convolutional_network()

        def forward(self, tokens, image):
            x = self.transformer(tokens)
            return x, torch.cat([x[:, 1:].flip(1), x.cumsum(1)], 1), x.argmax(1), self.network(image)

    def inputs(batch, length):
        return torch.randint(50, (batch, length)), torch.randn(batch, 3, 23, 18)

    model, batch, length = Mixed().eval(), torch.export.Dim("batch"), torch.export.Dim("length", min=3)
    shapes = ({0: batch, 1: length}, {0: batch})
    text = str(stepwell.lower(model, inputs(2, 7), to="stablehlo", dynamic_shapes=shapes))
    (tmp_path / "open.mlir").write_text(text)
    program = stepwell.compile(tmp_path / "open.mlir")
    for given in (inputs(1, 3), inputs(3, 10)):
        with torch.no_grad():
            expected = model(*given)
        assert_same(program(*given), expected)
    assert_same(tuple(map(torch.from_numpy, run_in_xla(specialized(text, given), given))), expected)
