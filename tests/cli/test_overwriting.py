"""No command replaces a file that it read, or a file of the user's whose name it chose itself."""

import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import stepwell
from stepwell.cli.main import main

W = np.arange(100, dtype=np.float32)
SOURCE = """
import onnx
from names_of_files import MODEL

def build():
    return onnx.load(MODEL)
"""


def command(line):
    """The command's error, or 0."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as ended:
        patch.setattr(sys, "argv", ["stepwell", *line.split()])
        main()
    return ended.value.code


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file() and path.suffix != ".pyc"}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "names_of_files", raising=False)
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 17]> net (float[100] x) => (float[100] y) { y = Add(x, w) }'
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(W, "w"))
    onnx.save(model, "net.onnx", save_as_external_data=True, location="net.weights", size_threshold=0)
    np.save("x.npy", W)
    Path("build.py").write_text(SOURCE)
    Path("names_of_files.py").write_text("MODEL = 'net.onnx'")
    Path("soft.weights").symlink_to("net.weights")
    Path("hard.h").hardlink_to("x.npy")
    Path("dumps").mkdir()


def assert_refused(line, message):
    before = contents()
    assert message in command(line)
    assert contents() == before


@pytest.mark.parametrize(
    "line",
    [
        "compile net.onnx --emit object -o net.o --dump-dir dumps",
        "compile net.onnx --emit object",
        "compile net.onnx --emit object -o soft.o",
        "compile net.onnx x.npy --emit object -o hard.o",
        "compile net.onnx -o net.weights --dump-dir dumps",
        "compile net.onnx x=x.npy -o dumps/../x.npy",
        "compile build.py:build -o build.py",
        "compile build.py:build -o names_of_files.py",
        "compile build.py:build -o net.weights",
        "lower net.onnx -o net.onnx",
        "run net.onnx x.npy -o x.npy",
        "explain net.onnx -o soft.weights",
        "profile net.onnx --target npu --timeline net.weights",
    ],
)
def test_what_was_read_is_kept(line):
    assert_refused(line, "a file that was read")


def test_a_dump_and_its_weights_are_kept_while_they_are_read():
    assert not command("compile net.onnx --dump-dir dumps")
    (weights,) = Path("dumps").glob("weights-*.bin")
    for line in (
        "compile dumps/1-linalg.mlir --dump-dir dumps",
        f"lower dumps/1-linalg.mlir -o {weights}",
        "opt dumps/1-linalg.mlir -p cse -o dumps/1-linalg.mlir",
        "run net.stepwell x.npy -o hard.h",
    ):
        assert_refused(line, "a file that was read")
    written = weights.stat().st_ino
    assert not command("lower dumps/1-linalg.mlir --to kernels -o dumps/next.mlir")
    assert weights.stat().st_ino == written
    np.testing.assert_array_equal(stepwell.compile("dumps/next.mlir")(W), 2 * W)


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("compile net.onnx --emit object -o own.o", "own.h"),
        ("compile net.onnx --emit object -o own.o", "own.weights"),
        ("compile net.onnx --emit object -o dumps", "dumps/net.o"),
        ("explain net.onnx", "net.html"),
        ("compile net.onnx --dump-dir dumps", "dumps/2-kernels.mlir"),
        ("compile net.onnx --dump-dir dumps", "dumps/7-asm.txt"),
        ("compile net.onnx --dump-dir dumps --dump passes", "dumps/0.02-convert-to-linalg.mlir"),
    ],
)
def test_only_its_own_side_files_are_replaced(line, name):
    Path(name).write_text("The user's own.")
    assert_refused(line, f"{name}: it would replace a file that Stepwell did not write")
    Path(name).unlink()
    assert not command(line) and Path(name).exists()
    assert not command(line)


def test_a_saved_program_is_not_taken_for_the_weights_of_an_object():
    assert not command("compile net.onnx -o own.weights")
    assert_refused("compile net.onnx --emit object -o own.o", "Stepwell did not write")


def test_a_file_that_is_named_is_replaced():
    Path("out.bin").write_text("Old.")
    assert not command("compile net.onnx -o out.bin")
    np.testing.assert_array_equal(stepwell.load("out.bin")(W), 2 * W)


def test_dumps_from_python():
    stepwell.lower("net.onnx", dump_dir="first")
    (weights,) = Path("first").glob("weights-*.bin")
    for name in ("0-input.mlir", weights.name):
        Path("dumps", name).symlink_to("../net.weights")
        before = contents()
        with pytest.raises(stepwell.InputError, match=f"cannot write .*{name}"):
            stepwell.compile("net.onnx", dump_dir="dumps")
        assert contents() == before
        shutil.rmtree("dumps")
        Path("dumps").mkdir()
