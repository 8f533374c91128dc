"""Each pass on IR that no front end of ours wrote, and its effect on the kernels of real layers."""

import pytest
import torch
import torch.nn.functional as F
from helpers import check, file_check, kernels
from torch import nn
from torch_mlir import ir

import stepwell
from stepwell.graph.fuse_elementwise import fuse_elementwise
from stepwell.graph.hoist_weights import hoist_weights
from stepwell.graph.lay_out import lay_out
from stepwell.graph.pack_weights import pack_weights
from stepwell.graph.simplify import simplify
from stepwell.ir.editor import Editor
from stepwell.ir.mlir.context import building, run_passes
from stepwell.ir.stage import GraphPass
from stepwell.targets import find_target

AVX2 = find_target("cpu:x86-64-v3").preferences
LINEAR = """
func.func @main(%x: tensor<24x8xf32>, %w: tensor<32x8xf32> {stepwell.weight}) -> tensor<24x32xf32> {
  %e = tensor.empty() : tensor<8x32xf32>
  %t = linalg.transpose ins(%w : tensor<32x8xf32>) outs(%e : tensor<8x32xf32>) permutation = [1, 0]
  %zero = arith.constant 0.0 : f32
  %o = tensor.empty() : tensor<24x32xf32>
  %f = linalg.fill ins(%zero : f32) outs(%o : tensor<24x32xf32>) -> tensor<24x32xf32>
  %p = linalg.matmul ins(%x, %t : tensor<24x8xf32>, tensor<8x32xf32>) outs(%f : tensor<24x32xf32>) -> tensor<24x32xf32>
  %a = linalg.map { math.exp } ins(%p : tensor<24x32xf32>) outs(%o : tensor<24x32xf32>)
  %b = linalg.map { arith.mulf } ins(%a, %a : tensor<24x32xf32>, tensor<24x32xf32>) outs(%o : tensor<24x32xf32>)
  return %b : tensor<24x32xf32>
}"""
CONVOLUTION = """
func.func @main(%x: tensor<1x4x9x9xf32>, %w: tensor<16x4x3x3xf32>) -> tensor<1x16x7x7xf32> {
  %zero = arith.constant 0.0 : f32
  %o = tensor.empty() : tensor<1x16x7x7xf32>
  %f = linalg.fill ins(%zero : f32) outs(%o : tensor<1x16x7x7xf32>) -> tensor<1x16x7x7xf32>
  %c = linalg.conv_2d_nchw_fchw ins(%x, %w : tensor<1x4x9x9xf32>, tensor<16x4x3x3xf32>)
       outs(%f : tensor<1x16x7x7xf32>) -> tensor<1x16x7x7xf32>
  return %c : tensor<1x16x7x7xf32>
}"""


def after(text, *passes):
    with building():
        module = ir.Module.parse(text)
        run_passes(module, "linalg-generalize-named-ops")
        editor = Editor(module)
        for run in passes:
            editor.apply(GraphPass("", run))
        editor.module().operation.verify()
        return module.operation.get_asm(use_local_scope=True)


def test_operand_that_is_read_against_the_grain_is_transposed_first():
    def gradient(y, x):
        return y.T @ x

    large = check(gradient, torch.randn(521, 515), torch.randn(521, 513), levels=[2])
    assert kernels(large) == ["elementwise", "contraction"]
    assert kernels(check(gradient, torch.randn(521, 15), torch.randn(521, 13), levels=[2])) == ["contraction"]


def test_simplify_folds_a_transpose_into_the_map():
    file_check(
        after(LINEAR, simplify), "CHECK-NOT: tensor<8x32xf32>\nCHECK: (d0, d2)>, affine_map<(d0, d1, d2) -> (d1, d2)>"
    )


def test_fuse_elementwise_computes_a_shared_value_once():
    file_check(
        after(LINEAR, simplify, fuse_elementwise), "CHECK: math.exp\nCHECK-NEXT: arith.mulf\nCHECK-NOT: linalg.generic"
    )


def test_lay_out_puts_channels_last():
    file_check(
        after(CONVOLUTION, simplify, lambda main: lay_out(main, AVX2)),
        "CHECK: -> tensor<7x7x16xf32>\nCHECK: -> tensor<16x7x7xf32>",
    )


def test_packing_is_hoisted():
    checks = """
        CHECK: func.func @main({{.*}} tensor<2x8x16xf32> {stepwell.weight})
        CHECK: (d1 floordiv 16, d2, d1 mod 16)
        CHECK: func.func @prepare({{.*}} tensor<32x8xf32> {stepwell.weight}) -> tensor<2x8x16xf32>
    """
    file_check(after(LINEAR, simplify, lambda main: pack_weights(main, AVX2), hoist_weights), checks)


def test_convolutions_take_their_norms_and_residuals_along():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.first = nn.Sequential(nn.Conv2d(3, 24, 3, 2, 1), nn.BatchNorm2d(24), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
            self.second = nn.Sequential(
                nn.Conv2d(24, 24, 3, 1, 1, groups=24), nn.ReLU6(), nn.Conv2d(24, 24, 1), nn.BatchNorm2d(24)
            )

        def forward(self, x):
            x = self.first(x)
            return (x + self.second(x)).relu().mean((2, 3))

    program = check(Block().eval(), torch.randn(2, 3, 29, 31), levels=[2])
    assert kernels(program) == ["contraction", "window", "contraction", "contraction", "reduction"]


def test_equal_layers_compile_once_and_no_view_costs_a_kernel():
    layers = [nn.TransformerEncoderLayer(32, 4, 64, activation="gelu", batch_first=True) for _ in range(3)]
    program = check(nn.Sequential(*layers).eval(), torch.randn(1, 19, 32), levels=[2])
    attention, feed_forward = (
        ["contraction", "attention", "contraction", "rows"],
        ["contraction"] * 2 + ["rows"],
    )
    assert kernels(program) == (attention + feed_forward) * 3
    assert len({launch.kernel for launch in program._artifact.main.launches}) <= len(attention + feed_forward)


@pytest.mark.parametrize("level", [0, 2])
def test_tied_weights_are_held_once(level):
    model = nn.Sequential(nn.Embedding(1000, 64), nn.Linear(64, 1000, bias=False))
    model[1].weight = model[0].weight
    tokens = torch.randint(1000, (7,))
    assert check(model, tokens, levels=[level]).memory(tokens).weights <= 1.1 * model[0].weight.nbytes


def test_weights_stay_out_of_the_ir():
    texts = {str(stepwell.lower(nn.Linear(300, 300), (torch.randn(2, 300),), to="kernels")) for _ in range(2)}
    assert len(texts) == 1


def test_padding_and_concatenation_fuse():
    def function(x):
        return F.pad(torch.cat([-x[:, 5:], x[:, :5].exp()], 1), (2, 3, 1, 0), value=1.5) * 2

    assert kernels(check(function, torch.randn(9, 37))) == ["elementwise"]
