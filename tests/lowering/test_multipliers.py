"""Multipliers, and the reductions of two levels that they serve."""

from pathlib import Path

import pytest
import torch
from helpers import Function, assert_same, check, compile_here, file_check, install_targets, kernels
from typer.testing import CliRunner

import stepwell
from fuzz.variants import compiling_as
from stepwell.cli.main import app
from stepwell.ir.analysis.dots import Operands
from stepwell.lowering.multipliers.multiplier import Multiplier


@pytest.mark.parametrize(
    ("variant", "precision", "name", "instruction"),
    [
        ("x86-64-v3", "source", "fma", "math.fma"),
        ("x86-64-v3", "int8", "pmaddwd", "avx2.pmadd.wd"),
        ("x86-64-v4-dot", "int8", "vpdpbusd", "vpdpbusd.512"),
        ("x86-64-v4-dot", "bf16", "vdpbf16ps", "dpbf16ps.512"),
        ("aarch64-dot", "int8", "sdot", "neon.sdot"),
    ],
)
def test_a_product_is_a_contraction_until_its_multiplier_lowers_the_whole_loop(
    tmp_path, variant, precision, name, instruction
):
    model, x = torch.nn.Linear(96, 64).eval(), torch.randn(24, 96)
    options = {"target": f"cpu:{variant}", "precision": precision}
    stepwell.lower(model, (x,), to="buffers", dump_dir=tmp_path, **options)
    vector, buffers = (next(tmp_path.glob(f"*-{stage}.mlir")).read_text() for stage in ("vector", "buffers"))
    file_check(vector, f'CHECK: scf.for\nCHECK: vector.contract {{{{.*}}}}stepwell.multiplier = "{name}"')
    assert instruction in buffers and instruction not in vector and "vector.contract" not in buffers
    assert "vector.insert" not in buffers  # the accumulators never went back into one vector


@pytest.mark.parametrize("variant", ["x86-64-v3", "x86-64-v4-dot", "aarch64-dot"])
def test_a_contraction_means_what_its_multiplier_computes(tmp_path, variant):
    """Without the name of its multiplier it is left to upstream's lowering, which must give the same integers."""
    model, x = torch.nn.Linear(32, 32).eval(), torch.randn(3, 32)
    with compiling_as(variant):
        expected = stepwell.compile(model, (x,), precision="int8", dump_dir=tmp_path)(x)
        (dump,) = tmp_path.glob("*-vector.mlir")
        assert "stepwell.multiplier = " in dump.read_text()
        dump.write_text(dump.read_text().replace("stepwell.multiplier = ", "other.name = "))
        assert torch.equal(stepwell.compile(dump)(x), expected)


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize(("stage", "passes"), [("tiles", "cse"), ("vector", "canonicalize,cse")])
@pytest.mark.parametrize(
    ("variant", "precision"), [("x86-64-v3", "source"), ("x86-64-v3", "int8"), ("x86-64-v4-dot", "int8")]
)
def test_a_dump_compiles_after_upstream_has_simplified_it(tmp_path, variant, precision, stage, passes, rows):
    model, x = torch.nn.Linear(32, 16).eval(), torch.randn(rows, 32)
    with compiling_as(variant):
        expected = stepwell.compile(model, (x,), precision=precision, dump_dir=tmp_path)(x)
        dump, simplified = tmp_path / f"3-{stage}.mlir", tmp_path / "simplified.mlir"
        result = CliRunner().invoke(app, ["opt", str(dump), "-p", passes, "-o", str(simplified)])
        assert result.exit_code == 0, result.exception
        assert torch.equal(stepwell.compile(simplified)(x), expected)


@pytest.mark.parametrize(
    ("name", "operands", "message"),
    [
        ("none", ("f32", "f32", "f32"), "cannot be named"),
        ("widening", ("f16", "f16", "f32"), "its three types must be the same"),
        ("octets", ("i8", "i8", "i32", 8), r"one of .*\('u8', 'i8', 'i32', 4\)"),
    ],
)
def test_a_multiplier_that_could_never_be_chosen_is_refused(name, operands, message):
    with pytest.raises(stepwell.InputError, match=message):
        Multiplier(name, Operands(*operands))


def scaled_blocks(x, weights, scales):
    partial = torch.einsum("mbk,bkn->mbn", x.unflatten(1, (len(weights), -1)), weights)
    return ((partial * scales).sum(1) + 1).relu()


@pytest.mark.parametrize(("rows", "blocks", "depth", "columns"), [(13, 5, 32, 37), (1, 2, 7, 16), (50, 9, 16, 130)])
def test_a_sum_of_scaled_blocks_is_one_kernel(rows, blocks, depth, columns):
    x, weights, scales = (
        torch.randn(rows, blocks * depth),
        torch.randn(blocks, depth, columns),
        torch.randn(blocks, columns),
    )
    assert kernels(check(lambda x: scaled_blocks(x, weights, scales), x)) == ["contraction"]
    assert kernels(check(scaled_blocks, x, weights, scales, levels=[2])) == ["contraction"]


def test_two_levels_with_open_rows_and_with_partial_sums_that_are_also_returned():
    x, weights, scales = torch.randn(9, 96), torch.randn(3, 32, 20), torch.randn(3, 20)
    model = Function(lambda x: scaled_blocks(x, weights, scales))
    program = stepwell.compile(model, (x,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    assert kernels(program) == ["contraction"]
    for rows in (2, 7, 40):
        assert_same(program(x := torch.randn(rows, 96)), model(x))

    def both(x):
        partial = x.view(3, -1, 32) @ weights
        return partial, (partial * scales[:, None]).sum(0)

    assert len(kernels(check(both, x, levels=[2]))) == 2


def test_three_levels_and_deep_sums_are_not_one_kernel():
    def three_levels(x, weights, scales, outer_scales):
        inner = (torch.einsum("mabk,abkn->mabn", x, weights) * scales).sum(2)
        return (inner * outer_scales).sum(1)

    def with_a_product_between(x, weights, mixing, scales):
        partial = torch.einsum("mabk,abkn->mabn", x, weights)
        return ((partial * mixing[..., None]).sum(2) * scales).sum(1)

    x, weights, scales = torch.randn(5, 3, 4, 8), torch.randn(3, 4, 8, 20), torch.randn(3, 20)
    check(three_levels, x, weights, torch.randn(3, 4, 20), scales, levels=[2])
    check(with_a_product_between, x, weights, torch.randn(5, 3, 4), scales, levels=[2])
    deep = torch.randn(5, 3 * 2048) / 8, torch.randn(3, 2048, 20) / 8, scales
    assert len(kernels(check(scaled_blocks, *deep, levels=[2]))) == 2


def test_a_mean_over_a_products_rows_is_no_outer_level():
    weights, scales = torch.randn(32, 40), torch.randn(40)
    assert len(kernels(check(lambda x: (x @ weights * scales).relu().mean(0), torch.randn(49, 32), levels=[2]))) == 2


def test_the_example_targets_own_multiplier(tmp_path, monkeypatch):
    """Its accumulators have 64 bits, so a small term survives beside two huge ones that cancel."""
    example = Path(__file__).parents[2] / "examples" / "narrow_target" / "stepwell_narrow.py"
    install_targets(example, "[stepwell.targets]\nnarrow = stepwell_narrow:NarrowTarget\n", tmp_path, monkeypatch)
    compile_here(monkeypatch)
    weights, x = torch.ones(3, 16), torch.tensor([[1e9, 1, -1e9]]).repeat(5, 1)
    model = Function(lambda x: x @ weights)
    assert torch.equal(stepwell.compile(model, (x,), target="narrow")(x), torch.ones(5, 16))
    assert 'stepwell.multiplier = "wide-mac"' in str(stepwell.lower(model, (x,), target="narrow", to="vector"))
