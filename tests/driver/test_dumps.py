"""Every stage, and every pass, is a checkpoint."""

import shutil

import numpy as np
import pytest
import torch
from helpers import assert_same
from torch import nn

import stepwell
from stepwell import CompileError, InputError


class Model(nn.Linear):
    def forward(self, x):
        return {"y": nn.functional.linear(x, self.weight, self.bias) * 3.5, "odd": (x[1:] > 0).to(torch.uint8)}


@pytest.fixture(scope="module")
def dumped(tmp_path_factory):
    model, folder = Model(19, 21).requires_grad_(False), tmp_path_factory.mktemp("dumps")
    exported = torch.export.export(model, (torch.randn(9, 19),), dynamic_shapes=({0: 2 * torch.export.Dim("n") + 1},))
    stepwell.compile(exported, dump_dir=folder, dump="passes", verify_each=True)
    return model, exported, folder


def test_every_dump_compiles_onward(dumped):
    (model, _, folder), x = dumped, torch.randn(13, 19)
    paths = sorted(folder.glob("*.mlir"))
    assert [path.stem for path in paths[:5]] == [
        *("0-input", "0.01-apply-transforms", "0.02-convert-to-linalg", "1-linalg", "1.01-lift-from-regions")
    ]
    assert len(paths) > 30
    tiles = paths.index(folder / "3-tiles.mlir")
    assert [path.stem for path in paths[tiles - 1 : tiles + 3]] == [
        *("2.02-tile", "3-tiles", "3-tiles_01-vectorize", "3-vector")
    ]
    for path in paths:
        assert_same(stepwell.compile(path)(x=x)._asdict(), model(x))


@pytest.mark.parametrize(
    "name", ["0-input", "1-linalg", "2-kernels", "3-tiles", "3-vector", "4-buffers", "5-llvm-dialect"]
)
def test_an_edit_takes_effect(dumped, name):
    (model, _, folder), x = dumped, torch.randn(5, 19)
    text = (folder / f"{name}.mlir").read_text().replace("3.500000e+00", "7.000000e+00")
    (edited := folder / f"{name} copy.MLIR").write_text(text.replace("\n", "\r\n"), encoding="utf-8-sig")
    assert_same(stepwell.compile(edited)(x).y, 2 * model(x)["y"])


def test_a_dump_needs_its_own_weights_and_target(dumped, tmp_path):
    folder = dumped[2]
    for name in ("1-linalg.mlir", "4-buffers.mlir"):
        with pytest.raises(InputError, match="lacks 2 of its weights"):
            stepwell.compile(shutil.copy(folder / name, tmp_path))
    (folder / "wider.MLIR").write_text((folder / "1-linalg.mlir").read_text().replace("f32", "f64"))
    with pytest.raises(InputError, match="do not have the sizes"):
        stepwell.compile(folder / "wider.MLIR")
    with pytest.raises(InputError, match="already lowered for target 'cpu'"):
        stepwell.compile(folder / "3-vector.mlir", target="cpu:aarch64")


@pytest.mark.parametrize("opt_level", [0, 2])
def test_the_text_of_a_late_stage_is_enough_without_weights(tmp_path, opt_level):
    x = torch.arange(200, dtype=torch.uint8)
    (path := tmp_path / "m.mlir").write_text(
        str(stepwell.lower(lambda x: x + 1, (x,), to="vector", opt_level=opt_level))
    )
    assert_same(stepwell.compile(path)(x), x + 1)


def test_only_changes(dumped, tmp_path):
    stepwell.lower(dumped[1], to="buffers", dump_dir=tmp_path, dump="changes")
    names = {path.stem.partition("-")[2] for path in tmp_path.glob("*.mlir")}
    assert {"pack-weights", "outline", "one-shot-bufferize", "buffers"} <= names
    assert not {"transpose-operands", "convert-linalg-to-loops"} & names


def test_only_on_failure(dumped, tmp_path):
    stepwell.compile(dumped[1], dump_dir=tmp_path, dump="failure")
    assert not list(tmp_path.glob("*.mlir"))
    (bad := tmp_path / "bad.MLIR").write_text(
        (dumped[2] / "1-linalg.mlir").read_text().replace("arith.mulf", "arith.x")
    )
    with pytest.raises(stepwell.StepwellError, match=r"bad\.MLIR:\d+:\d+"):
        stepwell.compile(bad)
    text = (dumped[2] / "3-vector.mlir").read_text().replace("stepwell.output", "stepwell.result")
    bad.write_text(text)
    with pytest.raises(CompileError, match=r"(?s)in pass `take-scratch`.*Reproduce it with"):
        stepwell.compile(bad, dump_dir=tmp_path, dump="failure")
    assert 'stepwell.pass = "canonicalize"' in (tmp_path / "before-failure.mlir").read_text()


@pytest.mark.parametrize("name", ["add", "main"])
def test_a_function_written_in_the_llvm_dialect(tmp_path, name):
    (path := tmp_path / "add.mlir").write_text(f"""
        llvm.func @{name}(%a: i32, %b: i32) -> i32 {{
          %sum = llvm.add %a, %b : i32
          llvm.return %sum : i32
        }}""")
    program = stepwell.compile(path)
    assert program(2, 3) == program(np.int32(-1), np.array(6, np.int32)) == 5
    with pytest.raises(InputError, match="must fit int32"):
        program(2**31, 0)
    with pytest.raises(InputError, match="not a float"):
        program(2.5, 0)
    assert "add i32" in str(stepwell.lower(path, to="llvm-ir"))
