"""Files as people save them, bad files, limits, and our own dumps."""

import numpy as np
import pytest
import torch
from torch_mlir import ir
from torch_mlir._mlir_libs import _stablehlo

import stepwell
from stepwell.errors import InputError, StepwellError, UnsupportedError
from stepwell.ir.mlir.context import building, to_bytecode

X = np.arange(-4, 5, dtype=np.float32)
DOUBLE = """// Doublé.
func.func @double(%x: tensor<?xf32>) -> tensor<?xf32> {
  %0 = stablehlo.add %x, %x : tensor<?xf32>
  return %0 : tensor<?xf32>
}
"""
TOSA = """
func.func @main(%x: tensor<?xf32>, %y: tensor<?xf32>) -> tensor<?xf32> {
  %0 = tosa.add %x, %y : (tensor<?xf32>, tensor<?xf32>) -> tensor<?xf32>
  %1 = tosa.clamp %0 {min_val = 0.0 : f32, max_val = 6.0 : f32} : (tensor<?xf32>) -> tensor<?xf32>
  return %1 : tensor<?xf32>
}
"""


def saved(folder, data, name="m.mlir"):
    (folder / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return folder / name


def encoded(write):
    with building():
        return write(ir.Module.parse(DOUBLE))


def in_main(lines):
    return f"func.func @main(%x: f32) -> f32 {{\n{lines}\nreturn %x : f32\n}}\n"


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("mon modèle.MLIR", DOUBLE.replace("\n", "\r\n").encode("utf-8-sig")),
        ("m.mlirbc", encoded(to_bytecode)),
        ("m.mlirbc", encoded(lambda module: _stablehlo.serialize_portable_artifact(module, "1.0.0"))),
    ],
    ids=["windows", "bytecode", "portable"],
)
def test_every_encoding_gives_the_same(tmp_path, name, data):
    np.testing.assert_array_equal(stepwell.compile(str(saved(tmp_path, data, name)))(X), 2 * X)


def test_examples_fix_the_dimensions_of_stablehlo(tmp_path):
    assert stepwell.compile(saved(tmp_path, DOUBLE), {"input_0": X}).signature.inputs[0].shape == (9,)
    with pytest.raises(InputError, match="input_0"):
        stepwell.compile(saved(tmp_path, DOUBLE), (X, X))


def test_tosa_broadcasts_open_dimensions(tmp_path):
    program = stepwell.compile(saved(tmp_path, TOSA))
    for x, y in [(X, X), (X, X[-1:]), (X[-1:], X)]:
        np.testing.assert_array_equal(program(x, y), np.clip(x + y, 0, 6))
    with pytest.raises(StepwellError):
        program(X, X[:2])
    np.testing.assert_array_equal(stepwell.compile(saved(tmp_path, TOSA), (X, X[-1:]))(X, X[-1:]), np.clip(X + 4, 0, 6))


def doubling_calls(depth):
    call = "func.call @f{}() : () -> ()\n"
    inner = "".join(f"func.func @f{n}() {{\n{call.format(n + 1) * 2}return }}\n" for n in range(depth))
    return in_main(call.format(0)) + inner + f"func.func @f{depth}() {{ return }}"


def nested(calls, regions=0):
    """A function that negates its input inside some calls, and then inside some branches."""
    body = "%0 = arith.negf %x : f32"
    for _ in range(regions):
        body = f"%0 = scf.if %flag -> f32 {{ {body} scf.yield %0 : f32 }} else {{ scf.yield %x : f32 }}"
    bodies = [*(f"%0 = func.call @f{n + 1}(%x, %flag) : (f32, i1) -> f32" for n in range(calls)), body]
    head = "func.func @{}(%x: f32, %flag: i1) -> f32"
    return "\n".join(f"{head.format(f'f{n}' if n else 'main')} {{ {b} return %0 : f32 }}" for n, b in enumerate(bodies))


@pytest.mark.parametrize(("calls", "regions"), [(100, 0), (90, 10)])
def test_nesting_up_to_the_limit(tmp_path, calls, regions):
    assert stepwell.compile(saved(tmp_path, nested(calls, regions)))(2.0, True) == -2
    for deeper in (nested(calls + 1, regions), nested(calls, regions + 1)):
        with pytest.raises(UnsupportedError, match="100 deep"):
            stepwell.compile(saved(tmp_path, deeper))


BAD = {
    "empty": ("", InputError, "m.mlir is empty"),
    "pointer": ("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", InputError, "Git LFS pointer"),
    "no function": ("// nothing\n", InputError, "m.mlir has no public function"),
    "two functions": (DOUBLE + DOUBLE.replace("@double", "@other"), InputError, "double, other"),
    "truncated": (DOUBLE[:100], InputError, r"m.mlir:3:\d+: "),
    "truncated bytecode": (encoded(to_bytecode)[:-20], InputError, "m.mlir.*truncated"),
    "not text": (bytes(range(128, 256)), InputError, "m.mlir:1:1: "),
    "utf-16": (DOUBLE.encode("utf-16"), InputError, "m.mlir:1:1: .*not UTF-8"),
    "latin-1": (("\n" + DOUBLE).encode("latin-1"), InputError, "m.mlir:2:9: .*not UTF-8"),
    "wrong type": (in_main("%0 = arith.addi %x, %x : f32"), InputError, r"m.mlir:2:\d+: 'arith.addi'"),
    "unknown dialect": (in_main("  foo.bar"), UnsupportedError, "m.mlir:2:3: .*foo.bar"),
    "unknown operation": (in_main("  arith.bar"), UnsupportedError, "m.mlir:2:3: .*arith.bar"),
    "unknown generic": (in_main('  "foo.bar"() : () -> () loc("a.py":9:9)'), UnsupportedError, "m.mlir:2:3: .*foo.bar"),
    "unknown generic of a dialect": (
        in_main('  "arith.bar"() : () -> ()'),
        UnsupportedError,
        r"m.mlir:2:\d+: .*arith.bar",
    ),
    "brackets": ("module {" * 100_000, UnsupportedError, "m.mlir:1:4008: .*500 deep"),
    "regions": (in_main("scf.execute_region {" * 101 + "scf.yield }" * 101), UnsupportedError, "100 deep"),
    "recursion": (in_main("%0 = func.call @main(%x) : (f32) -> f32"), UnsupportedError, "@main calls itself"),
    "calls": (doubling_calls(30), UnsupportedError, "2,000,000 operations"),
    "splat": (in_main("%0 = stablehlo.constant dense<1> : tensor<1000000000000000xi8>"), UnsupportedError, "256 GiB"),
    "computed size": (
        in_main("%n = arith.constant 1000000000000000 : index\n%0 = tensor.empty(%n) : tensor<?xi8>"),
        UnsupportedError,
        "m.mlir:3 .*256 GiB",
    ),
    "elided": (
        in_main("%0 = arith.constant dense_resource<__elided__> : tensor<9xf32>"),
        StepwellError,
        "not in the file",
    ),
    "late dump": ('module attributes {stepwell.stage = "buffers"} {}', InputError, "stage `buffers`"),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_file_names_the_cause(tmp_path, case):
    data, error, message = BAD[case]
    with pytest.raises(error, match=message):
        stepwell.compile(saved(tmp_path, data))


def test_a_path_that_is_no_file(tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        stepwell.compile(tmp_path / "m.mlir")
    (tmp_path / "m.mlir").mkdir()
    with pytest.raises(InputError, match="is a folder"):
        stepwell.compile(tmp_path / "m.mlir")


@pytest.mark.parametrize("stage", ["input", "linalg", "kernels"])
def test_a_dump_that_holds_its_weights(tmp_path, stage):
    constant = f"%w = arith.constant dense<{X.tolist()}> : tensor<9xf32>\n%0 = arith.mulf %x, %w"
    source = saved(tmp_path, DOUBLE.replace("?", "9").replace("%0 = stablehlo.add %x, %x", constant))
    dump = saved(tmp_path, str(stepwell.lower(source, to=stage)), "dump.mlir")
    np.testing.assert_array_equal(stepwell.compile(dump)(X), X * X)


def test_the_dumps_of_a_pytorch_model(tmp_path):
    model, x = torch.nn.Linear(3, 5, bias=False), torch.randn(4, 3)
    for stage in ("input", "linalg", "kernels"):
        text = stepwell.lower(model, (x,), to=stage, dynamic_shapes=({0: torch.export.Dim("rows")},))
        dump = saved(tmp_path, str(text))
        if stage != "kernels":
            torch.testing.assert_close(stepwell.compile(dump)(x[:3], model.weight.detach()), model(x[:3]))
    with pytest.raises(InputError, match="lacks 1 of its weights"):
        stepwell.compile(dump)
    with pytest.raises(InputError, match="cannot go back"):
        stepwell.lower(saved(tmp_path, str(stepwell.lower(torch.relu, (x,), to="kernels"))), to="linalg")
