"""What JAX does not write, against values worked out with NumPy."""

import math

import numpy as np
import pytest

import stepwell

X = np.random.default_rng(0).standard_normal((3, 5)).astype(np.float32)


@pytest.fixture
def compiled(tmp_path):
    def compile(text):
        (tmp_path / "model.mlir").write_text(text.replace("$X", "tensor<3x5xf32>").replace("$F", "tensor<f32>"))
        return stepwell.compile(tmp_path / "model.mlir")

    return compile


def assert_close(actual, expected):
    assert len(actual) == len(expected)
    for got, want in zip(actual, expected):
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6)


def test_regions_tuples_and_spellings(compiled):
    program = compiled("""
    func.func private @twice(%x: $X) -> $X {
      %0 = stablehlo.add %x, %x : $X
      return %0 : $X
    }
    func.func @entry(%x: $X, %flag: tensor<i1>) -> ($X, $X, $X, tuple<$X, tensor<3x3xf32>>, $X, tensor<3x3xf32>) {
      %mapped = "stablehlo.map"(%x) ({
      ^bb0(%a: $F):
        %0 = stablehlo.multiply %a, %a : $F
        stablehlo.return %0 : $F
      }) {dimensions = array<i64: 0, 1>} : ($X) -> $X
      %chosen = "stablehlo.if"(%flag) ({
        %0 = stablehlo.composite "my.twice" %x {decomposition = @twice} : ($X) -> $X
        stablehlo.return %0 : $X
      }, {
        stablehlo.return %x : $X
      }) : (tensor<i1>) -> $X
      %descending = "stablehlo.sort"(%x) ({
      ^bb0(%a: $F, %b: $F):
        %0 = stablehlo.compare GT, %a, %b : ($F, $F) -> tensor<i1>
        stablehlo.return %0 : tensor<i1>
      }) : ($X) -> $X
      %by_difference = "stablehlo.sort"(%x) ({
      ^bb0(%a: $F, %b: $F):
        %0 = stablehlo.subtract %a, %b : $F
        %zero = stablehlo.constant dense<0.0> : $F
        %1 = stablehlo.compare LT, %0, %zero : ($F, $F) -> tensor<i1>
        stablehlo.return %1 : tensor<i1>
      }) {dimension = 0 : i64} : ($X) -> $X
      %product = "mhlo.dot_general"(%x, %x) {dot_dimension_numbers = #mhlo.dot<lhs_contracting_dimensions = [1],
        rhs_contracting_dimensions = [1]>} : ($X, $X) -> tensor<3x3xf32>
      %pair = stablehlo.tuple %by_difference, %product : tuple<$X, tensor<3x3xf32>>
      %erf = "mhlo.erf"(%x) : ($X) -> $X
      %image = stablehlo.reshape %x : ($X) -> tensor<3x5x1xf32>
      %kernel = stablehlo.constant dense<[[[1.0]], [[2.0]], [[4.0]]]> : tensor<3x1x1xf32>
      %turned = stablehlo.convolution(%image, %kernel) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f],
        window = {reverse = [true]} {batch_group_count = 1 : i64, feature_group_count = 1 : i64}
        : (tensor<3x5x1xf32>, tensor<3x1x1xf32>) -> tensor<3x3x1xf32>
      %rows = stablehlo.reshape %turned : (tensor<3x3x1xf32>) -> tensor<3x3xf32>
      return %mapped, %chosen, %descending, %pair, %erf, %rows
        : $X, $X, $X, tuple<$X, tensor<3x3xf32>>, $X, tensor<3x3xf32>
    }""")
    rest = (-np.sort(-X), np.sort(X, 0), X @ X.T, np.vectorize(math.erf)(X), 4 * X[:, :3] + 2 * X[:, 1:4] + X[:, 2:])
    assert_close(program(X, np.array(True)), (X * X, 2 * X, *rest))
    assert_close(program(X, np.array(False)), (X * X, X, *rest))


def test_chlo_with_open_dimensions(compiled):
    program = compiled("""
    func.func @main(%x: tensor<?x5xf32>, %y: tensor<?xf32>) -> (tensor<?x5xf32>, tensor<?x5xf32>, tensor<?x2xi32>) {
      %0 = chlo.broadcast_add %x, %y {broadcast_dimensions = array<i64: 0>}
        : (tensor<?x5xf32>, tensor<?xf32>) -> tensor<?x5xf32>
      %1 = chlo.erfc %x : tensor<?x5xf32> -> tensor<?x5xf32>
      %2:2 = chlo.top_k(%x, k = 2) : tensor<?x5xf32> -> (tensor<?x2xf32>, tensor<?x2xi32>)
      return %0, %1, %2#1 : tensor<?x5xf32>, tensor<?x5xf32>, tensor<?x2xi32>
    }""")
    for y in (X[:, 0], X[:1, 0]):
        assert_close(program(X, y), (X + y[:, None], np.vectorize(math.erfc)(X), np.argsort(-X)[:, :2]))
    with pytest.raises(stepwell.InputError, match="does not fit"):
        program(X, X[0])


def test_batch_norm_and_its_gradient(compiled):
    program = compiled("""
    !C = tensor<5xf32>
    func.func @main(%x: $X, %y: $X, %scale: !C) -> ($X, !C, !C, $X, !C, !C) {
      %0:3 = "stablehlo.batch_norm_training"(%x, %scale, %scale) {epsilon = 0.5 : f32, feature_index = 1 : i64}
        : ($X, !C, !C) -> ($X, !C, !C)
      %1:3 = "stablehlo.batch_norm_grad"(%x, %scale, %0#1, %0#2, %y) {epsilon = 0.5 : f32, feature_index = 1 : i64}
        : ($X, !C, !C, !C, $X) -> ($X, !C, !C)
      return %0#0, %0#1, %0#2, %1#0, %1#1, %1#2 : $X, !C, !C, $X, !C, !C
    }""")
    y, scale, x = np.cos(X), X[0], X.astype(float)

    def normalized(x):
        return (x - x.mean(0)) / np.sqrt(x.var(0) + 0.5)

    steps = 1e-6 * np.eye(15).reshape(3, 5, 3, 5)
    slopes = [[((normalized(x + d) - normalized(x - d)) * scale * y).sum() / 2e-6 for d in row] for row in steps]
    expected = (normalized(x) * scale + scale, x.mean(0), x.var(0), slopes, (y * normalized(x)).sum(0), y.sum(0))
    assert_close(program(X, y, scale), expected)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("stablehlo.custom_call @mine(%x) : ($X) -> $X", r"custom_call @mine at .*model.mlir:2 is not supported"),
        ("func.call @main(%x) : ($X) -> $X", "@main calls itself"),
        ('"mhlo.transpose"(%x) : ($X) -> $X', "missing a required.* argument: 'permutation'"),
    ],
)
def test_refusals(compiled, line, message):
    with pytest.raises(stepwell.UnsupportedError, match=message):
        compiled(f"func.func @main(%x: $X) -> $X {{\n%0 = {line}\n%1 = stablehlo.abs %0 : $X\nreturn %1 : $X }}")
